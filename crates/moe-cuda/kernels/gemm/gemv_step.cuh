// What a lane of a GEMV reads in one step along a row. Only a file with an entry point includes this.
#pragma once
#include "formats/dense.cuh"
#include "gemm/variant.cuh"

static_assert(FORM == Form::Plain);

// A lane's segments of 16 inputs in a step, and how far apart they are.
constexpr int TWIN = ON_TENSOR_CORES ? WeightFormat::TWIN_DISTANCE : 0, SEGMENTS = TWIN ? 2 : 1, STEP = 64 * SEGMENTS;
static_assert(TWIN == 0 || TWIN == 16 || TWIN == 32 || TWIN == 64);

using Weights = WeightFormat::Decoder<16 * SEGMENTS>;
using Inputs = Dense<X_DTYPE>::Decoder<16>;

// Where a lane's first segment is in a step.
inline int own_column() {
    return TWIN ? lane_index() % 4 * 16 / TWIN * 2 * TWIN + lane_index() % 4 * 16 % TWIN : lane_index() % 4 * 16;
}

// With twins and small blocks, a row may end in half a step. The lanes past it repeat the segment before theirs, with
// inputs of zero.
inline bool is_past_end(const Gemm& problem, int base) {
    return SEGMENTS == 2 && WeightFormat::BLOCK < STEP && base + own_column() >= problem.inputs;
}

// Where this lane's weights are, in the step from column `base` on.
inline int weights_column(const Gemm& problem, int base) {
    return base + own_column() - (is_past_end(problem, base) ? 64 : 0);
}

inline Inputs load_inputs(const Gemm& problem, const char* row, int base, int segment) {
    Inputs inputs = {};
    if (!is_past_end(problem, base)) inputs.load<false>(row, nullptr, base + own_column() + segment * TWIN);
    return inputs;
}
