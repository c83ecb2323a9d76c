// Zeroes the rows of a GEMM's output that belong to no group.
#include "common/groups.cuh"

constexpr int THREADS = 256;

extern "C" __global__ void __launch_bounds__(THREADS)
zero_gaps(const Matrix out, const GroupTable groups, const int columns) {
    wait_for_earlier_kernels();
    const int lane = lane_index(), size = size_of(out.dtype), warps = warps_in_grid();
    const int vector_columns = out.aligned ? columns / (16 / size) * (16 / size) : 0;

    // Gap g lies before group g, and one more follows the last. Every warp visits every gap, and takes its share of the
    // rows.
    for (int first_gap = 0; first_gap <= groups.count; first_gap += 32) {
        const int gap = first_gap + lane;
        int row = 0, end = 0;
        if (gap <= groups.count) {
            row = gap == 0 ? 0 : groups.starts[gap - 1] + groups.lengths[gap - 1];
            end = gap == groups.count ? groups.rows : groups.starts[gap];
        }
        row += ((int)warp_in_grid() - row % warps + warps) % warps;
        for (uint32 open = __ballot_sync(ALL_LANES, row < end); open; open &= open - 1) {
            const int owner = __ffs(open) - 1, gap_end = __shfl_sync(ALL_LANES, end, owner);
            for (int target = __shfl_sync(ALL_LANES, row, owner); target < gap_end; target += warps) {
                for (int column = lane * 16 / size; column < vector_columns; column += 32 * 16 / size) {
                    *(uint4*)out.at(target, column) = {};
                }
                for (int column = vector_columns + lane; column < columns; column += 32) {
                    store_float(out.at(target, column), out.dtype, 0);
                }
            }
        }
    }
}
