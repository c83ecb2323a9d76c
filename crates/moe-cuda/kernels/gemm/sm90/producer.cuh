// The producer warpgroup of the Hopper GEMM: it asks the scheduler for tiles, and fills the pipeline's stages.
#pragma once
#include "gemm/sm90/pipeline.cuh"
#include "gemm/sm90/scheduler.cuh"

// At a full barrier: the thread that starts TMA, and every thread that copies.
template <class MainLoop> constexpr int PRODUCER_ARRIVALS = MainLoop::COPIES ? 1 + WARPGROUP_THREADS : 1;

template <class MainLoop, class Problem, class Pipeline>
void produce(const Problem& problem, const typename MainLoop::Maps& maps, Pipeline pipeline, int warp) {
    constexpr bool COPIES = MainLoop::COPIES;
    constexpr int STEP = MainLoop::STEP;
    if (!COPIES && warp > 0) return;

    bool is_first = true;
    for_each_block_tile<typename MainLoop::Config>(problem, [&](const Tile& found, bool multicasts) {
        // A decoder shuffles, which is slow where the compiler cannot tell that a warp stays together.
        const Tile tile = MainLoop::DECODES ? found.uniform<Problem>() : found;
        typename MainLoop::Loader loader(problem, tile);
        if (is_first) loader.open(maps), is_first = false;
        for (int steps = steps_of<STEP>(tile), input = tile.input; steps > 0;
             --steps, input += STEP, pipeline.advance()) {
            loader.prepare(input);
            pipeline.wait_until_empty();
            if (warp == 0 && is_elected()) {
                if (input == tile.input) pipeline.tile() = tile;
                loader.load_boxes(maps, pipeline.stage(), pipeline.full(), input, multicasts);
            }
            if (COPIES) loader.copy(pipeline, input);
            __syncwarp();
        }
    });
    // Our copies, and the other block's arrivals, need this block until every stage is consumed.
    pipeline.drain();
    // One more stage, with no operands, tells the consumers to stop.
    if (threadIdx.x == 0) pipeline.tile().group = -1;
    if (COPIES || threadIdx.x == 0) pipeline.full().arrive();
    if (COPIES && threadIdx.x == 0) pipeline.full().arrive();
}
