// Zeroes the counters of a fused launch of kernel.cu, since scratch may hold anything.
#include "common/dtypes.cuh"

constexpr int THREADS = 256;

extern "C" __global__ void __launch_bounds__(THREADS) clear_counters(uint32* counters, const int count) {
    wait_for_earlier_kernels();
    for (int64 index = thread_in_grid(); index < count; index += threads_in_grid()) counters[index] = 0;
}
