// A grouped GEMM as all its kernels take it. With a gate, weights[g] has `outputs` gate rows and as many up rows.
//
// It has one of three forms:
//   Plain              out[r] = weights[g] * x[r], for each row r of each group g.
//   TransposedWeights  The same, with each matrix of weights stored [inputs, outputs].
//   WeightGradient     out[g] = transpose(x[rows of g]) * weights[rows of g]. A group's rows are the inputs of a
//   product
//                      of its own, `height` by `outputs`, and both operands are stored with the inputs first.
#pragma once
#include "activation/activation.cuh"
#include "common/groups.cuh"

// With GATHERS, a row of x is its pair's token. With HAS_EXTRAS, there may be a bias or an old output to add. Results
// go through `Function`, an `Activation`. For `WeightFormat`, see formats/decoder.cuh.
template <Form FORM, bool GATHERS, bool HAS_EXTRAS, class Function, class WeightFormat> struct GemmProblem {
    using Activation = Function;
    using Format = WeightFormat;
    static constexpr bool GATHERED = GATHERS, EXTRAS = HAS_EXTRAS, GATED = Activation::GATED;
    static constexpr int OPERANDS = Activation::OPERANDS;
    static constexpr bool RAGGED_INPUTS = FORM == Form::WeightGradient;
    static constexpr bool X_TRANSPOSED = RAGGED_INPUTS, WEIGHTS_TRANSPOSED = FORM != Form::Plain;
    static_assert(!RAGGED_INPUTS || (Activation::IS_IDENTITY && !Format::QUANTIZED));

    // `pre_activation`, if it is there, saves the results before the activation, for the backward pass.
    Matrix out, x, weights, scales, bias, pre_activation;
    // Only in gemm/fp8: the scales of x, and those of the output if that is quantised too.
    Matrix x_scales, out_scales;
    // Bytes from one group's matrix to the next: of the weights, or of the output if the inputs are ragged.
    int64 group_stride, scales_group_stride;
    GroupTable groups;
    const int* pair_of_row;
    ActivationConstants activation;
    int top_k, inputs, outputs, height, add, rows_per_scale_log2;

    int source_row(int row) const { return GATHERED ? (uint32)pair_of_row[row] / top_k : row; }
    // The rows of output that a group of this length has.
    int rows_of(int length) const { return RAGGED_INPUTS ? height : length; }
    const char* weights_of(int group) const { return weights.data + (RAGGED_INPUTS ? 0 : group * group_stride); }
    const char* weights_row(int group, int row) const {
        return weights_of(group) + (row & -Format::INTERLEAVED_ROWS) * weights.row_stride;
    }
    const char* scales_row(int group, int row) const {
        if (Format::INTERLEAVED_ROWS > 1) return weights_row(group, row) + (row & Format::INTERLEAVED_ROWS - 1);
        return scales.at(row >> rows_per_scale_log2, 0) + group * scales_group_stride;
    }

    // COUNT quantised weights of a stored row, where `column` is below `end`. Those from `end` on are zero.
    template <int COUNT> auto load_quantized(int group, int row, int column, int end) const {
        typename Format::template Decoder<COUNT> decoder;
        if constexpr (Format::RAGGED_ROWS) {
            if (!weights.aligned || column + COUNT > end)
                decoder.load_bytewise(weights_row(group, row), scales_row(group, row), column, end);
            else decoder.load(weights_row(group, row), scales_row(group, row), column);
        } else decoder.load(weights_row(group, row), scales_row(group, row), column);
        return decoder;
    }

    template <bool FAST> float activate(float gate, float up) const {
        return Activation::template apply<FAST>(activation, gate, up).value;
    }

    Matrix out_of(int group) const {
        Matrix matrix = out;
        if (RAGGED_INPUTS) matrix.data += group * group_stride;
        return matrix;
    }
};
