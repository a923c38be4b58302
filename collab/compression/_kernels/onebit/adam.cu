// 1-bit Adam's step for CUDA: the first and the last kernel of kernels.cu, with Adam's arithmetic
// inside. The intrinsics keep products and sums apart, so that they round as on the CPU.

#include "common.cuh"

// The same fields as TENSOR in stage.py.
struct Tensor {
    i64 start, stop;  // within the flat state
    const float* gradient;
    float* weights;  // null leaves the update to the caller
    double beta, shrink, step_size;
};

struct Tensors {
    const Tensor* first;
    int count;

    // The first tensor that ends after element `at`.
    __device__ const Tensor* holding(i64 at) const {
        int low = 0, high = count - 1;
        while (low < high) {
            int middle = (low + high) / 2;
            if (first[middle].stop > at) high = middle;
            else low = middle + 1;
        }
        return first + low;
    }
};

__device__ inline float blend(float momentum, float gradient, const Tensor& t) {
    return __fadd_rn(__fmul_rn(momentum, (float)t.beta), __fmul_rn(gradient, (float)(1 - t.beta)));
}

__device__ inline float moved(float weight, float momentum, float denominator, const Tensor& t) {
    float move = __fdiv_rn(__fmul_rn(momentum, (float)-t.step_size), denominator);
    return __fadd_rn(__fmul_rn(weight, (float)t.shrink), move);
}

__device__ inline Four<float> unpacked(const u8* row, i64 place, float scale) {
    unsigned signs = read_signs(row, place);
    Four<float> values;
#pragma unroll
    for (int i = 0; i < 4; i++) values.at[i] = signs & 8 >> i ? scale : -scale;
    return values;
}

struct Momentum {
    Tensors tensors;
    const float* exp_avg;
    const u8* row;  // this chunk's part of the last step's message, or null to read exp_avg
    float first_scale;
    Settings s;
    __device__ Four<float> operator()(i64 at, i64 block, int count) const {
        Four<float> values;
        if (row) values = unpacked(row, at - blockIdx.y * s.length, block ? read_scale(row, block, s) : first_scale);
        else values = load(exp_avg + at, count);
        const Tensor t = *tensors.holding(at);
        if (at + count <= t.stop) {
            Four<float> gradient = load(t.gradient + (at - t.start), count);
#pragma unroll
            for (int i = 0; i < 4; i++) values.at[i] = blend(values.at[i], gradient.at[i], t);
            return values;
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {  // these four lie in several tensors
            if (i >= count) continue;
            const Tensor* own = tensors.holding(at + i);
            values.at[i] = blend(values.at[i], own->gradient[at + i - own->start], *own);
        }
        return values;
    }
};

extern "C" __global__ void __launch_bounds__(THREADS)
onebit_encode_momentum(const Tensor* tensors, int tensor_count, const float* exp_avg, const u8* packed, int is_packed,
                       const float* old, const float* old_scales, float* fresh, float* scales, u8* message,
                       Scratch* scratch, Settings s) {
    const u8* row = is_packed ? packed + blockIdx.y * row_bytes(s) : nullptr;
    Momentum momentum = {{tensors, tensor_count}, exp_avg, row, row ? read_scale(row, 0, s) : 0.0f, s};
    compress(momentum, old, old_scales, fresh, scales, message, scratch, s);
}

// After a non-finite value on any rank it leaves the momentum and the weights as they are.
extern "C" __global__ void __launch_bounds__(THREADS)
onebit_update(const u8* gathered, const Tensor* first_tensor, int tensor_count,
              float* exp_avg, const float* denominator, int unpack,
              const float* worker_old, const float* worker_old_scales, float* worker_fresh, float* worker_scales,
              const float* server_old, const float* server_old_scales, float* server_fresh, float* server_scales,
              i64 served, Scratch* scratch, Settings s) {
    Sides worker = {worker_old, worker_old_scales, worker_fresh, worker_scales};
    Sides server = {server_old, server_old_scales, server_fresh, server_scales};
    if (restored(gathered, worker, server, served, scratch, s)) return;
    Tensors tensors = {first_tensor, tensor_count};
    i64 real = real_in_chunk(s), chunk = blockIdx.y * s.length;
    const u8* row = gathered + blockIdx.y * row_bytes(s);
    float scale = read_scale(row, 0, s);
    for (i64 place = first_tile() + 4 * threadIdx.x; place < real; place += tile_stride()) {
        if (s.blocks > 1) scale = read_scale(row, block_of(place, s), s);
        i64 at = chunk + place;
        int count = clamp(real - place, 4);
        Four<float> momentum = unpacked(row, place, scale), roots = load(denominator + at, count);
        const Tensor t = *tensors.holding(at);
        if (at + count > t.stop) {  // these four lie in several tensors
#pragma unroll
            for (int i = 0; i < 4; i++) {
                if (i >= count) continue;
                const Tensor* own = tensors.holding(at + i);
                if (!own->weights) continue;
                float* weight = own->weights + (at + i - own->start);
                *weight = moved(*weight, momentum.at[i], roots.at[i], *own);
            }
        } else if (t.weights) {
            Four<float> weights = load(t.weights + (at - t.start), count);
#pragma unroll
            for (int i = 0; i < 4; i++) weights.at[i] = moved(weights.at[i], momentum.at[i], roots.at[i], t);
            store(t.weights + (at - t.start), weights, count);
        }
        if (unpack) store(exp_avg + at, momentum, count);
    }
}
