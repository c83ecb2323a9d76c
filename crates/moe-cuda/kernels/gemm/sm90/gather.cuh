// How the producer of the Hopper GEMM gathers tokens into a stage's two slabs, which TMA cannot do.
//
// A slab is 64 rows of 128 bytes. Eight threads cover a row, so the warpgroup takes 16 rows a pass. Addresses are
// worked out while the stage is still in use, because any time between its release and `copy` is time lost.
#pragma once
#include "gemm/sm90/config.cuh"
#include "ptx/sm80.cuh"

constexpr int GATHER_STEP = 64, PASS_BYTES = 16 * 128;

inline uint32 own_chunk(uint32 slabs) { return slabs + swizzled(threadIdx.x / 8, threadIdx.x % 8); }

// Keeps an address in registers; the compiler would rather compute it where it is used.
template <bool GATHERED> const char* pinned(const char* address) {
    if (GATHERED) asm volatile("" : "+l"(address));
    return address;
}

// The tokens are the tile's ROWS, and each step takes the next 128 bytes of them.
template <class Problem, int ROWS = BLOCK_ROWS, uint32 ELEMENT_BYTES = 2> struct GatherRows {
    static constexpr int PASSES = ROWS / 16;
    const char* sources[PASSES];
    int passes = 0;

    GatherRows(const Problem& problem, const Tile& tile) {
        int tokens[PASSES];
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
            const int row = tile.row + pass * 16 + threadIdx.x / 8;
            tokens[pass] = problem.source_row(min(row, tile.end - 1));
            passes += row < tile.end;
        }
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
            sources[pass] = pinned<Problem::GATHERED>(problem.x.at((uint32)tokens[pass], 0) + threadIdx.x % 8 * 16);
        }
    }

    void prepare(const Problem&, const Tile&, int) {}

    void copy(uint32 slabs, int input, int inputs) const {
        const bool inside = input + threadIdx.x % 8 * (16 / ELEMENT_BYTES) < inputs;
        const uint32 offset = inside ? input * ELEMENT_BYTES : 0;
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
            if (pass < passes) {
                copy_or_clear_async(own_chunk(slabs) + pass * PASS_BYTES, sources[pass] + offset, inside);
            }
        }
    }
};

// The tokens are the inputs of a weight gradient: each step takes the next 64, and clears those past the group's end.
//
// A warp needs 16 tokens a step. Its lanes look up those of two steps at once, two steps before they are needed.
template <class Problem> struct GatherInputs {
    const char* sources[4];
    int column, tokens = 0, pairs_ahead;

    GatherInputs(const Problem& problem, const Tile& tile)
        : column(tile.row + threadIdx.x % 8 * 8), pairs_ahead(look_up(problem, tile, tile.input)) {}

    static int look_up(const Problem& problem, const Tile& tile, int first) {
        const int input = first + lane_index() / 4 * 16 + threadIdx.x / 32 * 4 + lane_index() % 4;
        return Problem::GATHERED ? problem.pair_of_row[max(min(input, tile.input_end - 1), 0)] : 0;
    }

    void prepare(const Problem& problem, const Tile& tile, int input) {
        const int is_odd = (uint32)(input - tile.input) / GATHER_STEP % 2;
        if (!is_odd)
            tokens = (uint32)max(pairs_ahead, 0) / problem.top_k,
            pairs_ahead = look_up(problem, tile, input + 2 * GATHER_STEP);
#pragma unroll
        for (int pass = 0; pass < 4; ++pass) {
            const uint32 token = __shfl_sync(ALL_LANES, tokens, is_odd * 16 + pass * 4 + lane_index() / 8);
            sources[pass] = pinned<Problem::GATHERED>(problem.x.at(token, 0) + 2ll * column);
        }
    }

    void copy(const Tile& tile, uint32 slabs, int input) const {
#pragma unroll
        for (int index = 0; index < 8; ++index) {
            const int pass = index / 2, slab = index % 2;
            const bool inside = input + pass * 16 + (int)threadIdx.x / 8 < tile.input_end;
            if (column + slab * SLAB < tile.end) {
                copy_or_clear_async(own_chunk(slabs) + (slab * 4 + pass) * PASS_BYTES, sources[pass] + slab * 128,
                                    inside);
            }
        }
    }
};

template <class Problem> using Gather = Conditional<Problem::RAGGED_INPUTS, GatherInputs<Problem>, GatherRows<Problem>>;
