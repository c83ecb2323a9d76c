// How a warp of the block kernels holds its 16 own rows: in the layout of mma.sync's and wgmma's accumulators.
//
// The host sets STEP, the number of rows that are streamed at a time.
#pragma once
#include "sparse/attention/schedule.cuh"

constexpr int STEPS_IN_BLOCK = BLOCK / STEP;
static_assert(BLOCK % STEP == 0 && STEP % 16 == 0 && WIDTH % 64 == 0);

// For a step's scores, and for an item's results.
using Scores = float[STEP / 2];
using Sums = float[WIDTH / 2];

// A lane has two rows, its *halves*, and shares them with the rest of its *quad*. Tensor cores make quads of adjacent
// lanes. On plain cores adjacent lanes share columns instead, because they then read shared memory twice as fast.
constexpr bool USES_TENSOR_CORES = ARCH >= 800 && ELEMENT != F32;
constexpr int QUAD_STRIDE = USES_TENSOR_CORES ? 1 : 8;

inline int place_in_quad() { return lane_index() / QUAD_STRIDE % 4; }
inline int row_of_half(int half) { return 8 * half + (USES_TENSOR_CORES ? lane_index() / 4 : lane_index() % 8); }

// Where a lane's accumulator `index` lies.
constexpr int half_of(int index) { return index / 2 % 2; }
inline int column_of(int index, int place = place_in_quad()) { return index / 4 * 8 + 2 * place + index % 2; }

template <class Value> Value from_quad(Value value, int place) {
    return __shfl_sync(ALL_LANES, value, lane_index() & ~(3 * QUAD_STRIDE) | place * QUAD_STRIDE);
}

inline float quad_sum(float value) {
    value += __shfl_xor_sync(ALL_LANES, value, QUAD_STRIDE);
    return value + __shfl_xor_sync(ALL_LANES, value, 2 * QUAD_STRIDE);
}

inline float quad_max(float value) {
    value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, QUAD_STRIDE));
    return fmaxf(value, __shfl_xor_sync(ALL_LANES, value, 2 * QUAD_STRIDE));
}

// COUNT of the accumulators, from `first` on.
template <int COUNT, int ALL>
float (&part_of(float (&accumulators)[ALL], int first)) [COUNT] { return *(float (*)[COUNT]) & accumulators[first]; }
