// Copies matrices of MXFP4 into FP8 with a scale for each 128 x 128, for many_tokens.cu to multiply long groups by.
//
// A block of threads takes a block of weights, and a thread 16 adjacent weights of four rows.
#include "fp8/scale.cuh"
#include "gemm/fp8/mxfp4.cuh"
#include "gemm/variant.cuh"

constexpr int THREADS = 256, WARPS = THREADS / 32, PASSES = FP8_BLOCK / (THREADS / 8);

// Both outputs are contiguous. Each group has `lines` rows of codes.
extern "C" __global__ void __launch_bounds__(THREADS)
expand_to_fp8(const Gemm problem, char* const codes, float* const scales, const int lines) {
    __shared__ uint32 largest_of_warp[WARPS];
    // Any further block is zero.
    __shared__ uint2 tables[32];
    const uint32 down = divide_up(lines, FP8_BLOCK), across = divide_up(problem.inputs, FP8_BLOCK);
    if (threadIdx.x < 32) tables[threadIdx.x] = magnitudes_at(threadIdx.x);
    wait_for_earlier_kernels();
    for (uint32 item = blockIdx.x; item < problem.groups.count * down * across; item += gridDim.x) {
        const int group = item / across / down, top = item / across % down * FP8_BLOCK + threadIdx.x / 8;
        // Threads past the matrix's end repeat its last weights.
        const uint32 column = min(item % across * FP8_BLOCK + threadIdx.x % 8 * 16, problem.inputs - 16);
        auto row_of = [&](int pass) { return min(top + pass * THREADS / 8, lines - 1); };
        uint2 words[PASSES];
        uint32 exponents[PASSES], largest = 0;
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
            words[pass] = *(const uint2*)(problem.weights_row(group, row_of(pass)) + column / 2);
            exponents[pass] = (uint8)problem.scales_row(group, row_of(pass))[column / MX_BLOCK];
            largest = max(largest, exponents[pass]);
        }
        largest = warp_max(largest);
        if (item != blockIdx.x) __syncthreads();
        if (lane_index() == 0) largest_of_warp[threadIdx.x / 32] = largest;
        __syncthreads();

        largest = warp_max(largest_of_warp[lane_index() % WARPS]);
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
            const uint2 table = tables[min(largest - exponents[pass], 31u)], own = words[pass];
            *(uint4*)(codes + ((int64)group * lines + row_of(pass)) * problem.inputs + column) = {
                look_up(table, own.x, 0), look_up(table, own.x, 1), look_up(table, own.y, 0), look_up(table, own.y, 1)};
        }
        if (threadIdx.x == 0) scales[item] = common_factor(largest);
    }
}
