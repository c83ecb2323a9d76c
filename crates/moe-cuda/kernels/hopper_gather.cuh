// How the loading warpgroup of the Hopper matmul gathers tokens into a stage's two slabs, which TMA cannot do.
//
// A slab is 64 rows of 128 bytes. Eight threads cover a row, so the warpgroup takes 16 rows a pass.
// `tops` are the first rows of output of the two slabs.
#pragma once
#include "ampere.cuh"
#include "matmul.cuh"

constexpr int PASS_BYTES = 16 * 128;

inline uint32 own_chunk(uint32 slabs) { return slabs + swizzled(threadIdx.x / 8, threadIdx.x % 8); }

// The tokens are the tile's rows, and each step takes the next 64 of their columns.
struct GatherRows {
    const char* sources[8];
    int passes = 0;

    GatherRows(const Matmul& problem, const Tile& tile, const int (&tops)[2]) {
        int tokens[8];
#pragma unroll
        for (int pass = 0; pass < 8; ++pass) {
            const int row = tops[pass / 4] + pass % 4 * 16 + threadIdx.x / 8;
            tokens[pass] = problem.source_row(min(row, tile.end - 1));
            passes += row < tile.end;
        }
#pragma unroll
        for (int pass = 0; pass < 8; ++pass) {
            sources[pass] = problem.x.at((uint32)tokens[pass], 0) + threadIdx.x % 8 * 16;
            // Keeps the address in registers; the compiler would rather compute it again at every step.
            if (GATHERED) asm volatile("" : "+l"(sources[pass]));
        }
    }

    void copy(const Matmul& problem, const Tile&, uint32 slabs, int input) const {
        const bool inside = input + threadIdx.x % 8 * 8 < problem.inputs;
        const uint32 offset = inside ? input * 2u : 0;
#pragma unroll
        for (int pass = 0; pass < 8; ++pass) {
            if (pass < passes) copy_or_clear_async(own_chunk(slabs) + pass * PASS_BYTES, sources[pass] + offset, inside);
        }
    }
};

// The tokens are the inputs of a weight gradient: each step takes the next 64, and clears those past the group's end.
//
// A warp needs 16 tokens a step. Its lanes look up those of two steps at once, two steps before they are needed.
struct GatherInputs {
    // In bytes, and negative if the slab is past the output's end.
    int64 columns[2];
    int tokens = 0, pairs_ahead;

    GatherInputs(const Matmul& problem, const Tile& tile, const int (&tops)[2]) : pairs_ahead(look_up(problem, tile, tile.input)) {
#pragma unroll
        for (int slab = 0; slab < 2; ++slab) columns[slab] = tops[slab] < tile.end ? 2ll * min(tops[slab] + (int)threadIdx.x % 8 * 8, tile.end - 8) : -1;
    }

    static int look_up(const Matmul& problem, const Tile& tile, int first) {
        const int input = first + lane_index() / 4 * 16 + threadIdx.x / 32 * 4 + lane_index() % 4;
        return GATHERED ? problem.pair_of_row[max(min(input, tile.input_end - 1), 0)] : 0;
    }

    void copy(const Matmul& problem, const Tile& tile, uint32 slabs, int input) {
        const int is_odd = (input - tile.input) / 64 % 2;
        if (!is_odd) tokens = (uint32)max(pairs_ahead, 0) / problem.top_k, pairs_ahead = look_up(problem, tile, input + 128);
#pragma unroll
        for (int pass = 0; pass < 4; ++pass) {
            const char* source = problem.x.at((uint32)__shfl_sync(ALL_LANES, tokens, is_odd * 16 + pass * 4 + lane_index() / 8), 0);
            const bool inside = input + pass * 16 + (int)threadIdx.x / 8 < tile.input_end;
#pragma unroll
            for (int slab = 0; slab < 2; ++slab) {
                if (columns[slab] >= 0) copy_or_clear_async(own_chunk(slabs) + (slab * 4 + pass) * PASS_BYTES, source + columns[slab], inside);
            }
        }
    }
};

template <bool INPUTS> struct GatherOf { using Type = GatherRows; };
template <> struct GatherOf<true> { using Type = GatherInputs; };
using Gather = GatherOf<RAGGED_INPUTS>::Type;
