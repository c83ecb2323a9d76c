// Quantised weights as dense ones, a row to a warp. The host sets WeightFormat.
#include "common/matrix.cuh"
#include "settings.cuh"

constexpr int THREADS = 256, COUNT = 4;

struct Dequantization {
    Matrix out, codes, scales;
    // Bytes from one matrix to the next.
    int64 out_stride, codes_stride, scales_stride;
    int matrices, rows, columns, rows_per_scale_log2;
};

template <class Format> void decode_row(const Dequantization& problem, int64 matrix, int row) {
    const char* codes = problem.codes.at(row & -Format::INTERLEAVED_ROWS, 0) + matrix * problem.codes_stride;
    const char* scales = problem.scales.at(row >> problem.rows_per_scale_log2, 0) + matrix * problem.scales_stride;
    if (Format::INTERLEAVED_ROWS > 1) scales = codes + row % Format::INTERLEAVED_ROWS;
    const DType dtype = problem.out.dtype;
    for (uint32 column = lane_index() * COUNT; column < problem.columns; column += 32 * COUNT) {
        const bool is_whole = column + COUNT <= problem.columns;
        typename Format::template Decoder<COUNT> weights;
        if constexpr (Format::RAGGED_ROWS) {
            if (problem.codes.aligned && is_whole) weights.load(codes, scales, column);
            else weights.load_bytewise(codes, scales, column, problem.columns);
        } else weights.load(codes, scales, column);

        const float4 four = {weights[0], weights[1], weights[2], weights[3]};
        char* to = problem.out.at(row, column) + matrix * problem.out_stride;
        if (!problem.out.aligned || !is_whole) {
#pragma unroll
            for (int index = 0; index < COUNT; ++index) {
                if (column + index < problem.columns)
                    store_float(to + index * problem.out.column_stride, dtype, weights[index]);
            }
        } else if (dtype == F32) *(float4*)to = four;
        else if (dtype == F16) *(uint2*)to = {encode_pair<F16>(four.x, four.y), encode_pair<F16>(four.z, four.w)};
        else *(uint2*)to = {encode_pair<BF16>(four.x, four.y), encode_pair<BF16>(four.z, four.w)};
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) dequantize(const Dequantization problem) {
    wait_for_earlier_kernels();
    for (int64 row = warp_in_grid(); row < (int64)problem.matrices * problem.rows; row += warps_in_grid()) {
        decode_row<WeightFormat>(problem, row / problem.rows, row % problem.rows);
    }
}
