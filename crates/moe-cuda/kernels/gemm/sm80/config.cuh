// The shape of the tiles of the GEMM on mma.sync, which all its parts share. See kernel.cu.
#pragma once
#include "gemm/variant.cuh"
#include "gemm/weight_box.cuh"

constexpr int THREADS = 256, TILE_ROWS = 128, STEP = BOX_SIZE;
// With a gate, the first half of a tile's weights are gate rows and the second half the matching up rows.
constexpr int HALF_WEIGHTS = TILE_WEIGHTS / 2, TILE_OUTPUTS = TILE_WEIGHTS / Gemm::OPERANDS;
// A stage is the boxes of x, and then those of the weights. A box is 64 swizzled lines as the operand is stored: 64 of
// its rows by the step's inputs, or the other way round if it is transposed.
constexpr int X_BOXES = TILE_ROWS / BOX_SIZE, WEIGHT_BOXES = TILE_WEIGHTS / BOX_SIZE;
constexpr int X_BYTES = X_BOXES * BOX_BYTES, STAGE_BYTES = X_BYTES + WEIGHT_BOXES * BOX_BYTES;
constexpr int SHARED_BYTES = STAGES * STAGE_BYTES;
static_assert(STAGES >= 2 && (TILE_WEIGHTS == 128 || TILE_WEIGHTS == 256));

// A warp multiplies one box of x by a quarter of each half of the weights, in squares of 16 lines.
constexpr int ROW_SQUARES = 4, WEIGHT_SQUARES = WEIGHT_BOXES;
inline int warp_row() { return threadIdx.x / 128 * BOX_SIZE; }
inline int warp_line() { return threadIdx.x / 32 % 4 * (HALF_WEIGHTS / 4); }
// From the warp's first line.
constexpr int line_of(int square) {
    return square / (WEIGHT_SQUARES / 2) * HALF_WEIGHTS + square % (WEIGHT_SQUARES / 2) * 16;
}

// One mma's results for each 16 rows and each 8 lines of weights.
using Accumulators = float[ROW_SQUARES][2 * WEIGHT_SQUARES][4];

using Scheduler = TileScheduler<TILE_ROWS, TILE_OUTPUTS>;

// An empty group takes one step too, whose boxes are all zeros.
inline int steps_of(const Tile& tile) { return max(divide_up(tile.input_end - tile.input, STEP), 1); }
