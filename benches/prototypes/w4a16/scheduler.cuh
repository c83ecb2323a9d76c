// Cuts groups into tiles, and numbers those for persistent blocks to take.
#pragma once
#include "problem.cuh"

// Some tokens of one group, by some adjacent panels of its weights. The last tile of a block has no tokens.
struct __align__(16) Tile {
    int row, tokens, panel;
    uint16 group, projection;
};

struct GroupTable {
    int starts[MAX_GROUPS], lengths[MAX_GROUPS];
};

// A group is cut into the fewest pieces of at most MOST_TOKENS rows, about equally long, in multiples of WIDTH_STEP.
// Tiles that run at the same time then share a piece's tokens or a group's weights in L2.
//
// A warp looks at 32 groups at a time. All its lanes call together.
template <int MOST_TOKENS, int WIDTH_STEP, int TILE_PANELS> struct Scheduler {
    int first_group = -32, pieces_through = 0;

    // Finds one projection's tile of this number, which rises from call to call. Returns false past the last.
    DEVICE bool find(const GroupTable& table, int groups, int panels, uint32 number, Tile& tile) {
        const uint32 across = divide_up(panels, TILE_PANELS);
        const int piece = number / across;
        // The last tile across may be cheaper. The turn keeps it from always going to the same blocks.
        tile.panel = (number + piece) % across * TILE_PANELS;

        for (int before; piece >= (before = __shfl_sync(ALL_LANES, pieces_through, 31));) {
            first_group += 32;
            if (first_group >= groups) return false;
            pieces_through = first_group + lane_index() < groups ? divide_up(table.lengths[first_group + lane_index()], MOST_TOKENS) : 0;
#pragma unroll
            for (int distance = 1; distance < 32; distance *= 2) {
                const int earlier = __shfl_up_sync(ALL_LANES, pieces_through, distance);
                if (lane_index() >= distance) pieces_through += earlier;
            }
            pieces_through += before;
        }
        const int owner = __popc(__ballot_sync(ALL_LANES, pieces_through <= piece));
        tile.group = first_group + owner;
        const uint32 length = uniform(table.lengths[tile.group]), pieces = divide_up(length, MOST_TOKENS), granules = divide_up(length, WIDTH_STEP);
        const uint32 index = piece + pieces - __shfl_sync(ALL_LANES, pieces_through, owner);
        const uint32 each = granules / pieces, longer = granules % pieces, first = (index * each + min(index, longer)) * WIDTH_STEP;
        tile.row = table.starts[tile.group] + first;
        tile.tokens = min((each + (index < longer)) * WIDTH_STEP, length - first);
        return true;
    }

    // Once `find` has returned false.
    DEVICE uint32 count(int panels) const { return __shfl_sync(ALL_LANES, pieces_through, 31) * divide_up(panels, TILE_PANELS); }
};
