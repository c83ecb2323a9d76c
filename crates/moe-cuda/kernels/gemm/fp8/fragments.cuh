// A lane's two rows of weights in one step, for the kernels that swap the operands.
#pragma once
#include "gemm/fp8/mxfp4.cuh"
#include "gemm/fp8/stage.cuh"

using RowScales = StepScales<FP8_TILE_WEIGHTS>;
using SwappedSums = float[ROWS / 2];

struct MagnitudeTables {
    // By distance.
    uint2 tables[IS_MXFP4 ? 256 : 1];

    // Every thread calls this, before the block synchronises.
    void fill() {
        if (IS_MXFP4 && threadIdx.x < 256) tables[threadIdx.x] = magnitudes_at(threadIdx.x);
    }
};

// The first of a lane's two rows among its warp's 16. If a row of MXFP4 fills the banks, adjacent quads take rows that
// are four apart, so that they read different halves.
inline uint32 row_in_warp() {
    const uint32 quad = lane_index() / 4;
    return STAGE_STEPS == 2 ? quad / 2 + quad % 2 * 4 : quad;
}

// A lane's place in a tile: it has the weight rows `row` and `row + 8`.
struct LanePlace {
    uint32 row, in_quad, own_chunk;

    // Through a shuffle, each stays in a register instead of being worked out again in every step. Long tiles have no
    // registers to spare.
    explicit LanePlace(int warp) {
        auto kept = [](uint32 value) { return ROWS > 64 ? value : __shfl_sync(ALL_LANES, value, lane_index()); };
        row = kept(16 * warp + row_in_warp()), in_quad = kept(lane_index() % 4);
        own_chunk = kept(weight_chunk(row, in_quad));
    }
};

// Without HAS_FACTORS, they are MXFP4 with a `common` exponent.
template <bool HAS_FACTORS> struct WeightRows {
    const LanePlace& place;
    uint32 scales[2], largest[2];
    float factors[2];

    WeightRows(const RowScales& step, const LanePlace& place, uint32 inputs_left, uint32 common) : place(place) {
#pragma unroll
        for (int lower = 0; lower < 2; ++lower) {
            scales[lower] = (step.weights + place.row)[8 * lower], largest[lower] = common;
            if constexpr (!IS_MXFP4) factors[lower] = decode<F32>(scales[lower]);
            else if constexpr (HAS_FACTORS) {
                // In a short last step, the word ends with another row's exponents.
                if (inputs_left < FP8_STEP) scales[lower] &= (1u << inputs_left / MX_BLOCK * 8) - 1;
                largest[lower] =
                    max(max(exponent(lower, 0), exponent(lower, 1)), max(exponent(lower, 2), exponent(lower, 3)));
                factors[lower] = common_factor(largest[lower]);
            }
        }
    }

    uint32 exponent(int lower, int block) const { return __byte_perm(scales[lower], 0, 0x4440 + block); }

    // MXFP4 as the left fragments of the four slices of the stage's `step`.
    void decode_fragments(uint32 (&fragments)[4][4], const Fp8Stage& stage, int step,
                          const MagnitudeTables& magnitudes) const {
#pragma unroll
        for (int lower = 0; lower < 2; ++lower) {
            auto table_of = [&](int block) {
                return (magnitudes.tables + largest[lower])[-(int)exponent(lower, block)];
            };
            const char* codes = stage.weights[8 * lower];
            if constexpr (X_INTERLEAVED) {
                // The lane has a whole block.
                const uint2 table = table_of(place.in_quad);
                const uint4 block = *(const uint4*)(codes + (place.own_chunk ^ 64 * step));
#pragma unroll
                for (int index = 0; index < 8; ++index) {
                    fragments[index / 2][index % 2 * 2 + lower] = look_up(table, (&block.x)[index / 2], index % 2);
                }
            } else {
#pragma unroll
                for (int slice = 0; slice < 4; ++slice) {
                    const uint2 table = table_of(slice);
                    const uint16* fours =
                        (const uint16*)(codes + weight_chunk(place.row, 4 * step + slice)) + place.in_quad;
                    fragments[slice][lower] = look_up(table, fours[0], 0);
                    fragments[slice][2 + lower] = look_up(table, fours[4], 0);
                }
            }
        }
    }

    // Adds the four `partial` sums of the tokens from `first_token` on.
    void promote(SwappedSums& sums, const float* partial, const RowScales& step, int first_token) const {
        const float2 tokens = *(const float2*)(step.x + first_token + 2 * place.in_quad);
#pragma unroll
        for (int index = 0; index < 4; ++index) {
            const float scaled = HAS_FACTORS ? partial[index] * factors[index / 2] : partial[index];
            float& sum = sums[first_token / 2 + index];
            sum = fmaf(scaled, index % 2 == 0 ? tokens.x : tokens.y, sum);
        }
    }
};
