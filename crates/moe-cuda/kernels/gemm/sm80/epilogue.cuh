// How a warp of the GEMM on mma.sync stores its results.
#pragma once
#include "gemm/epilogue.cuh"
#include "gemm/sm80/config.cuh"

constexpr int OUTPUT_SQUARES = WEIGHT_SQUARES / Gemm::OPERANDS;

// The accumulators behind one of a lane's two results in `line`, which counts its rows, and in the `eighth` column.
inline Output output_at(Accumulators& accumulators, int line, int eighth, int index) {
    auto& across = accumulators[line / 2];
    return {across[eighth][line % 2 * 2 + index], across[eighth + GATED * WEIGHT_SQUARES][line % 2 * 2 + index]};
}

inline int row_of(const Tile& tile, int line) { return tile.row + warp_row() + line * 8 + lane_index() / 4; }

// Stores `value(output)` from column `offset` on. Adjacent lanes swap a pair, so that a quad fills a whole sector.
template <class Value>
void store_sectors(const Matrix& matrix, int offset, int outputs, const Tile& tile, Accumulators& accumulators,
                   Value value) {
    const int lane = lane_index(), own_column = tile.column + warp_line() + lane % 2 * 8 + lane / 2 % 2 * 4;
#pragma unroll
    for (int line = 0; line < 2 * ROW_SQUARES; ++line) {
        char* start = matrix.data + row_of(tile, line) * matrix.row_stride + 2ll * (offset + own_column);
#pragma unroll
        for (int square = 0; square < OUTPUT_SQUARES; ++square) {
            auto pair = [&](int eighth) {
                return encode_pair<ELEMENT>(value(output_at(accumulators, line, eighth, 0)),
                                            value(output_at(accumulators, line, eighth, 1)));
            };
            const uint32 left = pair(2 * square), right = pair(2 * square + 1);
            const uint32 other = __shfl_xor_sync(ALL_LANES, lane % 2 ? left : right, 1);
            if (row_of(tile, line) < tile.end && own_column + line_of(square) < outputs)
                *(uint2*)(start + 2 * line_of(square)) = lane % 2 ? uint2{other, right} : uint2{left, other};
        }
    }
}

inline void store_results(const Gemm& problem, const Tile& tile, Accumulators& accumulators) {
    auto each = [&](auto body) {
#pragma unroll
        for (int line = 0; line < 2 * ROW_SQUARES; ++line) {
#pragma unroll
            for (int eighth = 0; eighth < 2 * OUTPUT_SQUARES; ++eighth) {
                body(row_of(tile, line),
                     tile.column + warp_line() + line_of(eighth / 2) + eighth % 2 * 8 + lane_index() % 4 * 2,
                     output_at(accumulators, line, eighth, 0), output_at(accumulators, line, eighth, 1));
            }
        }
    };
    add_extras(problem, tile, each);
    if constexpr (!STORES_SECTORS) store_directly<true>(problem, tile, each);
    else {
#pragma unroll
        for (int half = 0; half < Gemm::OPERANDS; ++half) {
            if (Gemm::Activation::IS_IDENTITY || !problem.pre_activation.data) break;
            store_sectors(problem.pre_activation, half * problem.outputs, problem.outputs, tile, accumulators,
                          [&](Output output) { return output[half]; });
        }
        store_sectors(problem.out_of(tile.group), 0, problem.outputs, tile, accumulators,
                      [&](Output output) { return problem.activate<true>(output.gate, output.up); });
    }
}
