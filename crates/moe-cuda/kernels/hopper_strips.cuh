// How a warp of the Hopper matmul sends out 16-bit results: through two strips of shared memory in turn, and TMA.
#pragma once
#include "hopper.cuh"

// A strip is the warp's 16 rows by this many columns.
constexpr int STRIP_COLUMNS = 64, STRIP_BYTES = 16 * 128;

struct Strips {
    uint32 base;
    int turn = 0;

    // Stores `value(index)`, in the order of wgmma's sums, for 16 rows by COLUMNS from `corner` on, as far as they are
    // above row `end` and left of column `columns`. `matrix` and `map` are the same memory. If TRANSPOSED, the map has
    // its first two axes swapped, and ends where the rows do.
    template <int COLUMNS, bool TRANSPOSED, class Value>
    void store(const Matrix& matrix, const TensorMap& map, Corner corner, int end, int columns, Value value) {
        const int lane = lane_index(), row = corner.row;
#pragma unroll
        for (int part = 0; part < COLUMNS / STRIP_COLUMNS; ++part, turn ^= 1) {
            const int column = corner.column + part * STRIP_COLUMNS;
            const uint32 strip = base + turn * STRIP_BYTES;
            uint32 fragments[4][4];
#pragma unroll
            for (int index = 0; index < 16; ++index) {
                const int first = part * 32 + 2 * index;
                fragments[index / 4][index % 4] = encode_pair<ELEMENT>(value(first), value(first + 1));
            }
            if (lane == 0) wait_for_store_sources<1>();
            __syncwarp();
#pragma unroll
            for (int square = 0; square < 4; ++square) {
                // Transposed, the strip is 64 lines of 32 bytes with no swizzle.
                const uint32 offset = TRANSPOSED ? (16 * square + lane / 16 * 8 + lane % 8) * 32 + lane / 8 % 2 * 16 : swizzled(lane % 16, 2 * square + lane / 16);
                store_fragments<TRANSPOSED>(strip + offset, fragments[square]);
            }
            fence_for_async_units();
            __syncwarp();

            if (TRANSPOSED) {
                if (lane == 0 && row < end && column < columns) store_box(map, {row, column, corner.matrix}, strip);
            } else if (row + 16 <= end) {
                if (lane == 0 && column < columns) store_box(map, {column, row, corner.matrix}, strip);
            } else {
                // TMA would overwrite the next group's rows.
                for (int line = lane / 8; row + line < end && column + lane % 8 * 8 < columns; line += 4) {
                    const void* from = __cvta_shared_to_generic(strip + swizzled(line, lane % 8));
                    *(uint4*)matrix.at(row + line, column + lane % 8 * 8) = *(const uint4*)from;
                }
            }
            if (lane == 0) commit_stores();
        }
    }
};
