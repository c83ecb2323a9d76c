// Sharing lines of very different lengths: a short one gets a warp, and a long one a whole block, which starts first.
#pragma once
#include "sparse/sparse.cuh"

constexpr int THREADS = 256, WARPS = THREADS / 32;

// Each line of each batch is cut into `parts`. An item is one part of a long line, or WARPS parts of any lines.
struct Schedule {
    int64 long_items, items;
    // The long lines, in `longest_first`.
    int first_long, long_lines;
    // The most entries that a warp takes.
    int short_length;
    int parts;
};

// The warps that work on one part of a line.
struct Team {
    int batch, line, part;
    int begin, end;
    int warp, warps;

    // Merges a value of each thread, in a fixed order, and gives all the result. Each LANES of a warp have their own.
    template <int LANES = 32, class Merge> float reduce(float value, Merge merge) const {
#pragma unroll
        for (int offset = LANES / 2; offset > 0; offset /= 2) {
            value = merge(value, __shfl_xor_sync(ALL_LANES, value, offset));
        }
        if (warps == 1) return value;
        __shared__ float partials[32 / LANES][WARPS];
        float* const partial = partials[lane_index() / LANES];
        if (lane_index() % LANES == 0) partial[warp] = value;
        __syncthreads();
        value = partial[0];
#pragma unroll
        for (int other = 1; other < WARPS; ++other) value = merge(value, partial[other]);
        __syncthreads();
        return value;
    }
};

template <class Body> void for_each_part(const Index& index, const Schedule& schedule, Body body) {
    for (int64 item = blockIdx.x; item < schedule.items; item += gridDim.x) {
        const bool is_long = item < schedule.long_items;
        const int warp = threadIdx.x / 32, lines = is_long ? schedule.long_lines : index.heads * index.rows;
        const uint64 unit = is_long ? item : (item - schedule.long_items) * WARPS + warp;
        const uint64 whole = unit / (uint32)schedule.parts, batch = whole / (uint32)lines;
        if (batch >= index.batches) continue;
        const int rank = whole - batch * lines, line = is_long ? index.longest_first[schedule.first_long + rank] : rank;
        const int begin = index.offsets[line], end = index.offsets[line + 1];
        if (!is_long && end - begin > schedule.short_length) continue;
        body(Team{(int)batch, line, (int)(unit - whole * schedule.parts), begin, end, is_long ? warp : 0,
                  is_long ? WARPS : 1});
    }
}
