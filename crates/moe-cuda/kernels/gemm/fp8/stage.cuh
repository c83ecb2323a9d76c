// A tile of the FP8 GEMMs, and what a stage of it keeps in shared memory.
//
// A step is 128 inputs, which share their scales. The tensor cores sum its products with less precision than f32 has,
// so each step's sums are scaled and then added to accumulators of their own. That is called promotion.
//
// A tile has ROWS tokens and four panels of 64 weight rows. With a gate, the panels alternate between gate rows and
// the matching up rows.
//
// The host sets ROWS; STAGE_STEPS, the steps in a stage; QUANTIZES, whether results leave as E4M3 with their scales;
// and SAVES, whether the pre-activation is stored too. WeightFormat is Fp8 or Mxfp4. X_INTERLEAVED and OUT_INTERLEAVED
// say that the rows of x, and quantised results, are in the order of `store_interleaved`.
#pragma once
#include "fp8/scale.cuh"
#include "gemm/scheduler.cuh"
#include "gemm/variant.cuh"
#include "ptx/sm80.cuh"

static_assert(FORM == Form::Plain && ROWS % 16 == 0 && ROWS <= 128);

constexpr int FP8_STEP = FP8_BLOCK, PANEL = 64, PANELS = 4, FP8_TILE_WEIGHTS = PANELS * PANEL;
constexpr int FP8_TILE_OUTPUTS = FP8_TILE_WEIGHTS / Gemm::OPERANDS;
constexpr bool IS_MXFP4 = WeightFormat::BLOCK < FP8_STEP;
// Of one row of weights in a stage.
constexpr int WEIGHT_BYTES = WeightFormat::bytes_of(STAGE_STEPS * FP8_STEP);
static_assert(WEIGHT_BYTES == 64 || WEIGHT_BYTES == 128);

// Interleaved rows are padded to whole steps.
inline int stored_inputs(const Gemm& problem) {
    return X_INTERLEAVED ? divide_up(problem.inputs, FP8_STEP) * FP8_STEP : problem.inputs;
}

// Rows of 128 bytes are `swizzled`. Those of 64 bytes follow `weight_chunk`.
struct Fp8Stage {
    char weights[FP8_TILE_WEIGHTS][WEIGHT_BYTES];
    char x[STAGE_STEPS][ROWS][FP8_STEP];
};

// Where 16 bytes of a row of weights lie. Rows of 64 bytes have a swizzle of their own.
inline uint32 weight_chunk(uint32 row, uint32 chunk) {
    return WEIGHT_BYTES == 64 ? row * WEIGHT_BYTES + (chunk ^ row / 2 % 4) * 16 : swizzled(row, chunk);
}

// The first of a panel's outputs, counted from the tile's first.
constexpr int panel_column(int panel) { return panel / Gemm::OPERANDS * PANEL; }

// The first of a panel's rows in the group's matrix. In the last tile, it may be past the matrix's end.
inline int panel_row(const Gemm& problem, const Tile& tile, int panel) {
    return tile.column + panel_column(panel) + panel % Gemm::OPERANDS * problem.outputs;
}

// Row `index` of the tile's weights, in the group's matrix. Those past its end repeat the last.
inline int weight_row(const Gemm& problem, const Tile& tile, int index) {
    return min(panel_row(problem, tile, index / PANEL) + index % PANEL, Gemm::OPERANDS * problem.outputs - 1);
}

// Usually all of a panel's MXFP4 is exact under one factor, which is then applied once, in the end. The producer
// guesses it from the first step. From a stage on that does not fit, each row has a factor in each step, as in FP8.
struct __align__(4) CommonExponent {
    uint16 value, fits;
};

template <int WEIGHT_SCALES> struct __align__(16) StepScales {
    float x[ROWS];
    // One for each row, or for each panel if its rows share their scales. FP8 has an f32, and MXFP4 four exponents.
    uint32 weights[WEIGHT_SCALES];
};

template <int WEIGHT_SCALES> struct StageScales {
    StepScales<WEIGHT_SCALES> steps[STAGE_STEPS];
    // Only for MXFP4.
    CommonExponent commons[PANELS];
};
