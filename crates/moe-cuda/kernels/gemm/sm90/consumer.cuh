// A consumer warp of the Hopper GEMM: for each tile it runs the main loop, and gives the accumulators to the epilogue.
//
// Memory takes a tile's results more slowly than the tensor cores could go on. So an epilogue disposes of what it can
// at once, and defers the rest to the gaps between the next tile's steps. It has:
//   accept(accumulators, tile, row)   takes the warp's 16 rows, from `row` on
//   pending                           the number of deferred jobs
//   is_due(step, steps), run_job()    whether to do the next job now, and doing it
//   close()                           waits until the block may end
//   HELPER_WARPGROUPS                 how many more warpgroups it needs: 0 or 1
#pragma once
#include "gemm/sm90/pipeline.cuh"

// Waits for the next tile's first stage. Through shuffles, the compiler knows that a whole warp has the same values.
template <class Pipeline> bool receive_tile(const Pipeline& pipeline, Tile& tile) {
    pipeline.wait_until_full();
    const int word = ((const int*)&pipeline.tile())[min(lane_index(), (int)sizeof(Tile) / 4 - 1)];
#pragma unroll
    for (int index = 0; index < sizeof(Tile) / 4; ++index) ((int*)&tile)[index] = __shfl_sync(ALL_LANES, word, index);
    return tile.group >= 0;
}

// `warp` counts the consumers' warps alone.
template <class MainLoop, class Epilogue, class Pipeline> void consume(Epilogue epilogue, Pipeline pipeline, int warp) {
    const int slab = warp / 4;
    for (Tile tile; receive_tile(pipeline, tile);) {
        const int steps = steps_of<MainLoop::STEP>(tile);
        auto run_due_jobs = [&](int step) {
#pragma unroll 1
            while (epilogue.pending > 0 && (step + 1 == steps || epilogue.is_due(step, steps))) epilogue.run_job();
        };
        // A slab with no rows only keeps the pipeline, and the epilogue's helpers, going.
        if (slab_row(tile, slab) >= tile.end) {
            for (int step = 0; step < steps; ++step, pipeline.advance()) {
                pipeline.wait_until_full();
                __syncwarp();
                Pipeline::release(pipeline.empty());
                if (Epilogue::HELPER_WARPGROUPS > 0) run_due_jobs(step);
            }
            continue;
        }
        typename MainLoop::Config::Accumulators accumulators;
        MainLoop::run(accumulators, pipeline, slab, steps, run_due_jobs);
        epilogue.accept(accumulators, tile, slab_row(tile, slab) + warp % 4 * 16);
    }
#pragma unroll 1
    while (epilogue.pending > 0) epilogue.run_job();
    epilogue.close();
}
