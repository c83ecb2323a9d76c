// Cuts groups into tiles, and numbers those for persistent blocks to take.
//
// A group is cut into the fewest pieces of at most TOKENS rows, about equally long, in multiples of GRANULE. Tiles that
// run at the same time then share a piece's tokens or a group's weights in L2.
#pragma once
#include "gemm/quantized/config.cuh"

struct CachedGroups {
    const GroupTable& groups;
    const Shared& shared;
    int count;

    int start(int group) const { return group < CACHED_GROUPS ? shared.starts[group] : groups.starts[group]; }
    int length(int group) const { return group < CACHED_GROUPS ? shared.lengths[group] : groups.lengths[group]; }
};

// For one projection. All lanes of a warp call together.
struct TokenTileScheduler {
    GroupCursor cursor;

    // Finds the tile of this `number`, which rises from call to call, and its group's length. Returns false past the
    // last.
    bool find(const CachedGroups& groups, int units, uint32 number, TokenTile& tile, int& group_length) {
        auto pieces_of = [](uint32 length) { return (length + TOKENS - 1) / TOKENS; };
        const uint32 across = divide_up(units, CONSUMERS), piece = number / across;
        Place place;
        if (!cursor.seek(groups, piece, pieces_of, place)) return false;
        // The last tile across may be cheaper. The turn keeps it from always going to the same blocks.
        tile.unit = (number + piece) % across * CONSUMERS;
        tile.group = place.group, tile.group_start = place.start, group_length = place.length;

        const uint32 length = place.length, index = place.unit, pieces = pieces_of(length),
                     granules = (length + GRANULE - 1) / GRANULE;
        const uint32 each = granules / pieces, longer = granules % pieces,
                     first = (index * each + min(index, longer)) * GRANULE;
        tile.row = place.start + first, tile.tokens = min((each + (index < longer)) * GRANULE, length - first);
        return true;
    }

    // Of all the tiles, once `find` has returned false.
    uint32 count(int units) const { return cursor.units_through_chunk * divide_up(units, CONSUMERS); }
};
