// out[r, j] = x[r, order[g, j]] for each row r of each group g. A warp takes CHUNK columns of one row.
#include "common/groups.cuh"

constexpr int THREADS = 256, DEPTH = 8, CHUNK = 32 * DEPTH;

// If `pair_of_row` is there, a row of x is its pair's token.
extern "C" __global__ void __launch_bounds__(THREADS)
reorder_columns(const Matrix out, const Matrix x, const int* order, const GroupTable groups, const int* pair_of_row,
                const int top_k, const int columns, const int add) {
    wait_for_earlier_kernels();
    const int chunks = ((uint32)columns + CHUNK - 1) / CHUNK;
    for (int64 item = warp_in_grid(); item < (int64)groups.rows * chunks; item += warps_in_grid()) {
        const int row = item / chunks;
        const int group =
            count_not_above(groups.count, row, [&](int group) { return groups.start(group) + groups.length(group); });
        if (group == groups.count || row < groups.start(group)) continue;
        const int source = pair_of_row ? (uint32)pair_of_row[row] / top_k : row;
        const uint32 first = item % chunks * CHUNK + lane_index();

        // All loads come before any store, so that many are in flight at once.
        float values[DEPTH];
#pragma unroll
        for (int index = 0; index < DEPTH; ++index) {
            const uint32 column = min(first + 32 * index, (uint32)columns - 1);
            values[index] = load_wide(x.at(source, order[(int64)group * columns + column]), x.dtype);
            if (add) values[index] += load_wide(out.at(row, column), out.dtype);
        }
#pragma unroll
        for (int index = 0; index < DEPTH; ++index) {
            if (first + 32 * index < columns) store_float(out.at(row, first + 32 * index), out.dtype, values[index]);
        }
    }
}
