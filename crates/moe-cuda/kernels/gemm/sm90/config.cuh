// The shape of the Hopper GEMM's tiles, which all its parts share.
#pragma once
#include "gemm/scheduler.cuh"

// A slab is the rows that one consumer warpgroup takes, which is wgmma's M. A block's tile has one for each consumer.
constexpr int WARPGROUP_THREADS = 128, CONSUMERS = 2, CONSUMER_WARPS = 4 * CONSUMERS;
constexpr int SLAB = 64, BLOCK_ROWS = CONSUMERS * SLAB;

inline int slab_row(const Tile& tile, int slab) { return tile.row + slab * SLAB; }

// DTYPE is the 16-bit dtype of the operands, and of results that leave through shared memory. A tile has WEIGHT_ROWS
// rows of weights, and the BLOCKS of a cluster share them. For IS_THIN, see the scheduler.
template <class Gemm, DType DTYPE, int WEIGHT_ROWS, int BLOCKS, bool IS_THIN = false> struct TileConfig {
    using Problem = Gemm;
    static constexpr DType ELEMENT = DTYPE;
    static constexpr int TILE_ROWS = BLOCK_ROWS, TILE_WEIGHTS = WEIGHT_ROWS, CLUSTER = BLOCKS;
    static constexpr bool THIN = IS_THIN;
    // With a gate, the first half of a tile's weights are gate rows and the second half the matching up rows.
    static constexpr int HALF_WEIGHTS = TILE_WEIGHTS / 2, TILE_OUTPUTS = TILE_WEIGHTS / Problem::OPERANDS;

    // A thread's share of a slab's results, in the order of `wgmma`.
    using Accumulators = float[TILE_WEIGHTS / 2];

    static_assert(ELEMENT == F16 || ELEMENT == BF16);
    static_assert(TILE_WEIGHTS == 64 || TILE_WEIGHTS == 128 || TILE_WEIGHTS == 256);
    static_assert(CLUSTER == 1 || CLUSTER == 2);
    static_assert(HALF_WEIGHTS >= 64 || !(Problem::GATED || (Problem::WEIGHTS_TRANSPOSED && CLUSTER > 1)),
                  "half a tile must be whole boxes");
};
