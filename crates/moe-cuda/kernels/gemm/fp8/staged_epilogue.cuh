// The epilogue of many_tokens.cu. A warp's results leave through its staging tiles, as ELEMENT or, after the
// activation, as E4M3. Then the outputs are a multiple of 64, and a quad holds each block of a row, so its scale takes
// two shuffles.
#pragma once
#include "gemm/fp8/loads.cuh"

// A lane's accumulators for one panel, in the order of `wgmma`.
constexpr int PANEL_SUMS = STAGING_VALUES;
using PanelSums = float[PANEL_SUMS];
static_assert(PANEL == STAGING_COLUMNS && QUANTIZES != Gemm::Activation::IS_IDENTITY);

struct StagedEpilogue {
    // The pass of the next tile's first step by which `finish<1>` must have run. With a gate, a block of results comes
    // from both passes.
    static constexpr int LAST_CHANCE = GATED ? 0 : 1;

    const Gemm& problem;
    // The third axis of `pre_activation_map` is the gate and up halves.
    const TensorMap &out_map, &pre_activation_map;
    Staging staging;
    // Before the first tile there are no rows, so `finish` stores nothing.
    int group = 0, row = 0, end = 0, column = 0;

    void take(const Tile& tile, int warp) {
        group = tile.group, row = tile.row + STAGING_ROWS * warp, end = tile.end, column = tile.column;
        if (SCALES_BY != ScalesBy::WholeRow) return;
        const char* scales = problem.scales_row(group, weight_row(problem, tile, lane_index() * FP8_TILE_WEIGHTS / 32));
        asm volatile("prefetch.global.L1 [%0];" ::"l"(scales));
    }

    // Disposes of the two panels of a PASS.
    template <int PASS> void finish(PanelSums (&accumulators)[PANELS]) {
#pragma unroll
        for (int panel = 2 * PASS; panel < 2 * PASS + 2; ++panel) {
            if (SCALES_BY == ScalesBy::WholeRow) scale_rows(accumulators[panel], panel);
            if (EXTRAS) add_bias(accumulators[panel], panel);
            if (SAVES || !QUANTIZES) store(accumulators[panel], panel);
        }
        if constexpr (QUANTIZES) {
#pragma unroll
            for (int panel = 2 * PASS; panel < 2 * PASS + 2; panel += Gemm::OPERANDS) {
#pragma unroll
                for (int index = 0; index < PANEL_SUMS; ++index) {
                    float& result = accumulators[panel][index];
                    result = problem.activate<true>(result, accumulators[panel + GATED][index]);
                }
            }
            if (GATED && PASS == 0) return;
            quantize(accumulators[GATED ? 0 : 2 * PASS], accumulators[2 * PASS + !GATED], GATED ? 0 : PASS);
        }
    }

    void scale_rows(PanelSums& sums, int panel) const {
        const float2* pairs = (const float2*)problem.scales_row(group, panel % Gemm::OPERANDS * problem.outputs);
        const uint32 first = (column + panel_column(panel)) / 2 + lane_index() % 4;
#pragma unroll
        for (int index = 0; index < PANEL_SUMS; index += 4) {
            const float2 pair = pairs[min(first + index, problem.outputs / 2 - 1u)];
            sums[index] *= pair.x, sums[index + 1] *= pair.y, sums[index + 2] *= pair.x, sums[index + 3] *= pair.y;
        }
    }

    void add_bias(PanelSums& sums, int panel) const {
        const int first = column + panel_column(panel) + lane_index() % 4 * 2;
#pragma unroll
        for (int index = 0; index < PANEL_SUMS / 2; ++index) {
            const int output = min(first + index / 2 * 8 + index % 2, problem.outputs - 1);
            const float bias = load_wide_unconditionally(
                problem.bias.at(group, panel % Gemm::OPERANDS * problem.outputs + output), problem.bias.dtype);
            sums[index / 2 * 4 + index % 2] += bias, sums[index / 2 * 4 + index % 2 + 2] += bias;
        }
    }

    // As results, or as the pre-activation.
    void store(const PanelSums& sums, int panel) {
        const int half = panel % Gemm::OPERANDS;
        Matrix matrix = QUANTIZES ? problem.pre_activation : problem.out;
        matrix.data = matrix.at(0, half * problem.outputs);
        staging.store<ELEMENT, false>(matrix, QUANTIZES ? pre_activation_map : out_map,
                                      {column + panel_column(panel), row, half}, end, problem.outputs, false,
                                      [&](int index) { return sums[index]; });
    }

    // The `first` and the `second` 64 results of the tile's `block`.
    void quantize(const PanelSums& first, const PanelSums& second, int block) {
        const int lane = lane_index(), left = column + block * FP8_BLOCK;
        if (row >= end || left >= problem.outputs) return;
        const uint32 tile = staging.acquire();
#pragma unroll
        for (int lower = 0; lower < 2; ++lower) {
            auto largest_of = [&](const PanelSums& sums) {
                float largest = 0;
#pragma unroll
                for (int index = 2 * lower; index < PANEL_SUMS; index += 4) {
                    largest = fmaxf(largest, fmaxf(fabsf(sums[index]), fabsf(sums[index + 1])));
                }
                return largest;
            };
            const float own = fmaxf(largest_of(first), left + PANEL < problem.outputs ? largest_of(second) : 0);
            const FastScale scale(__uint_as_float(warp_max<4>(__float_as_uint(own))));
            const int line = 8 * lower + lane / 4;
            const uint32 start = tile + swizzled(line, 0) + lane % 4 * 2;
#pragma unroll
            for (int group = 0; group < FP8_BLOCK / 8; ++group) {
                const float* pair = (group < 8 ? first : second) + group % 8 * 4 + 2 * lower;
                *SharedPointer<uint16>{(start ^ group / 2 * 16) + group % 2 * 8} = two_codes(scale, pair[0], pair[1]);
            }
            if (lane % 4 == 0 && row + line < end)
                *(float*)problem.out_scales.at(row + line, left / FP8_BLOCK) = scale.value;
        }
        staging.send<1, false>(tile, problem.out, out_map, {left, row}, end, problem.outputs);
    }
};
