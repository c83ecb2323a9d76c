// Adds a LoRA adapter's term to the sums of a GEMM for quantised weights, before its epilogue.
//
// The term is a small part of a tile's work, so its operands go from memory straight into fragments for mma.sync.
#pragma once
#include "gemm/quantized/results.cuh"
#include "ptx/pairs.cuh"
#include "ptx/sm80.cuh"

// Row r of group g gets expand[g] * reduced[r]. Both are of ELEMENT and aligned, and the rank is a multiple of 8.
struct LowRankTerm {
    Matrix reduced, expand;
    int64 group_stride;
    int rank;
};

// Before the main loop, so that the term waits only for L2. Each of a warpgroup's threads asks for one row.
inline void prefetch_low_rank(const Gemm& problem, const LowRankTerm& term, int group, int unit) {
    const int row =
        panel_of(problem, GATED, unit, threadIdx.x / PANEL_ROWS % 2) * PANEL_ROWS + threadIdx.x % PANEL_ROWS;
    prefetch(term.expand.at(row, 0) + group * term.group_stride);
}

// The sums are `restore` times too small. That is a power of two, and 1 unless ELEMENT is bf16.
template <int COUNT>
void add_low_rank(const Gemm& problem, const LowRankTerm& term, const UnitResults& tile,
                  float (&accumulators)[2][COUNT], float restore) {
#pragma unroll 1
    for (int first = 0; first < term.rank; first += 16) {
        auto load_pair = [&](const char* row, int half) {
            const int column = first + half * 8 + lane_index() % 4 * 2;
            return column < term.rank ? *(const uint32*)(row + 2ll * column) : 0;
        };
        uint32 left[2][4], right[COUNT / 4][2];
#pragma unroll
        for (int index = 0; index < 8; ++index) {
            const int row = panel_of(problem, GATED, tile.unit, index / 4) * PANEL_ROWS + threadIdx.x % 128 / 4 * 2;
            const uint32 pair =
                load_pair(term.expand.at(row + index % 2, 0) + tile.group * term.group_stride, index / 2 % 2);
            left[index / 4][index % 4] =
                restore == 1 ? pair : multiply_pairs(pair, encode_pair<BF16>(1 / restore, 1 / restore));
        }
#pragma unroll
        for (int eight = 0; eight < COUNT / 4; ++eight) {
            const char* row = term.reduced.at(tile.row + min(eight * 8 + lane_index() / 4, tile.tokens - 1), 0);
            right[eight][0] = load_pair(row, 0), right[eight][1] = load_pair(row, 1);
        }
#pragma unroll
        for (int index = 0; index < COUNT / 2; ++index) {
            mma<ELEMENT>((float (&)[4])accumulators[index % 2][index / 2 * 4], left[index % 2], right[index / 2][0],
                         right[index / 2][1]);
        }
    }
}
