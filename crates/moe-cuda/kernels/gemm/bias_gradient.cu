// out[g] = the sum of the rows of group g in x. With a plan, a row is its pair's token, times the pair's weight if any.
//
// A block takes one group and 32 packets of columns. Its warps take rows in turn, and their sums are added in order.
#include "common/groups.cuh"
#include "permute/rows.cuh"

constexpr int WARPS = THREADS / 32, COLUMNS = 32 * WIDTH;
// Rows whose loads are in flight together.
constexpr int BATCH = 4;

extern "C" __global__ void __launch_bounds__(THREADS)
bias_gradient(const Matrix out, const Matrix x, const Matrix weights, const Plan plan, const GroupTable groups,
              const int columns, const int add) {
    __shared__ float partial[WARPS][COLUMNS];
    const int warp = threadIdx.x / 32, across = divide_up(columns, COLUMNS);
    wait_for_earlier_kernels();

    for (int64 item = blockIdx.x; item < (int64)groups.count * across; item += gridDim.x) {
        const int group = item / across, first = item % across * COLUMNS;
        const int start = groups.start(group), end = start + groups.length(group);
        const int column = min(first + lane_index() * WIDTH, columns - WIDTH);
        float accumulators[WIDTH] = {};
        for (int top = start + warp * BATCH; top < end; top += WARPS * BATCH) {
            Packet<IN> packets[BATCH];
            int pairs[BATCH], sources[BATCH];
#pragma unroll
            for (int slot = 0; slot < BATCH; ++slot) pairs[slot] = min(top + slot, end - 1);
            if (plan.pair_of_row) {
#pragma unroll
                for (int& pair : pairs) pair = plan.pair_of_row[pair];
            }
#pragma unroll
            for (int slot = 0; slot < BATCH; ++slot)
                sources[slot] = (uint32)pairs[slot] / plan.top_k, packets[slot].load(x, sources[slot], column);
#pragma unroll
            for (int slot = 0; slot < BATCH; ++slot) {
                if (top + slot >= end) break;
                const float weight =
                    weights.data ? load_float(weights, sources[slot], pairs[slot] - sources[slot] * plan.top_k) : 1;
#pragma unroll
                for (int index = 0; index < WIDTH; ++index) {
                    accumulators[index] = fmaf(weight, packets[slot].get(index), accumulators[index]);
                }
            }
        }
#pragma unroll
        for (int index = 0; index < WIDTH; ++index) partial[warp][lane_index() * WIDTH + index] = accumulators[index];
        __syncthreads();
        if (threadIdx.x < COLUMNS && first + threadIdx.x < columns) {
            float sum = add ? load_float(out, group, first + threadIdx.x) : 0;
            for (const auto& line : partial) sum += line[threadIdx.x];
            store_float(out.at(group, first + threadIdx.x), out.dtype, sum);
        }
        __syncthreads();
    }
}
