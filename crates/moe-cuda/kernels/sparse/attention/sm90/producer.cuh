// The producer warpgroup of attention on Hopper. One warp finds the block's tasks, and three fill a ring each.
#pragma once
#include "ptx/copies.cuh"
#include "sparse/attention/sm90/pipeline.cuh"

// Of [batch, head, row, column], in boxes of 64 by 64 with the 128-byte swizzle.
struct AttentionMaps {
    TensorMap own[2], streamed[2];
};

// A block's first two items are fixed, and pair the longest with the shortest. It claims each later one only when it
// starts to load the one before, so that a block with a long item takes no others meanwhile.
inline void
find_tasks(const Attention& problem, const Index& index, const AttentionSchedule& schedule, Pipeline pipeline) {
    auto publish = [&](const Task& task) {
        pipeline.tasks.wait_until_empty();
        if (is_elected()) pipeline.task() = task, pipeline.tasks.full().arrive();
        pipeline.tasks.advance();
    };
    const uint32 items = schedule.items();
    for (uint32 turn = 0, item = blockIdx.x; item < items; ++turn) {
        const Place place = place_of(problem, index, schedule, item);
        for (int member = 0; member < tasks_of_item(problem); ++member) {
            publish(task_of(problem, index, schedule, place, member));
        }
        pipeline.item_started().wait(turn % 2);
        if (turn == 0) item = 2 * gridDim.x - 1 - blockIdx.x;
        else if (items <= 2 * gridDim.x) break;
        else {
            // Every block ends with one claim too many, and the last of those wraps the counter back to zero.
            if (lane_index() == 0) item = 2 * gridDim.x + atomicInc(schedule.counter, items - gridDim.x - 1);
            item = __shfl_sync(ALL_LANES, item, 0);
        }
    }
    publish({{-1}});
}

template <int ROWS> void load_tile(Tile<ROWS> tile, const TensorMap& map, int batch, int head, int row, Barrier full) {
#pragma unroll
    for (int panel = 0; panel < WIDTH / 64; ++panel) {
#pragma unroll
        for (int first = 0; first < ROWS; first += 64) {
            load_box(tile.chunk(first, 8 * panel), map, {64 * panel, row + first, head, batch}, full);
        }
    }
}

// GradQueries reads these without TMA, as soon as it starts on the item.
inline void prefetch_for_statistics(const Attention& problem, const Place& place) {
#pragma unroll 1
    for (int row = place.row * BLOCK + lane_index(); row < (place.row + 1) * BLOCK; row += 32) {
        prefetch((const char*)&problem.log_sum_exp[problem.query_index(place.batch, place.head, row)]);
#pragma unroll 1
        for (int column = 0; column < problem.widths[VALUE_SIDE]; column += 64) {
            prefetch(problem.out.at(place.batch, place.head, row, column));
        }
    }
}

inline void load_own(const Attention& problem, const AttentionMaps& maps, Pipeline pipeline) {
    for (int member = 0; pipeline.has_task(); pipeline.tasks.release()) {
        if (member == 0) {
            const Place place = pipeline.task().place;
            pipeline.own.wait_until_empty();
            if (is_elected()) {
                pipeline.own.full().arrive_expecting(OWN_SIDES * OwnTile::BYTES);
#pragma unroll
                for (int side = 0; side < OWN_SIDES; ++side) {
                    load_tile(pipeline.own_tile(side), maps.own[side], place.batch, place.head, place.row * BLOCK,
                              pipeline.own.full());
                }
            }
            pipeline.own.advance();
            if (PASS == AttentionPass::GradQueries) prefetch_for_statistics(problem, place);
        }
        if (++member == tasks_of_item(problem)) member = 0;
    }
}

template <int SIDE>
void load_step(const Attention& problem, const TensorMap& map, Pipeline& pipeline, int batch, int head, int row) {
    constexpr int STATISTICS_BYTES = IS_TRANSPOSED ? STEP * sizeof(float) : 0;
    auto& ring = pipeline.streamed<SIDE>();
    ring.wait_until_empty();
    if (is_elected()) {
        ring.full().arrive_expecting(StreamedTile::BYTES + STATISTICS_BYTES);
        load_tile(pipeline.tile(SIDE), map, batch, head, row, ring.full());
        if constexpr (IS_TRANSPOSED) {
            const float* from = problem.statistics[SIDE] + problem.query_index(batch, head, row);
            copy_bulk(pipeline.statistics(SIDE).address, (const char*)from, STATISTICS_BYTES, ring.full(),
                      cache_policy(false));
        }
    }
    ring.advance();
}

template <int SIDE>
void load_streamed(const Attention& problem, const Index& index, const TensorMap& map, Pipeline pipeline) {
    for (int member = 0; pipeline.has_task(); pipeline.tasks.release()) {
        if (++member == tasks_of_item(problem)) {
            member = 0;
            if (SIDE == KEY_SIDE) pipeline.item_started().arrive_for_warp();
        }
        const Task& task = pipeline.task();
        const int batch = task.place.batch, head = task.streamed_head, end = task.end;
        for (int first = task.begin; first < end; first += 32) {
            const int column = index.columns[min(first + lane_index(), end - 1)];
#pragma unroll 1
            for (int step = 0; step < min(end - first, 32) * STEPS_IN_BLOCK; ++step) {
                const int block = __shfl_sync(ALL_LANES, column, step / STEPS_IN_BLOCK);
                load_step<SIDE>(problem, map, pipeline, batch, head, block * BLOCK + step % STEPS_IN_BLOCK * STEP);
            }
        }
    }
}
