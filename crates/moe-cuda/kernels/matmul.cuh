// What the three matmul kernels share: the problem, and how a tile index finds its group.
//
// out[r] = weights[g] * x[r] for each row r of each group g. With FUSED set, row r of x is instead its pair's
// token, weights[g] has `outputs` gate rows and then as many up rows, and out = silu(gate) * up.
#pragma once
#include "groups.cuh"

struct Matmul {
    Matrix out, x, weights;
    // Bytes from one group's weights to the next.
    int64 group_stride;
    Groups groups;
    const int* pair_of_row;
    int top_k, inputs, outputs;

    int source_row(int row) const { return FUSED ? pair_of_row[row] / top_k : row; }
    const char* weight_row(int group, int row) const { return weights.at(row, 0) + group * group_stride; }
};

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
    template <class Units> bool seek(const Groups& groups, int unit, Units units_of, Place& place) {
        while (unit >= units_through_chunk) {
            first_group += 32;
            if (first_group >= groups.count) return false;
            const int group = first_group + lane_index();
            start = length = 0;
            if (group < groups.count) {
                start = groups.starts ? groups.starts[group] : 0;
                length = groups.starts ? groups.lengths[group] : groups.rows;
            }
            const int units = units_of(length);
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

// Rows `row..end` of a group, at most a tile of them, and the first of the tile's output columns.
struct Tile {
    int group, row, end, column;
};

// Calls `body(tile)` for this block's share of the tiles of ROWS x COLUMNS outputs.
template <int ROWS, int COLUMNS, class Body> void for_each_tile(const Matmul& problem, Body body) {
    const int across = divide_up(problem.outputs, COLUMNS);
    GroupCursor cursor;
    Place place;
    auto tiles_of = [&](int length) { return divide_up(length, ROWS) * across; };
    for (int unit = blockIdx.x; cursor.seek(problem.groups, unit, tiles_of, place); unit += gridDim.x) {
        const int top = place.unit / (BAND * across) * BAND, within = place.unit - top * across;
        const int height = min(BAND, divide_up(place.length, ROWS) - top);
        body(Tile{place.group, place.start + (top + within % height) * ROWS, place.start + place.length, within / height * COLUMNS});
    }
}

// Stores two adjacent results, the first at an even column, as far as they are inside the output.
inline void store_pair(const Matmul& problem, int row, int column, float first, float second) {
    const Matrix& out = problem.out;
    char* address = out.at(row, column);
    if (out.aligned && column + 1 < problem.outputs) {
        if (out.dtype == F32) *(float2*)address = {first, second};
        else *(uint32*)address = out.dtype == BF16 ? encode_pair<BF16>(first, second) : encode_pair<F16>(first, second);
    } else if (column < problem.outputs) {
        auto store = [&](char* to, float value) {
            if (out.dtype == F32) *(float*)to = value;
            else *(uint16*)to = out.dtype == BF16 ? encode_pair<BF16>(value, 0) : encode_pair<F16>(value, 0);
        };
        store(address, first);
        if (column + 1 < problem.outputs) store(address + out.column_stride, second);
    }
}
