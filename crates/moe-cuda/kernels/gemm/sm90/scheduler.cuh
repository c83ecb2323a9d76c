// The persistent tile scheduler of the Hopper GEMM: the order in which clusters take tiles.
#pragma once
#include "gemm/sm90/config.cuh"
#include "ptx/sm90.cuh"

template <int CLUSTER> int block_rank() { return CLUSTER == 1 ? 0 : rank_in_cluster(); }

// A thin product has one column of tiles. If it gathers tokens, that takes most of its time. Each token belongs to
// several groups, and L2 should still hold it for the last. A group's rows are in the order of their tokens. So each
// phase takes the same share of every group's blocks, which covers that share of the tokens, or of their columns in a
// weight gradient.
template <class Config, class Body> void for_each_thin_tile(const typename Config::Problem& problem, Body body) {
    constexpr int PHASES = 8;
    static_assert(Config::CLUSTER == 1);
    auto blocks_before = [&](int phase, int length) {
        return divide_up(problem.rows_of(length), Config::TILE_ROWS) * phase / PHASES;
    };
    int unit = blockIdx.x;
#pragma unroll 1
    for (int phase = 0; phase < PHASES; ++phase) {
        auto units_of = [&](int length) { return blocks_before(phase + 1, length) - blocks_before(phase, length); };
        GroupCursor cursor;
        for (Place place; cursor.seek(problem.groups, unit, units_of, place); unit += gridDim.x)
            body(Tile(problem, place, (blocks_before(phase, place.length) + place.unit) * Config::TILE_ROWS, 0), false);
        unit -= cursor.units_through_chunk;
    }
}

// Calls `body(tile, multicasts)` for this block's tiles.
//
// The blocks of a cluster take one tile each, one below the other, and then share the weights by multicast. If a group
// has an odd block of rows, they take its tiles side by side instead. So all such units of work cost the same, and can
// be dealt out in turn with no counter in memory. A block that is left over has a tile with no rows.
template <class Config, class Body> void for_each_block_tile(const typename Config::Problem& problem, Body body) {
    if constexpr (Config::THIN) return for_each_thin_tile<Config>(problem, body);
    constexpr int CLUSTER = Config::CLUSTER, TILE_ROWS = Config::TILE_ROWS, TILE_OUTPUTS = Config::TILE_OUTPUTS;
    const int across = divide_up(problem.outputs, TILE_OUTPUTS);
    auto blocks_of = [&](int length) { return divide_up(problem.rows_of(length), TILE_ROWS); };
    auto units_of = [&](int length) {
        return blocks_of(length) / CLUSTER * across + blocks_of(length) % CLUSTER * divide_up(across, 2);
    };
    GroupCursor cursor;
    Place place;
    for (int unit = blockIdx.x / CLUSTER; cursor.seek(problem.groups, unit, units_of, place);
         unit += gridDim.x / CLUSTER) {
        // Within a band, units go by pairs of columns: the odd block's if it is there, and then each column's others.
        const int blocks = blocks_of(place.length), stacks = blocks / CLUSTER;
        const int top = min(place.unit / (BAND * across), max(stacks - 1, 0) / BAND) * BAND;
        const int height = min(BAND, stacks - top), odd = top + height == stacks ? blocks % CLUSTER : 0;
        const int within = place.unit - top * across, position = within % (2 * height + odd) - odd;
        const bool shares = position >= 0, is_second = position >= height;
        const int block = shares ? (top + position - is_second * height) * CLUSTER + block_rank<CLUSTER>() : blocks - 1;
        const int column = within / (2 * height + odd) * 2 + (shares ? is_second : block_rank<CLUSTER>());
        body(Tile(problem, place, (column < across ? block : blocks) * TILE_ROWS, column * TILE_OUTPUTS),
             shares && CLUSTER == 2);
    }
}
