// How a warp of the Hopper matmul sends out 16-bit results: through two strips of shared memory in turn, and TMA.
#pragma once
#include "hopper.cuh"

// A strip is the warp's 16 rows by this many columns, of which a lane has STRIP_VALUES.
constexpr int STRIP_COLUMNS = 64, STRIP_VALUES = 32, STRIP_BYTES = 16 * 128;

// A lane's address for the `square`-th 16 columns. Transposed, a strip is 64 lines of 32 bytes with no swizzle.
template <bool TRANSPOSED> uint32 square_address(uint32 strip, int square) {
    const int lane = lane_index();
    if (TRANSPOSED) return strip + (lane / 16 * 8 + lane % 8) * 32 + lane / 8 % 2 * 16 + square * 512;
    return (strip + swizzled(lane % 16, lane / 16)) ^ square * 32;
}

struct Strips {
    // The warp has four barriers of one arrival each.
    uint32 base, barriers;
    int turn = 0;

    // Stores `value(index)`, in the order of wgmma's sums, from `corner` on, as far as they are above row `end` and left
    // of column `columns`. `matrix` and `map` are the same memory. If TRANSPOSED, the map has its first two axes
    // swapped, and ends where the rows do.
    template <bool TRANSPOSED, class Value>
    void store(const Matrix& matrix, const TensorMap& map, Corner corner, int end, int columns, bool add, Value value) {
        const int lane = lane_index(), row = corner.row, column = corner.column;
        if (row >= end || column >= columns) return;
        if (TRANSPOSED) corner = {row, column, corner.matrix};
        const uint32 strip = base + turn * STRIP_BYTES;
        wait_for_store_sources<1>();
        __syncwarp();
        if (add) {
            const Barrier loaded{barriers};
            if (is_elected()) loaded.arrive_expecting(STRIP_BYTES), load_box(strip, map, corner, loaded);
            loaded.wait(turn);
        }
#pragma unroll
        for (int square = 0; square < 4; ++square) {
            uint32 fragments[4] = {};
            if (add) load_fragments<TRANSPOSED>(fragments, square_address<TRANSPOSED>(strip, square));
#pragma unroll
            for (int index = 0; index < 4; ++index) {
                float low = value(8 * square + 2 * index), high = value(8 * square + 2 * index + 1);
                if (add) low += decode<ELEMENT>(fragments[index]), high += decode<ELEMENT>(fragments[index] >> 16);
                fragments[index] = encode_pair<ELEMENT>(low, high);
            }
            store_fragments<TRANSPOSED>(square_address<TRANSPOSED>(strip, square), fragments);
        }
        fence_for_async_units();
        __syncwarp();
        turn ^= 1;

        if (TRANSPOSED || row + 16 <= end) {
            if (is_elected()) store_box(map, corner, strip);
        } else {
            // TMA would overwrite the next group's rows.
#pragma unroll 1
            for (int first = 0; row + first < end; first += 4) {
                const int line = first + lane / 8, own = column + lane % 8 * 8;
                if (row + line < end && own < columns) *(uint4*)matrix.at(row + line, own) = load_chunk(strip + swizzled(line, lane % 8));
            }
        }
        commit_stores();
    }
};
