// out[t, k] = the sum of the parts of that pair's row, plus the row's offset if there are any; zero for a dropped pair.
#include "common/matrix.cuh"

constexpr int THREADS = 256;

extern "C" __global__ void __launch_bounds__(THREADS)
pair_sums(const Matrix out, const Matrix parts, const Matrix offsets, const int* row_of_pair, const int pairs,
          const int top_k, const int count) {
    wait_for_earlier_kernels();
    for (int64 pair = thread_in_grid(); pair < pairs; pair += threads_in_grid()) {
        const int row = row_of_pair[pair];
        float sum = 0;
#pragma unroll 4
        for (int part = 0; part < count && row >= 0; ++part) sum += *(const float*)parts.at(row, part);
        if (offsets.data && row >= 0) sum += *(const float*)offsets.at(row, 0);
        store_float(out.at((int)pair / top_k, (int)pair % top_k), out.dtype, sum);
    }
}
