// The epilogue of the kernels that swap the operands, so that a few tokens fill a product.
//
// Sixteen warps share a tile, and warp w has the 16 weight rows from 16 * w on. A lane's sums[4 * j + 2 * h + i] is row
// 8 * h + row_in_warp() of those, and token 8 * j + 2 * (lane % 4) + i. The results pass through shared memory, 16
// tokens at a time, and each warp then finishes one token's.
#pragma once
#include "gemm/epilogue.cuh"
#include "gemm/fp8/fragments.cuh"

constexpr int SWAPPED_WARPS = FP8_TILE_WEIGHTS / 16;

// A row has two halves of 128 sums: the gate and up, or two blocks of outputs. The padding avoids bank conflicts.
constexpr int RESULT_ROWS = SWAPPED_WARPS;
struct __align__(16) ResultRows {
    float rows[RESULT_ROWS][2 * FP8_BLOCK + 4];
};

// Stores four adjacent values at `offset + column`, as far as they are within `outputs`.
inline void store_four(const Matrix& out, int row, int offset, int column, int outputs, const float (&values)[4]) {
    char* to = out.at(row, offset + column);
    if (!out.aligned || offset % 4 != 0 || column + 4 > outputs) {
        store_pair(out, row, offset, column, outputs, values[0], values[1]);
        store_pair(out, row, offset, column + 2, outputs, values[2], values[3]);
    } else if (out.dtype == F32) *(float4*)to = {values[0], values[1], values[2], values[3]};
    else if (out.dtype == F16)
        *(uint2*)to = {encode_pair<F16>(values[0], values[1]), encode_pair<F16>(values[2], values[3])};
    else *(uint2*)to = {encode_pair<BF16>(values[0], values[1]), encode_pair<BF16>(values[2], values[3])};
}

// A warp's work on one token's row. A lane has four adjacent sums of each half.
struct RowEpilogue {
    const Gemm& problem;
    const int first_column;
    float bias[2][4] = {};

    RowEpilogue(const Gemm& problem, const Tile& tile) : problem(problem), first_column(tile.column) {
        if (!EXTRAS || !problem.bias.data) return;
#pragma unroll
        for (int index = 0; index < 8; ++index) {
            const int half = index / 4, output = min(column_of(half) + index % 4, problem.outputs - 1);
            bias[half][index % 4] =
                load_wide_unconditionally(problem.bias.at(tile.group, offset_of(half) + output), problem.bias.dtype);
        }
    }

    int column_of(int half) const { return first_column + (GATED ? 0 : half * FP8_BLOCK) + 4 * lane_index(); }
    int offset_of(int half) const { return GATED ? half * problem.outputs : 0; }

    void finish(int row, const float* sums) const {
        float values[2][4];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const float4 four = ((const float4*)sums)[half * 32 + lane_index()];
            values[half][0] = four.x, values[half][1] = four.y, values[half][2] = four.z, values[half][3] = four.w;
#pragma unroll
            for (int index = 0; index < 4 && EXTRAS; ++index) values[half][index] += bias[half][index];
            if (SAVES)
                store_four(problem.pre_activation, row, offset_of(half), column_of(half), problem.outputs,
                           values[half]);
        }
#pragma unroll
        for (int half = 0; half < 2; half += Gemm::OPERANDS) {
            if constexpr (QUANTIZES) quantize(row, column_of(half), values[half], values[half + GATED]);
            else store(row, column_of(half), values[half]);
        }
    }

    void store(int row, int column, float (&results)[4]) const {
#pragma unroll
        for (int index = 0; index < 4 && EXTRAS; ++index) {
            if (problem.add && column + index < problem.outputs) {
                results[index] += load_wide(problem.out.at(row, column + index), problem.out.dtype);
            }
        }
        store_four(problem.out, row, 0, column, problem.outputs, results);
    }

    void quantize(int row, int column, const float (&gate)[4], const float (&up)[4]) const {
        float results[4], largest = 0;
#pragma unroll
        for (int index = 0; index < 4; ++index) {
            results[index] = problem.activate<true>(gate[index], up[index]);
            if (column + index < problem.outputs) largest = fmaxf(largest, fabsf(results[index]));
        }
        const FastScale scale(warp_largest(largest));
        if (OUT_INTERLEAVED) store_interleaved(problem.out, row, column, problem.outputs, four_codes(scale, results));
        else store_four_codes(problem.out, row, column, problem.outputs, four_codes(scale, results));
        if (lane_index() == 0 && column < problem.outputs) {
            *(float*)problem.out_scales.at(row, column / FP8_BLOCK) = scale.value;
        }
    }
};

inline void synchronize_swapped_warps() { asm volatile("bar.sync 1, %0;" ::"n"(32 * SWAPPED_WARPS) : "memory"); }

// All the warps call this. It waits for them before it writes to `results`.
inline void
store_swapped(const Gemm& problem, const Tile& tile, const SwappedSums& sums, ResultRows& results, int warp) {
    const RowEpilogue epilogue(problem, tile);
    const int tokens = min(tile.end - tile.row, ROWS), lane = lane_index();
    const int panel = warp / 4, position = panel % Gemm::OPERANDS * FP8_BLOCK + panel_column(panel);
    float* const own = results.rows[lane % 4 * 2] + position + warp % 4 * 16 + row_in_warp();
#pragma unroll 1
    for (int first = 0; first < tokens; first += RESULT_ROWS) {
        synchronize_swapped_warps();
#pragma unroll
        for (int turn = 0; turn < ROWS / RESULT_ROWS; ++turn) {
            if (first != turn * RESULT_ROWS) continue;
#pragma unroll
            for (int index = 0; index < 8; ++index) {
                const int token = index / 4 * 8 + index % 2;
                own[token * sizeof(results.rows[0]) / sizeof(float) + index / 2 % 2 * 8] = sums[8 * turn + index];
            }
        }
        synchronize_swapped_warps();
        if (first + warp < tokens) epilogue.finish(tile.row + first + warp, results.rows[warp]);
    }
}
