// The epilogue that all GEMM kernels share: the bias and the old output are added, the activation is applied, and the
// results are stored.
//
// A kernel shows its accumulators through `each(body)`, which calls `body(row, column, first, second)` for two adjacent
// outputs from an even column on, inside the output or not.
#pragma once
#include "gemm/scheduler.cuh"

// The accumulators behind one output. Without a gate, both name the same.
struct Output {
    float &gate, &up;

    float& operator[](int half) const { return half == 0 ? gate : up; }
};

// All loads are unconditional and come before any store, so that many are in flight at once.
template <int OPERANDS, bool WIDE, bool PAIRS, class Each>
void add_matrix_as(const Matrix& matrix, int end, int outputs, Each each) {
    auto value_of = [&](uint32 bits) {
        return WIDE ? decode<F32>(bits) : matrix.dtype == F16 ? decode<F16>(bits) : decode<BF16>(bits);
    };
    each([&](int row, int column, Output first, Output second) {
#pragma unroll
        for (int half = 0; half < OPERANDS; ++half) {
            const char* line = matrix.at(min(row, end - 1), half * outputs);
            uint2 bits;
            if constexpr (PAIRS && WIDE) bits = *(const uint2*)(line + 4ll * min(column, outputs - 2));
            else if constexpr (PAIRS)
                bits.x = *(const uint32*)(line + 2ll * min(column, outputs - 2)), bits.y = bits.x >> 16;
            else {
                auto element = [&](int index) -> uint32 {
                    const char* address = line + min(index, outputs - 1) * matrix.column_stride;
                    return WIDE ? *(const uint32*)address : *(const uint16*)address;
                };
                bits = {element(column), element(column + 1)};
            }
            first[half] += value_of(bits.x), second[half] += value_of(bits.y);
        }
    });
}

// Without OLD, the caller adds the old output itself.
template <bool OLD = true, class Problem, class Each>
void add_extras(const Problem& problem, const Tile& tile, Each each) {
#pragma unroll 1
    for (int is_old = !problem.bias.data; Problem::EXTRAS && is_old <= (OLD && problem.add); ++is_old) {
        Matrix matrix = is_old ? problem.out_of(tile.group) : problem.bias;
        if (!is_old) matrix.data = matrix.at(tile.group, 0), matrix.row_stride = 0;
        const bool pairs = matrix.aligned && problem.outputs % 2 == 0;
        if (matrix.dtype == F32 && pairs)
            add_matrix_as<Problem::OPERANDS, true, true>(matrix, tile.end, problem.outputs, each);
        else if (matrix.dtype == F32)
            add_matrix_as<Problem::OPERANDS, true, false>(matrix, tile.end, problem.outputs, each);
        else if (pairs) add_matrix_as<Problem::OPERANDS, false, true>(matrix, tile.end, problem.outputs, each);
        else add_matrix_as<Problem::OPERANDS, false, false>(matrix, tile.end, problem.outputs, each);
    }
}

// Stores two adjacent values at `offset + column`, as far as they are within `outputs`.
inline void store_pair(const Matrix& out, int row, int offset, int column, int outputs, float first, float second) {
    char* address = out.at(row, offset + column);
    if (out.aligned && offset % 2 == 0 && column + 1 < outputs) {
        if (out.dtype == F32) *(float2*)address = {first, second};
        else *(uint32*)address = out.dtype == BF16 ? encode_pair<BF16>(first, second) : encode_pair<F16>(first, second);
    } else if (column < outputs) {
        auto store = [&](char* to, float value) {
            if (out.dtype == F32) *(float*)to = value;
            else *(uint16*)to = out.dtype == BF16 ? encode_pair<BF16>(value, 0) : encode_pair<F16>(value, 0);
        };
        store(address, first);
        if (column + 1 < outputs) store(address + out.column_stride, second);
    }
}

// Each thread stores its own results. For FAST, see activation/activation.cuh.
template <bool FAST, class Problem, class Each>
void store_directly(const Problem& problem, const Tile& tile, Each each) {
    const Matrix out = problem.out_of(tile.group);
    each([&](int row, int column, Output first, Output second) {
        if (row >= tile.end) return;
#pragma unroll
        for (int half = 0; half < Problem::OPERANDS; ++half) {
            if (Problem::Activation::IS_IDENTITY || !problem.pre_activation.data) break;
            store_pair(problem.pre_activation, row, half * problem.outputs, column, problem.outputs, first[half],
                       second[half]);
        }
        auto result = [&](Output accumulators) {
            return problem.template activate<FAST>(accumulators.gate, accumulators.up);
        };
        store_pair(out, row, 0, column, problem.outputs, result(first), result(second));
    });
}
