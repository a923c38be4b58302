// What the fused 1-bit kernels for CUDA share. stage.py explains what they store.
//
// blockIdx.y is a chunk, and a thread takes four neighbouring elements at a time, so that a warp
// moves 512 contiguous bytes. Sums are in double, which cannot overflow on squares of floats,
// and are added in a fixed order, so that every run gives the same bits.

typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;

constexpr int THREADS = 256;  // cuda.py launches with this many
constexpr int WARPS = THREADS / 32;
constexpr unsigned WHOLE_WARP = 0xffffffffu;
constexpr float NO_ERROR = -1.0f;
enum Dtype { FLOAT32, FLOAT16, BFLOAT16 };

// The same fields as _SETTINGS in cuda.py.
struct Settings {
    i64 count;   // real elements in all chunks
    i64 length;  // of a chunk, a multiple of 8
    i64 block;   // elements for each scale, a multiple of 8
    i64 blocks;  // scales for each chunk
    int rms, shared_scale, keep, ranks;
};

// One stage's scratch memory, zero at first. The partial sums follow it.
struct Scratch {
    unsigned finished;  // thread blocks that have written their partial sum
    int failed;         // whether the last call had a non-finite value
    double total;
};

template <typename T> struct alignas(4 * sizeof(T)) Four { T at[4]; };

__device__ inline float from_float16(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

__device__ inline u16 to_float16(float value) {
    u16 bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

__device__ inline u16 to_half(float value, int dtype) {
    if (dtype == FLOAT16) return to_float16(fminf(value, 65504.0f));
    unsigned bits = __float_as_uint(value);
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Spelled out, because the compiler splits a plain assignment into four stores.
__device__ inline void store_aligned(float* to, Four<float> v) {
    __stwb((float4*)to, float4{v.at[0], v.at[1], v.at[2], v.at[3]});
}

__device__ inline void store_aligned(u16* to, Four<u16> v) {
    __stwb((ushort4*)to, ushort4{v.at[0], v.at[1], v.at[2], v.at[3]});
}

// The caller's array may start at any element and end anywhere.
template <typename T> __device__ inline Four<T> load(const T* from, int count) {
    if (count == 4 && (unsigned long long)from % sizeof(Four<T>) == 0) return *(const Four<T>*)from;
    Four<T> values;
#pragma unroll
    for (int i = 0; i < 4; i++) values.at[i] = i < count ? from[i] : T(0);
    return values;
}

template <typename T> __device__ inline void store(T* to, Four<T> values, int count) {
    if (count == 4 && (unsigned long long)to % sizeof(Four<T>) == 0) return store_aligned(to, values);
#pragma unroll
    for (int i = 0; i < 4; i++)
        if (i < count) to[i] = values.at[i];
}

__device__ inline i64 clamp(i64 value, i64 most) { return value < 0 ? 0 : value < most ? value : most; }
__device__ inline i64 row_bytes(const Settings& s) { return s.length / 8 + 4 * s.blocks; }
__device__ inline i64 real_in_chunk(const Settings& s) { return clamp(s.count - blockIdx.y * s.length, s.length); }
__device__ inline i64 block_of(i64 at, const Settings& s) { return s.blocks == 1 ? 0 : at / s.block; }
__device__ inline i64 first_tile() { return (i64)blockIdx.x * THREADS * 4; }
__device__ inline i64 tile_stride() { return (i64)gridDim.x * THREADS * 4; }
__device__ inline float error_of(float value, float scale) { return value - (value >= 0 ? scale : -scale); }
__device__ inline double term(float value, int rms) { return rms ? (double)value * value : (double)fabsf(value); }

__device__ inline float scale_of(double total, i64 count, int rms) {
    double mean = total / (count > 0 ? count : 1);
    return (float)(rms ? sqrt(mean) : mean);
}

// A row's scales follow its signs, at any alignment.
__device__ inline float read_scale(const u8* row, i64 block, const Settings& s) {
    const u8* bytes = row + s.length / 8 + 4 * block;
    return __uint_as_float(bytes[0] | bytes[1] << 8 | bytes[2] << 16 | (unsigned)bytes[3] << 24);
}

__device__ inline void publish(float scale, i64 row, i64 block, float* scales, u8* message, const Settings& s) {
    u8* bytes = message + row * row_bytes(s) + s.length / 8 + 4 * block;
    for (int i = 0; i < 4; i++) bytes[i] = __float_as_uint(scale) >> 8 * i;
    scales[row * s.blocks + block] = s.keep ? scale : NO_ERROR;
}

// The signs of four elements, the first as bit 3.
__device__ inline unsigned read_signs(const u8* row, i64 at) { return row[at >> 3] >> (~at & 4); }

__device__ inline double warp_sum(double value) {
    for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(WHOLE_WARP, value, distance);
    return value;
}

__device__ inline double block_sum(double value) {
    __shared__ double warps[WARPS];
    value = warp_sum(value);
    __syncthreads();  // an earlier call may still be reading
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
    __syncthreads();
    double sum = 0;
    for (int warp = 0; warp < WARPS; warp++) sum += warps[warp];
    return sum;
}

// Sums `value` over the grid. Whichever thread block finishes last adds up the partial sums, which
// saves a launch; it alone gets true, and the sum in `value`.
__device__ inline bool grid_sum(double& value, Scratch* scratch) {
    __shared__ bool last;
    volatile double* partials = (double*)(scratch + 1);
    unsigned count = gridDim.x * gridDim.y;
    value = block_sum(value);
    if (threadIdx.x == 0) {
        partials[blockIdx.y * gridDim.x + blockIdx.x] = value;
        __threadfence();
        last = atomicInc(&scratch->finished, count - 1) == count - 1;  // wraps to 0 for next time
        __threadfence();
    }
    __syncthreads();
    if (!last) return false;
    value = 0;
    for (unsigned i = threadIdx.x; i < count; i += THREADS) value += partials[i];
    value = block_sum(value);
    if (threadIdx.x == 0) scratch->total = value;
    return true;
}

// What worker and server share: add the old error to what `source` gives, keep the result, pack
// its signs and find its scale.
template <typename Source>
__device__ inline void compress(Source source, const float* old, const float* old_scales, float* fresh,
                                float* scales, u8* message, Scratch* scratch, const Settings& s) {
    i64 real = real_in_chunk(s), chunk = blockIdx.y * s.length;
    u8* signs = message + blockIdx.y * row_bytes(s);
    double sum = 0;
    for (i64 tile = first_tile(); tile < real; tile += tile_stride()) {
        i64 at = tile + 4 * threadIdx.x;
        int count = clamp(real - at, 4);
        unsigned bits = 0;
        if (count > 0) {
            i64 block = block_of(at, s);
            float scale = old_scales[blockIdx.y * s.blocks + block];
            Four<float> before = {};
            if (scale >= 0) before = *(const Four<float>*)(old + chunk + at);
            Four<float> values = source(chunk + at, block, count);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                if (scale >= 0) values.at[i] += error_of(before.at[i], scale);
                if (i >= count) values.at[i] = 0;
                bits = bits << 1 | (values.at[i] >= 0);
                sum += term(values.at[i], s.rms);
            }
            store_aligned(fresh + chunk + at, values);
        }
        unsigned next = __shfl_xor_sync(WHOLE_WARP, bits, 1);
        if (count > 0 && threadIdx.x % 2 == 0) signs[at >> 3] = bits << 4 | next;
    }
    if (grid_sum(sum, scratch) && s.shared_scale)
        for (i64 row = threadIdx.x; row < gridDim.y; row += THREADS)
            publish(scale_of(sum, s.count, s.rms), row, 0, scales, message, s);
}

// Both sides of a stage.
struct Sides {
    const float *old, *old_scales;
    float *fresh, *scales;
};

__device__ inline i64 thread_in_grid() { return ((i64)blockIdx.y * gridDim.x + blockIdx.x) * THREADS + threadIdx.x; }
__device__ inline i64 threads_in_grid() { return (i64)gridDim.y * gridDim.x * THREADS; }

// Whether any rank had a non-finite value. If so, this copies both stages' old sides over their new
// ones; `thread_in_grid` copies the elements from its own number on, `threads_in_grid` apart.
__device__ inline bool restored(const u8* gathered, Sides worker, Sides server, i64 served, Scratch* scratch,
                                const Settings& s) {
    bool failed = false;
    for (int rank = threadIdx.x; rank < s.ranks; rank += THREADS)
        failed |= !isfinite(read_scale(gathered + rank * row_bytes(s), 0, s));
    failed = __syncthreads_or(failed);
    i64 thread = thread_in_grid(), threads = threads_in_grid();
    if (thread == 0) scratch->failed = failed;
    if (!failed) return false;
    for (i64 i = thread; i < s.count; i += threads) worker.fresh[i] = worker.old[i];
    for (i64 i = thread; i < served; i += threads) server.fresh[i] = server.old[i];
    for (i64 i = thread; i < s.ranks * s.blocks; i += threads) worker.scales[i] = worker.old_scales[i];
    for (i64 i = thread; i < s.blocks; i += threads) server.scales[i] = server.old_scales[i];
    return true;
}
