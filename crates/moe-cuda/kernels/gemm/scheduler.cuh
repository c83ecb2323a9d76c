// The tile scheduler. Group sizes stay on the device, so each block finds the groups of its own tiles.
#pragma once
#include "gemm/problem.cuh"

// A group, and a position among its units of work.
struct Place {
    int group, start, length, unit;
};

// Finds the group of each of a rising sequence of units, without a table in memory.
// A warp keeps 32 groups in registers, and moves on when a unit is past them. All lanes call together.
struct GroupCursor {
    int first_group = -32, units_through_chunk = 0;
    int start = 0, length = 0, units_before = 0, units_through = 0;

    // `units_of(length)` counts a group's units. Returns false past the last.
    template <class Groups, class Units> bool seek(const Groups& groups, int unit, Units units_of, Place& place) {
        while (unit >= units_through_chunk) {
            first_group += 32;
            if (first_group >= groups.count) return false;
            const int group = first_group + lane_index();
            start = length = 0;
            if (group < groups.count) start = groups.start(group), length = groups.length(group);
            const int units = group < groups.count ? units_of(length) : 0;
            units_through = units_through_chunk + warp_inclusive_sum(units);
            units_before = units_through - units;
            units_through_chunk = __shfl_sync(ALL_LANES, units_through, 31);
        }
        const int lane = __popc(__ballot_sync(ALL_LANES, units_through <= unit));
        place = {first_group + lane, __shfl_sync(ALL_LANES, start, lane), __shfl_sync(ALL_LANES, length, lane),
                 unit - __shfl_sync(ALL_LANES, units_before, lane)};
        return true;
    }
};

// Tiles run down a band of this many row blocks before they move right, so that those in flight share L2.
constexpr int BAND = 8;

// Rows `row..end` of a group's output, at most a tile of them; the first of the tile's columns; and its inputs.
struct Tile {
    int group, row, end, column, input, input_end;

    Tile() = default;
    template <class Problem>
    Tile(const Problem& problem, const Place& place, int rows_above, int column) : group(place.group), column(column) {
        const int start = Problem::RAGGED_INPUTS ? 0 : place.start;
        row = start + rows_above, end = start + problem.rows_of(place.length);
        input = Problem::RAGGED_INPUTS ? place.start : 0,
        input_end = Problem::RAGGED_INPUTS ? place.start + place.length : problem.inputs;
    }

    // Through shuffles, the compiler knows that a whole warp has the same values. Constants need none.
    template <class Problem> Tile uniform() const {
        Tile tile = *this;
        auto share = [](int& value) { value = __shfl_sync(ALL_LANES, value, 0); };
        share(tile.group), share(tile.row), share(tile.end), share(tile.column);
        if (Problem::RAGGED_INPUTS) share(tile.input), share(tile.input_end);
        return tile;
    }
};

// This block's share of the tiles of ROWS x COLUMNS outputs.
template <int ROWS, int COLUMNS> struct TileScheduler {
    GroupCursor cursor;
    int unit = blockIdx.x;

    template <class Problem> bool next(const Problem& problem, Tile& tile) {
        const int across = divide_up(problem.outputs, COLUMNS);
        auto blocks_of = [&](int length) { return divide_up(problem.rows_of(length), ROWS); };
        Place place;
        if (!cursor.seek(problem.groups, unit, [&](int length) { return blocks_of(length) * across; }, place)) {
            return false;
        }
        unit += gridDim.x;
        int block = 0, column = place.unit;
        // A GEMV has one block of rows, and tiles too small to pay for these divisions.
        if (blocks_of(place.length) > 1) {
            const int top = place.unit / (BAND * across) * BAND, within = place.unit - top * across;
            const int height = min(BAND, blocks_of(place.length) - top);
            block = top + within % height, column = within / height;
        }
        tile = Tile(problem, place, block * ROWS, column * COLUMNS);
        return true;
    }
};

template <int ROWS, int COLUMNS, class Problem, class Body> void for_each_tile(const Problem& problem, Body body) {
    TileScheduler<ROWS, COLUMNS> scheduler;
    for (Tile tile; scheduler.next(problem, tile);) body(tile);
}
