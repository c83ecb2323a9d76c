// Kernels for benchmarks alone.
#if HAS_WGMMA
#include "ptx/sm90.cuh"
#include "ptx/wgmma.cuh"
#elif ARCH >= 800
#include "ptx/sm80.cuh"
#else
#include "common/dtypes.cuh"
#endif

constexpr int THREADS = 256, HOLD_THREADS = 1;

// Keeps the stream busy while the host queues the work to be timed.
extern "C" __global__ void hold(const uint64 nanoseconds) {
    auto now = [] {
        uint64 time;
        asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
        return time;
    };
    wait_for_earlier_kernels();
    for (const uint64 start = now(); now() - start < nanoseconds;) {}
}

// Two 16-bit floats of random sign and mantissa. Power, and so the clock, depends on the data.
inline uint32 noise(uint32 seed) { return (seed * 2654435761u ^ seed * 40503u << 13) & 0x81ff81ff | 0x3c003c00; }

// Each thread of these does 512 multiply-adds a round, and stores a sum so that none is optimised away.
extern "C" __global__ void __launch_bounds__(THREADS) peak_f32(float* sink, const int rounds) {
    wait_for_earlier_kernels();
    float accumulators[16], factor = decode<BF16>(noise(threadIdx.x)), total = 0;
    for (int index = 0; index < 16; ++index) accumulators[index] = index;
    for (int round = 0; round < rounds; ++round) {
#pragma unroll
        for (int index = 0; index < 512; ++index) {
            accumulators[index % 16] = fmaf(accumulators[index % 16], factor, 1.5f);
        }
    }
    for (float sum : accumulators) total += sum;
    if (total == 0.125f) *sink = total;
}

#if ARCH >= 800
// Each thread of this does 8192.
extern "C" __global__ void __launch_bounds__(THREADS) peak_16_bit(float* sink, const int rounds) {
    wait_for_earlier_kernels();
    float total = 0;
#if HAS_WGMMA
    __shared__ __align__(1024) uint32 operands[(64 + 256) * 32];
    for (int index = threadIdx.x; index < (64 + 256) * 32; index += THREADS) operands[index] = noise(index);
    fence_async_proxy();
    __syncthreads();
    const SharedOperand<> left{shared_address(operands)}, right{shared_address(operands + 64 * 32)};
    float accumulators[128];
    for (int round = 0; round < rounds; ++round) {
        begin_wgmmas();
#pragma unroll
        for (int slice = 0; slice < 4; ++slice) wgmma<BF16>(accumulators, left, right, slice, round + slice > 0);
        commit_wgmmas();
        wait_for_wgmmas<1>();
    }
    wait_for_wgmmas<0>();
    pin_registers(accumulators);
#pragma unroll
    for (float sum : accumulators) total += sum;
#else
    const uint32 left[4] = {noise(threadIdx.x), noise(threadIdx.x + 256), noise(threadIdx.x + 512),
                            noise(threadIdx.x + 768)};
    float accumulators[16][4] = {};
    for (int round = 0; round < rounds; ++round) {
#pragma unroll
        for (int index = 0; index < 128; ++index) {
            mma<BF16>(accumulators[index % 16], left, left[index % 4], left[index / 4 % 4]);
        }
    }
#pragma unroll
    for (auto& sum : accumulators) total += sum[0];
#endif
    if (total == 0.125f) *sink = total;
}
#endif
