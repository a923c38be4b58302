// The 1-bit allreduce for CUDA.

#include "common.cuh"

struct Input {
    const void* x;
    int dtype;
    __device__ Four<float> operator()(i64 at, i64, int count) const {
        if (dtype == FLOAT32) return load((const float*)x + at, count);
        Four<u16> halves = load((const u16*)x + at, count);
        Four<float> values;
#pragma unroll
        for (int i = 0; i < 4; i++)
            values.at[i] = dtype == FLOAT16 ? from_float16(halves.at[i]) : __uint_as_float((unsigned)halves.at[i] << 16);
        return values;
    }
};

struct Average {
    const u8* received;
    const float* shares;  // each rank's first scale over the rank count
    Settings s;
    __device__ Four<float> operator()(i64 at, i64 block, int) const {
        Four<float> values = {};
        for (int rank = 0; rank < s.ranks; rank++) {
            const u8* row = received + rank * row_bytes(s);
            float share = block == 0 && rank < THREADS ? shares[rank] : read_scale(row, block, s) / s.ranks;
            unsigned signs = read_signs(row, at);
#pragma unroll
            for (int i = 0; i < 4; i++) values.at[i] += signs & 8 >> i ? share : -share;
        }
        return values;
    }
};

// `x` may be `fresh` itself.
extern "C" __global__ void __launch_bounds__(THREADS)
onebit_encode(const void* x, int dtype, const float* old, const float* old_scales, float* fresh, float* scales,
              u8* message, Scratch* scratch, Settings s) {
    compress(Input{x, dtype}, old, old_scales, fresh, scales, message, scratch, s);
}

extern "C" __global__ void __launch_bounds__(THREADS)
onebit_serve(const u8* received, const float* old, const float* old_scales, float* fresh, float* scales,
             u8* reply, Scratch* scratch, Settings s) {
    __shared__ float shares[THREADS];
    if (threadIdx.x < s.ranks) shares[threadIdx.x] = read_scale(received + threadIdx.x * row_bytes(s), 0, s) / s.ranks;
    __syncthreads();
    compress(Average{received, shares, s}, old, old_scales, fresh, scales, reply, scratch, s);
}

// Follows either of the above when blocks have scales of their own, with one warp for each. If any
// value was not finite, no scale is.
extern "C" __global__ void __launch_bounds__(THREADS)
onebit_block_scales(const float* fresh, float* scales, u8* message, const Scratch* scratch, Settings s) {
    i64 real = real_in_chunk(s);
    const float* values = fresh + blockIdx.y * s.length;
    double total = scratch->total;
    for (i64 block = (i64)blockIdx.x * WARPS + threadIdx.x / 32; block < s.blocks; block += (i64)gridDim.x * WARPS) {
        i64 start = block * s.block, count = clamp(real - start, s.block);
        double sum = 0;
        for (i64 i = threadIdx.x % 32; i < count; i += 32) sum += term(values[start + i], s.rms);
        sum = warp_sum(sum);
        if (threadIdx.x % 32 == 0)
            publish(isfinite(total) ? scale_of(sum, count, s.rms) : (float)total, blockIdx.y, block, scales, message, s);
    }
}

template <typename T> __device__ inline void store_decoded(T* to, T plus, T minus, unsigned signs, int count) {
    Four<T> values;
#pragma unroll
    for (int i = 0; i < 4; i++) values.at[i] = signs & 8 >> i ? plus : minus;
    store(to, values, count);
}

// After a non-finite value on any rank it writes NaN. `out` may be `worker_old` itself: a thread
// overwrites only the elements that it has copied.
extern "C" __global__ void __launch_bounds__(THREADS)
onebit_decode(const u8* gathered, void* out, int dtype,
              const float* worker_old, const float* worker_old_scales, float* worker_fresh, float* worker_scales,
              const float* server_old, const float* server_old_scales, float* server_fresh, float* server_scales,
              i64 served, Scratch* scratch, Settings s) {
    Sides worker = {worker_old, worker_old_scales, worker_fresh, worker_scales};
    Sides server = {server_old, server_old_scales, server_fresh, server_scales};
    if (restored(gathered, worker, server, served, scratch, s)) {
        for (i64 i = thread_in_grid(); i < s.count; i += threads_in_grid()) {
            if (dtype == FLOAT32) ((float*)out)[i] = __uint_as_float(0x7fc00000);
            else ((u16*)out)[i] = dtype == FLOAT16 ? 0x7e00 : 0x7fc0;
        }
        return;
    }
    i64 real = real_in_chunk(s), chunk = blockIdx.y * s.length;
    const u8* row = gathered + blockIdx.y * row_bytes(s);
    float scale = read_scale(row, 0, s);
    for (i64 at = first_tile() + 4 * threadIdx.x; at < real; at += tile_stride()) {
        if (s.blocks > 1) scale = read_scale(row, block_of(at, s), s);
        int count = clamp(real - at, 4);
        if (dtype == FLOAT32) {
            store_decoded((float*)out + chunk + at, scale, -scale, read_signs(row, at), count);
        } else {
            u16 plus = to_half(scale, dtype);
            store_decoded((u16*)out + chunk + at, plus, (u16)(plus ^ 0x8000), read_signs(row, at), count);
        }
    }
}

// Leaves the sum in scratch->total.
extern "C" __global__ void __launch_bounds__(THREADS)
onebit_squared_error(const float* old, const float* old_scales, Scratch* scratch, Settings s) {
    i64 real = real_in_chunk(s);
    double sum = 0;
    for (i64 at = first_tile() + 4 * threadIdx.x; at < real; at += tile_stride()) {
        float scale = old_scales[blockIdx.y * s.blocks + block_of(at, s)];
        if (scale < 0) continue;
        Four<float> values = *(const Four<float>*)(old + blockIdx.y * s.length + at);
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (at + i < real) sum += term(error_of(values.at[i], scale), true);
    }
    grid_sum(sum, scratch);
}
