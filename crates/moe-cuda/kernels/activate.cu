// out[r, i] = silu(x[r, i]) * x[r, width + i]. The layer does this inside its first matmul instead.
#include "prelude.cuh"

extern "C" __global__ void __launch_bounds__(256) activate(const Matrix out, const Matrix x, const int rows, const int width) {
    wait_for_earlier_kernels();
    for (int64 row = warp_in_grid(); row < rows; row += warps_in_grid()) {
#pragma unroll 4
        for (int column = lane_index(); column < width; column += 32) {
            float gate = load_float(x, row, column), up = load_float(x, row, width + column);
            store_float(out.at(row, column), out.dtype, gate * sigmoid(gate) * up);
        }
    }
}
