// What the engines on tensor cores share: tiles of 16-bit rows in shared memory, and fragments of them in registers.
#pragma once
#include "ptx/sm80.cuh"
#include "sparse/attention/diagonal.cuh"
#include "sparse/attention/rows.cuh"

static_assert(USES_TENSOR_CORES);

// ROWS rows of WIDTH, as `swizzled` panels of 64 columns.
template <int ROWS> struct Tile {
    static constexpr int PANEL_BYTES = ROWS * 128, BYTES = WIDTH / 64 * PANEL_BYTES;
    uint32 address;

    uint32 panel(int index) const { return address + index * PANEL_BYTES; }
    // A chunk is 8 columns. Lanes may add an `own_bit` of 0 or 1 to an even `index`, which can then stay a constant.
    uint32 chunk(int row, int index, int own_bit = 0) const {
        return panel(index / 8) + swizzled(row, index % 8 | own_bit);
    }
};

// 16 rows by COLUMNS, as the left operand of a product.
template <int COLUMNS> struct Fragments {
    uint32 slices[COLUMNS / 16][4];

    void pack(const float (&values)[COLUMNS / 2]) {
#pragma unroll
        for (int pair = 0; pair < COLUMNS / 4; ++pair) {
            slices[pair / 4][pair % 4] = encode_pair<ELEMENT>(values[2 * pair], values[2 * pair + 1]);
        }
    }

    template <int ROWS> void load(Tile<ROWS> tile, int first_row) {
#pragma unroll
        for (int slice = 0; slice < COLUMNS / 16; ++slice) {
            load_fragments<false>(slices[slice],
                                  tile.chunk(first_row + lane_index() % 16, 2 * slice, lane_index() / 16));
        }
    }
};

// Adds pair * 0, which is NaN unless the value is finite, to each of two sums.
inline uint32 add_zero_times(uint32 sums, uint32 pair) {
    if constexpr (ELEMENT == BF16) asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(sums) : "r"(pair), "r"(0));
    else asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(sums) : "r"(pair), "r"(0));
    return sums;
}

// Whether this thread finds NaN or an infinity in its share of a tile that THREADS threads look through.
template <int THREADS> bool finds_non_finite(Tile<STEP> tile) {
    const uint4* chunks = (const uint4*)__cvta_shared_to_generic(tile.address) + threadIdx.x % THREADS;
    uint32 first = 0, second = 0;
#pragma unroll 4
    for (int index = 0; index < Tile<STEP>::BYTES / 16; index += THREADS) {
        const uint4 chunk = chunks[index];
        first = add_zero_times(add_zero_times(first, chunk.x), chunk.y);
        second = add_zero_times(add_zero_times(second, chunk.z), chunk.w);
    }
    return (first | second) != 0;
}

// sums += weights * tile on plain cores, without touching what is hidden.
inline void accumulate_on_plain_cores(Sums& sums, const Fragments<STEP>& weights, Tile<STEP> tile, Diagonal diagonal) {
#pragma unroll 1
    for (int row = 0; row < STEP; ++row) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            uint32 pair = 0;
#pragma unroll
            for (int eight = 0; eight < STEP / 8; ++eight) {
                // A choice would become an index, and put the weights in local memory.
                pair |= weights.slices[eight / 2][eight % 2 * 2 + half] * (eight == row / 8);
            }
            const float weight = decode<ELEMENT>(from_quad(pair, row % 8 / 2) >> row % 2 * 16);
            const bool is_wanted = diagonal.is_visible(half, row);
#pragma unroll
            for (int chunk = 0; chunk < WIDTH / 8; ++chunk) {
                const uint32* words = (const uint32*)__cvta_shared_to_generic(tile.chunk(row, chunk));
                const uint32 word = is_wanted ? words[place_in_quad()] : 0;
                sums[4 * chunk + 2 * half] += weight * decode<ELEMENT>(word);
                sums[4 * chunk + 2 * half + 1] += weight * decode<ELEMENT>(word >> 16);
            }
        }
    }
}

// Afterwards, word j of a quad's lane i is what word i of its lane j was.
inline void transpose_in_quad(uint32 (&words)[4]) {
#pragma unroll
    for (int distance = 1; distance <= 2; distance *= 2) {
        const bool is_upper = lane_index() & distance;
#pragma unroll
        for (int low = 0; low < 4; ++low) {
            if (low & distance) continue;
            const uint32 taken = __shfl_xor_sync(ALL_LANES, is_upper ? words[low] : words[low + distance], distance);
            words[low] = is_upper ? taken : words[low];
            words[low + distance] = is_upper ? words[low + distance] : taken;
        }
    }
}

// Stores one half of the sums, times `factor`, straight from registers. A quad trades columns for stores of 16 bytes.
template <int SIDE> void store_accumulators(ResultRow<SIDE> result, const Sums& sums, int half, float factor) {
    auto value = [&](int chunk, int offset) { return sums[4 * chunk + 2 * half + offset] * factor; };
    // Through a vote, the compiler knows that the whole warp takes the same branch.
    if (__any_sync(ALL_LANES, !ALIGNED || result.place.slot >= 0)) {
#pragma unroll
        for (int chunk = 0; chunk < WIDTH / 8; ++chunk) {
            const float pair[2] = {value(chunk, 0), value(chunk, 1)};
            if constexpr (ALIGNED) Vector<F32, 2>::store((char*)(result.partial() + column_of(4 * chunk)), pair);
            else result.template store<2>(column_of(4 * chunk), pair);
        }
        return;
    }
    uint4* const chunks = (uint4*)result.whole();
#pragma unroll
    for (int first = 0; first < WIDTH / 8; first += 4) {
        uint32 words[4];
#pragma unroll
        for (int word = 0; word < 4; ++word) {
            words[word] = encode_pair<ELEMENT>(value(first + word, 0), value(first + word, 1));
        }
        transpose_in_quad(words);
        const int chunk = first + place_in_quad();
        if (8 * chunk < result.problem.widths[SIDE]) chunks[chunk] = {words[0], words[1], words[2], words[3]};
    }
}
