// For benchmarks alone: the FP8 tensor cores, with no memory traffic.
#include "ptx/fp8.cuh"
#include "ptx/sm90.cuh"

constexpr int THREADS = 256;

// Four E4M3 codes of random sign and mantissa. Power, and so the clock, depends on the data.
inline uint32 noise(uint32 seed) { return (seed * 2654435761u ^ seed * 40503u << 13) & 0x8f8f8f8f | 0x30303030; }

// Each thread does 8192 multiply-adds a round, and stores a sum so that none is optimised away.
extern "C" __global__ void __launch_bounds__(THREADS) peak_fp8(float* sink, const int rounds) {
    wait_for_earlier_kernels();
    float total = 0;
#if HAS_WGMMA
    float accumulators[64];
    __shared__ __align__(1024) uint32 operands[(64 + 128) * 32];
    for (int index = threadIdx.x; index < (64 + 128) * 32; index += THREADS) operands[index] = noise(index);
    fence_async_proxy();
    __syncthreads();
#pragma unroll 1
    for (int round = 0; round < rounds; ++round) {
        start_fp8_product(accumulators, SharedOperand<>{shared_address(operands)},
                          {shared_address(operands + 64 * 32)});
        // The multiprocessor's other warpgroups fill the gap.
        wait_for_wgmmas<0>();
        pin_registers(accumulators);
    }
#else
    float accumulators[64] = {};
    uint32 left[4][4];
#pragma unroll
    for (int index = 0; index < 16; ++index) left[index / 4][index % 4] = noise(threadIdx.x + index * THREADS);
    for (int round = 0; round < rounds; ++round) {
#pragma unroll
        for (int index = 0; index < 64; ++index) {
            mma_fp8(((float (*)[4])accumulators)[index % 16], left[index / 16], left[index % 4][0], left[index % 4][1]);
        }
    }
#endif
#pragma unroll
    for (float sum : accumulators) total += sum;
    if (total == 0.125f) *sink = total;
}
