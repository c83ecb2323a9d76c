// A consumer warpgroup: for each tile, the main loop at the least width that holds its tokens, and the epilogue.
#pragma once
#include "gemm/quantized/short_loop.cuh"

// This and `consume` are large enough to be left as calls, which would make ptxas serialise the wgmmas.
template <int WIDTH = TOKENS>
__forceinline__ void
multiply(const Projections& projections, Shared& shared, const TokenTile& tile, int consumer, Position& at) {
    if constexpr (WIDTH > GRANULE) {
        if (tile.tokens <= WIDTH - GRANULE) return multiply<WIDTH - GRANULE>(projections, shared, tile, consumer, at);
    }
    // Left undefined for the first wgmma to overwrite, the accumulators of all widths would count as live at once.
    float accumulators[2][WIDTH / 2] = {};
    if (LOW_RANK) prefetch_low_rank(projections.both[0], projections.term, tile.group, tile.unit + consumer);
    using Loop = Conditional<WIDTH <= SHORT_TOKENS && HAS_SHORT_LOOP<WeightFormat>, ShortLoop<WeightFormat>, MainLoop>;
    Loop::run(accumulators, tile.problem(projections), shared, tile, consumer, at);
    const UnitResults results{tile.group, tile.row, tile.tokens, tile.unit + consumer};
    if (LOW_RANK) add_low_rank(projections.both[0], projections.term, results, accumulators, MainLoop::RESTORE);
    if (tile.is_second())
        store_results<Activation<Nonlinearity::Identity, false>>(projections.both[1], results, accumulators,
                                                                 MainLoop::RESTORE);
    else store_results<Gemm::Activation>(projections.both[0], results, accumulators, MainLoop::RESTORE);
}

__forceinline__ void consume(const Projections& projections, Shared& shared, int consumer) {
    for (Position at;;) {
        shared.full(at.stage).wait(at.parity);
        const TokenTile tile = shared.tiles[at.stage];
        if (tile.tokens == 0) return;
        const Gemm& problem = tile.problem(projections);
        const bool present = tile.unit + consumer < units_of(problem, tile.is_gated());
        if (present) multiply(projections, shared, tile, consumer, at);
        else {
            // A warpgroup past the last unit only keeps the ring going.
#pragma unroll 1
            for (int step = 0; step < steps_of(problem); step += DEPTH, at.advance()) {
                shared.full(at.stage).wait(at.parity);
                shared.empty(at.stage).arrive();
            }
        }
        if (FUSED && !tile.is_second() && present) {
            __syncwarp();
            if (is_elected()) add_releasing(projections.counters + 1 + tile.group_start, tile.tokens);
        }
    }
}
