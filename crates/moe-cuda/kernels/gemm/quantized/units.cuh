// How the GEMMs for quantised weights cut them up. A unit is the two panels of one warpgroup: with a gate, one of the
// gate and the matching one of up, or else two adjacent ones.
#pragma once
#include "gemm/scheduler.cuh"
#include "gemm/variant.cuh"
#include "repacked/layout.cuh"

static_assert(FORM == Form::Plain && TOKENS % GRANULE == 0 && GRANULE % 8 == 0);

inline int steps_of(const Gemm& problem) { return (uint32)problem.inputs / PANEL_STEP; }
inline int panels_of(const Gemm& problem) { return (uint32)problem.outputs / PANEL_ROWS; }
inline int units_of(const Gemm& problem, bool is_gated) {
    return is_gated ? panels_of(problem) : (panels_of(problem) + 1) >> 1;
}
// A last unit that has only one panel takes that twice.
inline int panel_of(const Gemm& problem, bool is_gated, int unit, int half) {
    return is_gated ? unit + half * panels_of(problem) : min(2 * unit + half, panels_of(problem) - 1);
}
