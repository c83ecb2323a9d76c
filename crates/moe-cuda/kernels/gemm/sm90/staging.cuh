// How a consumer warp of the Hopper GEMM stores results: through two staging tiles in turn, and then by TMA.
#pragma once
#include "gemm/sm90/config.cuh"
#include "ptx/shared_pointer.cuh"
#include "ptx/sm90.cuh"
#include "ptx/tma.cuh"

// A staging tile is the warp's 16 rows by this many columns, of which a lane has STAGING_VALUES.
constexpr int STAGING_ROWS = 16, STAGING_COLUMNS = 64, STAGING_VALUES = STAGING_ROWS * STAGING_COLUMNS / 32;
using StagingTile = uint16[STAGING_ROWS][STAGING_COLUMNS];

struct BarrierPair {
    uint64 full, empty;
};

inline Barrier full_barrier(SharedPointer<BarrierPair> pair) { return {pair.field(&BarrierPair::full).address}; }
inline Barrier empty_barrier(SharedPointer<BarrierPair> pair) { return {pair.field(&BarrierPair::empty).address}; }

struct StagingStorage {
    StagingTile tiles[CONSUMER_WARPS][2];
    BarrierPair barriers[CONSUMER_WARPS][2];
};

// One thread calls this, before the block synchronises. Each barrier takes one arrival.
inline void initialize_staging(SharedPointer<StagingStorage> storage) {
    for (int index = 0; index < 2 * CONSUMER_WARPS; ++index) {
        const auto pair = storage.field(&StagingStorage::barriers)[index / 2][index % 2];
        full_barrier(pair).initialize(1);
        empty_barrier(pair).initialize(1);
    }
}

// A lane's address for the `square`-th 16 columns. Transposed, a staging tile is 64 lines of 32 bytes with no swizzle.
template <bool TRANSPOSED> uint32 square_address(uint32 tile, int square) {
    const int lane = lane_index();
    if (TRANSPOSED) return tile + (lane / 16 * 8 + lane % 8) * 32 + lane / 8 % 2 * 16 + square * 512;
    return (tile + swizzled(lane % 16, lane / 16)) ^ square * 32;
}

// One warp's two staging tiles.
struct Staging {
    SharedPointer<StagingTile[2]> tiles;
    SharedPointer<BarrierPair[2]> barriers;
    int turn = 0;

    Staging(SharedPointer<StagingStorage> storage, int warp)
        : tiles(storage.field(&StagingStorage::tiles)[warp]), barriers(storage.field(&StagingStorage::barriers)[warp]) {
    }

    // Stores `value(index)`, in the order of wgmma's accumulators, from `corner` on, as far as they are above row `end`
    // and left of column `columns`. `matrix` and `map` are the same memory. If TRANSPOSED, the map has its first two
    // axes swapped, and ends where the rows do.
    template <DType ELEMENT, bool TRANSPOSED, class Value>
    void store(const Matrix& matrix, const TensorMap& map, Corner corner, int end, int columns, bool add, Value value) {
        if (corner.row >= end || corner.column >= columns) return;
        if (TRANSPOSED) corner = {corner.row, corner.column, corner.matrix};
        const uint32 tile = acquire();
        if (add) {
            const Barrier loaded = full_barrier(barriers[0]);
            if (is_elected()) loaded.arrive_expecting(sizeof(StagingTile)), load_box(tile, map, corner, loaded);
            loaded.wait(turn);
        }
#pragma unroll
        for (int square = 0; square < 4; ++square) {
            uint32 fragments[4] = {};
            if (add) load_fragments<TRANSPOSED>(fragments, square_address<TRANSPOSED>(tile, square));
#pragma unroll
            for (int index = 0; index < 4; ++index) {
                float low = value(8 * square + 2 * index), high = value(8 * square + 2 * index + 1);
                if (add) low += decode<ELEMENT>(fragments[index]), high += decode<ELEMENT>(fragments[index] >> 16);
                fragments[index] = encode_pair<ELEMENT>(low, high);
            }
            store_fragments<TRANSPOSED>(square_address<TRANSPOSED>(tile, square), fragments);
        }
        send<size_of(ELEMENT), TRANSPOSED>(tile, matrix, map, corner, end, columns);
    }

    // The next staging tile, once it is free.
    uint32 acquire() const {
        wait_for_store_sources<1>();
        __syncwarp();
        return tiles[turn].address;
    }

    // Stores the `tile` that the warp has acquired and filled.
    template <int ELEMENT_BYTES, bool TRANSPOSED>
    void send(uint32 tile, const Matrix& matrix, const TensorMap& map, Corner corner, int end, int columns) {
        const int lane = lane_index(), row = corner.row, column = corner.column;
        fence_async_proxy();
        __syncwarp();
        turn ^= 1;

        if (TRANSPOSED || row + STAGING_ROWS <= end) {
            if (is_elected()) store_box(map, corner, tile);
        } else {
            // TMA would overwrite the next group's rows.
#pragma unroll 1
            for (int first = 0; row + first < end; first += 4) {
                const int line = first + lane / 8, own = column + lane % 8 * (16 / ELEMENT_BYTES);
                if (row + line < end && own < columns) {
                    *(uint4*)matrix.at(row + line, own) = load_shared_chunk(tile + swizzled(line, lane % 8));
                }
            }
        }
        commit_stores();
    }
};
