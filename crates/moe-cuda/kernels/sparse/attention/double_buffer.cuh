// The half of an engine that brings its tiles, on cards without TMA. passes.cuh says what an engine does.
//
// A thread block takes OWN_ROWS rows of one item, which the host sets, and each warp 16 of them. All threads copy the
// next step while they work on this one. A step's two sides come together, and products end before they return.
#pragma once
#include "ptx/named_barrier.cuh"
#include "ptx/sm80.cuh"
#include "sparse/attention/accumulators.cuh"

constexpr int ROW_PARTS = BLOCK / OWN_ROWS, THREADS = 2 * OWN_ROWS;
static_assert(BLOCK % OWN_ROWS == 0 && OWN_ROWS % 16 == 0 && STEP <= 4 * THREADS);

// Starts a copy of 16 bytes to shared memory, or if not `copy` clears them. Before sm_80 it also ends it.
inline void start_copy(uint32 to, const void* from, bool copy) {
    if constexpr (ARCH >= 800) copy_or_clear_async(to, from, copy);
    else *(uint4*)__cvta_shared_to_generic(to) = copy ? *(const uint4*)from : uint4{};
}

// The whole block calls `copy_tile(tile, stack, first_row, width)`, which comes with `TileOf`.
template <template <int> class TileOf> struct DoubleBuffer {
    using OwnTile = TileOf<OWN_ROWS>;
    using StreamedTile = TileOf<STEP>;
    static constexpr bool IS_ASYNCHRONOUS = false;
    static constexpr int STATISTICS_BYTES = IS_TRANSPOSED ? STEP * sizeof(float) : 0;
    static constexpr int STAGE_BYTES = 2 * (StreamedTile::BYTES + STATISTICS_BYTES);
    static constexpr int SHARED_BYTES = OWN_SIDES * OwnTile::BYTES + 2 * STAGE_BYTES;

    const Attention& problem;
    const Index& index;
    const AttentionSchedule& schedule;
    uint32 shared;
    Task current;
    int member = 0, stage = 0;
    // The task's next step to be copied, and the column of its entry.
    int next_step, next_column;

    static int first_row() { return blockIdx.x % ROW_PARTS * OWN_ROWS; }
    static int row_in_tile() { return threadIdx.x / 32 * 16; }
    static int warp_row() { return first_row() + row_in_tile(); }
    static int unit_row() { return warp_row(); }

    OwnTile own_tile(int side) const { return {shared + side * OwnTile::BYTES}; }
    StreamedTile tile(int stage, int side) const {
        return {shared + OWN_SIDES * OwnTile::BYTES + stage * STAGE_BYTES + side * StreamedTile::BYTES};
    }
    uint32 statistics_address(int stage, int side) const { return tile(stage, 2).address + side * STATISTICS_BYTES; }

    // Warps get here from different places, since they mask and skip different steps.
    static void end_copies() {
        if constexpr (ARCH >= 800) commit_copies(), wait_for_copies<0>();
        NamedBarrier<THREADS>{0}.synchronize();
    }

    // Into the stage that is not in use.
    void copy_next_step() {
        if (next_step >= (current.end - current.begin) * STEPS_IN_BLOCK) return;
        const int batch = current.place.batch, head = current.streamed_head;
        const int row = next_column * BLOCK + next_step % STEPS_IN_BLOCK * STEP;
        next_column = index.columns[min(current.begin + ++next_step / STEPS_IN_BLOCK, current.end - 1)];
#pragma unroll
        for (int side = 0; side < 2; ++side) {
            const Stack& stack = problem.streamed[side];
            copy_tile(tile(stage ^ 1, side), stack, stack.at(batch, head, row, 0), problem.widths[side]);
            if (16 * (int)threadIdx.x < STATISTICS_BYTES) {
                const float* from = problem.statistics[side] + problem.query_index(batch, head, row) + 4 * threadIdx.x;
                start_copy(statistics_address(stage ^ 1, side) + 16 * threadIdx.x, from, true);
            }
        }
    }

    void start_task(Place place) {
        current = task_of(problem, index, schedule, place, member);
        next_step = 0;
        if (current.begin < current.end) next_column = index.columns[current.begin];
        copy_next_step();
    }

    void start_item() {
        const Place place = place_of(problem, index, schedule, blockIdx.x / ROW_PARTS);
#pragma unroll
        for (int side = 0; side < OWN_SIDES; ++side) {
            const Stack& stack = problem.own[side];
            const char* corner = stack.at(place.batch, place.head, place.row * BLOCK + first_row(), 0);
            copy_tile(own_tile(side), stack, corner, problem.widths[side]);
        }
        start_task(place);
    }

    const Task& task() const { return current; }
    void next_task() { ++member, start_task(current.place); }
    void wait_for_own() { end_copies(); }

    template <int SIDE> StreamedTile wait_for() {
        if (SIDE == KEY_SIDE) end_copies(), stage ^= 1, copy_next_step();
        return tile(stage, SIDE);
    }
    template <int SIDE> const float* statistics() const {
        return (const float*)__cvta_shared_to_generic(statistics_address(stage, SIDE));
    }

    void release_own() {}
    template <int SIDE> void release() {}
    void take_turn() {}
    void pass_turn() {}
    template <int PENDING, int COUNT> void finish(float (&)[COUNT]) const {}
};
