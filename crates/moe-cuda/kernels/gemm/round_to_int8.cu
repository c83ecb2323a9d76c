// Int8 activations: `out` gets the values that the codes of `x` stand for, in f32. A warp takes one block of a row.
#include "common/matrix.cuh"
#include "settings.cuh"

constexpr int THREADS = 256, INT8_BLOCK = 32;

extern "C" __global__ void __launch_bounds__(THREADS)
round_to_int8(const Matrix out, const Matrix x, const int rows, const int columns) {
    const int blocks = divide_up(columns, INT8_BLOCK);
    wait_for_earlier_kernels();
    for (int64 item = warp_in_grid(); item < (int64)rows * blocks; item += warps_in_grid()) {
        const int row = item / blocks, column = item % blocks * INT8_BLOCK + lane_index();
        const float value = column < columns ? load_wide(x.at(row, column), x.dtype) : 0;
        // Magnitudes have the order of their bits, with NaN last.
        const float largest = __uint_as_float(warp_max(__float_as_uint(value) & 0x7fffffff));
        const float scale = largest < infinity() ? fmaxf(largest / 127, 0x1p-126f) : __uint_as_float(0x7fc00000);
        if (column < columns) *(float*)out.at(row, column) = rintf(value / scale) * scale;
    }
}
