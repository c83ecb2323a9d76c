// What the matmul kernels share: the problem, and how a tile index finds its group.
//
// The host defines FORM; GATHERED, set if a row of x is its pair's token; EXTRAS, set if there may be a bias or an
// output to add to; PACKING, zero for dense weights; and the activation that results go through, if any. With a gate,
// weights[g] has `outputs` gate rows and as many up rows.
#pragma once
#include "activation.cuh"
#include "groups.cuh"
#include "runs.cuh"

// The order of `Form` in matmul.rs.
enum Form : int {
    // out[r] = weights[g] * x[r] for each row r of each group g.
    PLAIN,
    // As PLAIN, with each matrix of weights stored [inputs, outputs].
    TRANSPOSED_WEIGHTS,
    // out[g] = transpose(x[rows of g]) * weights[rows of g]: a group's rows are the inputs of a product of its own,
    // `height` by `outputs`, and both operands are stored with the inputs first.
    WEIGHT_GRADIENT,
};
constexpr bool RAGGED_INPUTS = FORM == WEIGHT_GRADIENT;
constexpr bool X_TRANSPOSED = RAGGED_INPUTS, WEIGHTS_TRANSPOSED = FORM != PLAIN;

struct Matmul {
    // `kept` gets the results as they were before the activation.
    Matrix out, x, weights, scales, bias, kept;
    // Bytes from one group's matrix to the next: of the weights, or of the output if the inputs are ragged.
    int64 group_stride, scales_group_stride;
    Groups groups;
    const int* pair_of_row;
    Activation activation;
    int top_k, inputs, outputs, height, add, rows_per_scale_log2;

    int source_row(int row) const { return GATHERED ? (uint32)pair_of_row[row] / top_k : row; }
    // The rows of output that a group of this length has.
    int rows_of(int length) const { return RAGGED_INPUTS ? height : length; }
    const char* weights_of(int group) const { return weights.data + (RAGGED_INPUTS ? 0 : group * group_stride); }
    const char* weights_row(int group, int row) const { return weights_of(group) + row * weights.row_stride; }
    const char* scales_row(int group, int row) const { return scales.at(row >> rows_per_scale_log2, 0) + group * scales_group_stride; }

    // Packed weights of a stored row, where `column` is below `end`. Those from `end` on are zero.
    template <int COUNT> Run<PACKING, COUNT> packed_run(int group, int row, int column, int end) const {
        Run<PACKING, COUNT> run;
        if (PACKING == FP8 && (!weights.aligned || column + COUNT > end)) run.load_bytewise(weights_row(group, row), scales_row(group, row), column, end);
        else run.load(weights_row(group, row), scales_row(group, row), column);
        return run;
    }

    Matrix out_of(int group) const {
        Matrix matrix = out;
        if (RAGGED_INPUTS) matrix.data += group * group_stride;
        return matrix;
    }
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
    Tile(const Matmul& problem, const Place& place, int rows_above, int column) : group(place.group), column(column) {
        const int start = RAGGED_INPUTS ? 0 : place.start;
        row = start + rows_above, end = start + problem.rows_of(place.length);
        input = RAGGED_INPUTS ? place.start : 0, input_end = RAGGED_INPUTS ? place.start + place.length : problem.inputs;
    }
};

// This block's share of the tiles of ROWS x COLUMNS outputs.
template <int ROWS, int COLUMNS> struct Tiles {
    GroupCursor cursor;
    int unit = blockIdx.x;

    bool next(const Matmul& problem, Tile& tile) {
        const int across = divide_up(problem.outputs, COLUMNS);
        auto blocks_of = [&](int length) { return divide_up(problem.rows_of(length), ROWS); };
        Place place;
        if (!cursor.seek(problem.groups, unit, [&](int length) { return blocks_of(length) * across; }, place)) return false;
        unit += gridDim.x;
        int block = 0, column = place.unit;
        // Decoding has one block of rows, and tiles too small to pay for these divisions.
        if (blocks_of(place.length) > 1) {
            const int top = place.unit / (BAND * across) * BAND, within = place.unit - top * across;
            const int height = min(BAND, blocks_of(place.length) - top);
            block = top + within % height, column = within / height;
        }
        tile = Tile(problem, place, block * ROWS, column * COLUMNS);
        return true;
    }
};

template <int ROWS, int COLUMNS, class Body> void for_each_tile(const Matmul& problem, Body body) {
    Tiles<ROWS, COLUMNS> tiles;
    for (Tile tile; tiles.next(problem, tile);) body(tile);
}
