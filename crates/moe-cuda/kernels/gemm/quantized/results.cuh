// The epilogue of the GEMMs for quantised weights. main_loop.cuh says how the accumulators are laid out.
#pragma once
#include "gemm/quantized/units.cuh"
#include "ptx/copies.cuh"

// Those of one unit, for `tokens` of a group's rows from `row` on.
struct UnitResults {
    int group, row, tokens, unit;
};

// The sums are `restore` times too small. A thread has two adjacent rows of each panel, so it stores straight from its
// registers, and a warp fills whole sectors.
template <class Function, int COUNT>
void store_results(const Gemm& problem, const UnitResults& tile, const float (&accumulators)[2][COUNT], float restore) {
    constexpr bool HAS_GATE = Function::GATED, IS_SAVED = SAVES && !Function::IS_IDENTITY;
    const int first_token = threadIdx.x % 4 * 2, tokens_left = tile.tokens - first_token;
    const bool has_second = HAS_GATE || 2 * tile.unit + 1 < panels_of(problem);
    int rows[2];
    float bias[2][2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half)
        rows[half] = panel_of(problem, HAS_GATE, tile.unit, half) * PANEL_ROWS + threadIdx.x % 128 / 4 * 2;
    if (problem.bias.data) {
#pragma unroll
        for (int index = 0; index < 4; ++index) {
            bias[index / 2][index % 2] =
                load_wide_unconditionally(problem.bias.at(tile.group, rows[index / 2] + index % 2), problem.bias.dtype);
        }
    }
    const uint32 pitch = problem.out.row_stride, saved_pitch = problem.pre_activation.row_stride;
    char* out = problem.out.data + (uint64)pitch * (tile.row + first_token) + (int64)rows[0] * size_of(OUT);
    char* saved = problem.pre_activation.data + (uint64)saved_pitch * (tile.row + first_token);
    // Otherwise the compiler works it out again for each store.
    asm volatile("" : "+l"(out));
#pragma unroll
    for (int index = 0; index < COUNT / 2; ++index) {
        const int token = index / 2 * 8 + index % 2;
        auto sum = [&](int half, int row) {
            return fmaf(accumulators[half][index / 2 * 4 + row * 2 + index % 2], restore, bias[half][row]);
        };
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const bool wanted = (token < 2 * COUNT - GRANULE || token < tokens_left) && (half == 0 || has_second);
            if (IS_SAVED)
                store_if(wanted, saved + (uint64)saved_pitch * token + 2ll * rows[half],
                         encode_pair<ELEMENT>(sum(half, 0), sum(half, 1)));
            if (HAS_GATE && half == 1) continue;
            auto result = [&](int row) {
                return Function::template apply<true>(problem.activation, sum(half, row), sum(1, row)).value;
            };
            char* to = out + (uint64)pitch * token + half * PANEL_ROWS * size_of(OUT);
            if constexpr (OUT == F32) store_if(wanted, to, result(0), result(1));
            else store_if(wanted, to, encode_pair<ELEMENT>(result(0), result(1)));
        }
    }
}
