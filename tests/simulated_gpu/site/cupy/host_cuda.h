// As much of CUDA as collab's kernels use. Blocks run one after the other, last first, and the
// threads of a block are fibres, each of which runs until it has to wait at a barrier.
#include <setjmp.h>
#include <ucontext.h>

#include <chrono>
#include <cmath>
#include <cstring>
#include <functional>
#include <utility>

#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(threads)
using std::isfinite;

struct alignas(16) float4 { float x, y, z, w; };
struct alignas(8) ushort4 { unsigned short x, y, z, w; };
static struct { unsigned x, y; } threadIdx, blockIdx, gridDim;

namespace {
constexpr unsigned MOST = 1024;
unsigned block_size, made;
bool exited[MOST], moved_on;
jmp_buf scheduler, fibres[MOST];
std::function<void()> kernel_body;

__attribute__((noinline)) void switch_to(jmp_buf from, jmp_buf to) {
    if (!_setjmp(from)) _longjmp(to, 1);
}

void fibre() {
    for (;;) {
        switch_to(fibres[threadIdx.x], scheduler);
        kernel_body();
        exited[threadIdx.x] = moved_on = true;
    }
}

void make_fibre() {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {new char[1 << 16], 0, 1 << 16};
    makecontext(&context, fibre, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
}

// What the threads put into one round is still there while the first of them begins the next.
struct Barrier {
    unsigned arrived, round;
    double values[2][MOST];
    const double* pass(unsigned threads, unsigned place, double value) {
        unsigned mine = round;
        values[mine % 2][place] = value;
        moved_on = true;
        if (++arrived == threads) arrived = 0, round++;
        while (round == mine) switch_to(fibres[threadIdx.x], scheduler);
        return values[mine % 2];
    }
} block_barrier, warp_barriers[MOST / 32];

template <typename T> T read(const char* bytes) {
    T value;
    memcpy(&value, bytes, sizeof value);
    return value;
}

template <typename... A, size_t... I>
int launch(void (*kernel)(A...), std::index_sequence<I...>, const char** values, const int* sizes) {
    if (((sizes[I] != sizeof(A)) || ...) || sizes[sizeof...(A)]) return 1;
    kernel_body = [=] { kernel(read<A>(values[I])...); };
    for (; made < block_size; made++) threadIdx.x = made, make_fibre();
    for (unsigned block = gridDim.x * gridDim.y; block--;) {
        blockIdx = {block % gridDim.x, block / gridDim.x};
        memset(exited, 0, sizeof exited);
        for (bool left = true; left;) {
            left = moved_on = false;
            for (threadIdx.x = 0; threadIdx.x < block_size; threadIdx.x++) {
                if (!exited[threadIdx.x]) switch_to(scheduler, fibres[threadIdx.x]);
                left |= !exited[threadIdx.x];
            }
            if (!moved_on) return 2;
        }
    }
    return 0;
}

template <typename... A> auto places(void (*)(A...)) { return std::index_sequence_for<A...>(); }
}  // namespace

#define EXPORT(name) \
    extern "C" int launch_##name(unsigned x, unsigned y, unsigned threads, const char** values, const int* sizes) { \
        gridDim = {x, y}, block_size = threads; \
        return launch(name, places(name), values, sizes); \
    }

inline void __syncthreads() { block_barrier.pass(block_size, threadIdx.x, 0); }
inline int __syncthreads_or(int value) {
    const double* all = block_barrier.pass(block_size, threadIdx.x, value);
    static const double zeros[MOST] = {};
    return memcmp(all, zeros, block_size * sizeof *all) != 0;
}
template <typename T> T __shfl_xor_sync(unsigned, T value, int distance) {
    return warp_barriers[threadIdx.x / 32].pass(32, threadIdx.x % 32, value)[threadIdx.x % 32 ^ distance];
}
template <typename T> void __stwb(T* to, T value) {
    if ((size_t)to % alignof(T)) __builtin_trap();
    *to = value;
}
inline void __threadfence() {}
inline unsigned atomicInc(unsigned* at, unsigned most) { return std::exchange(*at, *at >= most ? 0 : *at + 1); }
inline long long clock64() { return std::chrono::steady_clock::now().time_since_epoch().count(); }
inline unsigned __float_as_uint(float value) { return read<unsigned>((char*)&value); }
inline float __uint_as_float(unsigned bits) { return read<float>((char*)&bits); }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float cvt_f32_f16(unsigned short bits) { return read<_Float16>((char*)&bits); }
inline unsigned short cvt_rn_f16_f32(_Float16 value) { return read<unsigned short>((char*)&value); }
