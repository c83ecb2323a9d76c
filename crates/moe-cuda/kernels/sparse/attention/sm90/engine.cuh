// The engine of a consumer warpgroup on Hopper, which has 64 own rows. passes.cuh says what an engine does.
//
// The host sets OWN_IN_REGISTERS. A wgmma then reads less shared memory, and the next item's rows can load at once.
#pragma once
#include "ptx/named_barrier.cuh"
#include "ptx/wgmma_fragments.cuh"
#include "sparse/attention/sm90/pipeline.cuh"

// A tile as an operand of wgmma, from row `row` and column `column` on. Unlike `SharedOperand`, it spans panels, and
// each slice is one addition away from the tile's start.
template <int ROWS> uint64 describe(Tile<ROWS> tile, int row, int column) {
    constexpr uint32 PANEL_STRIDE = Tile<ROWS>::PANEL_BYTES / 16, EIGHT_ROWS_STRIDE = 1024 / 16, SWIZZLE = 1 << 30;
    const uint32 start = (tile.address & 0x3ffff) / 16 | PANEL_STRIDE << 16;
    return (uint64)(EIGHT_ROWS_STRIDE | SWIZZLE) << 32 |
           start + (column / 64 * PANEL_STRIDE + row * 8 + column % 64 / 8);
}

struct WgmmaEngine {
    static constexpr bool IS_ASYNCHRONOUS = true;
    static constexpr int UNIT_THREADS = 128;
    // Two warpgroups start their products in turn, so that one's exponentials run beside the other's wgmmas. In the
    // forward pass, both must then take the same number of steps. GradQueries is faster without turns.
    static constexpr bool TAKES_TURNS = CONSUMERS == 2 && (IS_FORWARD ? STEP == BLOCK : IS_TRANSPOSED);
    using Weights = Fragments<STEP>;

    Pipeline pipeline;
    // Among the consumers' warps.
    int warp;
    Fragments<WIDTH> own_fragments[OWN_SIDES];

    int unit() const { return warp / 4; }
    int unit_row() const { return 64 * unit(); }
    int warp_row() const { return 16 * warp; }

    static NamedBarrier<2 * UNIT_THREADS> turn_of(int unit) { return {1 + CONSUMERS + unit}; }
    void take_turn() const {
        if (TAKES_TURNS) turn_of(unit()).synchronize();
    }
    void pass_turn() const {
        if (TAKES_TURNS) turn_of(1 - unit()).arrive();
    }

    const Task& task() const { return pipeline.task(); }
    void next_task() {
        pipeline.tasks.release();
        pipeline.tasks.wait_until_full();
    }

    void wait_for_own() {
        pipeline.own.wait_until_full();
        if constexpr (OWN_IN_REGISTERS) {
#pragma unroll
            for (int side = 0; side < OWN_SIDES; ++side) own_fragments[side].load(pipeline.own_tile(side), warp_row());
            // The loads must have ended before TMA overwrites the tile.
            fence_async_proxy();
            pipeline.own.release();
        }
    }
    void release_own() {
        if (!OWN_IN_REGISTERS) pipeline.own.release();
    }

    template <int SIDE> StreamedTile wait_for() {
        pipeline.streamed<SIDE>().wait_until_full();
        return pipeline.tile(SIDE);
    }
    template <int SIDE> const float* statistics() const { return &*pipeline.statistics(SIDE); }
    template <int SIDE> void release() { pipeline.streamed<SIDE>().release(); }

    template <int SIDE> void start_scoring(Scores& scores, StreamedTile tile) const {
        begin_wgmmas();
#pragma unroll
        for (int slice = 0; slice < WIDTH / 16; ++slice) {
            const uint64 right = describe(tile, 0, 16 * slice);
            if constexpr (OWN_IN_REGISTERS) {
                wgmma_of_fragment<ELEMENT, false>(scores, own_fragments[SIDE].slices[slice], right, slice > 0);
            } else {
                const uint64 left = describe(pipeline.own_tile(SIDE), unit_row(), 16 * slice);
                wgmma_of_descriptors<ELEMENT>(scores, left, right, slice > 0);
            }
        }
        commit_wgmmas();
    }

    void start_accumulating(Sums& sums, const Weights& weights, StreamedTile tile) const {
        constexpr int PANELS = WIDTH / 64;
        pin_registers(sums);
        begin_wgmmas();
#pragma unroll
        for (int slice = 0; slice < STEP / 16; ++slice) {
            auto add = [&](auto& part, int panel) {
                wgmma_of_fragment<ELEMENT, true>(part, weights.slices[slice], describe(tile, 16 * slice, 64 * panel),
                                                 true);
            };
            if constexpr (PANELS >= 2) add(part_of<64>(sums, 0), 0);
            if constexpr (PANELS == 4) add(part_of<64>(sums, 64), 2);
            if constexpr (PANELS % 2 == 1) add(part_of<32>(sums, 32 * (PANELS - 1)), PANELS - 1);
        }
        commit_wgmmas();
    }

    template <int PENDING, int COUNT> void finish(float (&accumulators)[COUNT]) const {
        wait_for_wgmmas<PENDING>();
        pin_registers(accumulators);
    }

    // ptxas would move a wait for wgmmas ahead of the arithmetic that is meant to run beside them. It moves none across
    // a loop, such as this wait, which passes at once.
    void compute_before_next_wait(Scores& scores) const {
        pin_registers(scores);
        pipeline.tasks.wait_until_full();
    }

    bool is_known_finite(StreamedTile tile) const {
        const bool is_found = NamedBarrier<UNIT_THREADS>{1 + unit()}.any(finds_non_finite<UNIT_THREADS>(tile));
        // Through a vote, the compiler knows that a whole warp has the same value.
        return !__any_sync(ALL_LANES, is_found);
    }
    void accumulate_visible(Sums& sums, const Weights& weights, StreamedTile tile) const {
        accumulate_on_plain_cores(sums, weights, tile, {warp_row()});
    }

    template <int SIDE> static void store_half(ResultRow<SIDE> result, const Sums& sums, int half, float factor) {
        store_accumulators(result, sums, half, factor);
    }
};
