// How the producer of the Hopper GEMM fills a stage with quantised weights, which it decodes in place of TMA's load.
#pragma once
#include "gemm/sm90/config.cuh"
#include "gemm/weight_box.cuh"

// The weights of one tile. Several boxes are loaded together, before the ones that have arrived are decoded. A warp has
// few scoreboards, so waiting for one box would also wait for any that was loaded after it.
template <class Config, bool = Config::Problem::Format::QUANTIZED> struct DecodedWeights {
    using Problem = typename Config::Problem;
    using Box = WeightBox<Problem, Config::ELEMENT>;
    static constexpr int BOXES = Config::TILE_WEIGHTS / BOX_SIZE;
    static constexpr int IN_FLIGHT = BOXES < Box::MOST_IN_FLIGHT ? BOXES : Box::MOST_IN_FLIGHT;
    // One step does not cover the latency of memory, so L2 is asked this many steps ahead.
    static constexpr int PREFETCHED_STEPS = 4;
    static_assert(Config::CLUSTER == 1, "decoded weights are not multicast");

    Box boxes[IN_FLIGHT], arrived[IN_FLIGHT];

    DecodedWeights(const Problem& problem, const Tile& tile) {
#pragma unroll
        for (int box = 0; box < IN_FLIGHT; ++box) load(problem, tile, box, 0);
    }

    void load(const Problem& problem, const Tile& tile, int box, int input) {
        const auto [row, column] = box_corner<BOXES>(problem, tile, box, input);
        boxes[box % IN_FLIGHT].load(problem, tile.group, row, column);
    }

    // Takes the boxes from `first` on of the step at `input`, and loads those that follow.
    void receive(const Problem& problem, const Tile& tile, int first, int input) {
#pragma unroll
        for (int index = 0; index < IN_FLIGHT; ++index) {
            const int later = first + IN_FLIGHT + index;
            arrived[index] = boxes[index];
            load(problem, tile, later % BOXES, input + later / BOXES * BOX_SIZE);
        }
    }

    // This comes before the wait for the stage, past which ptxas cannot delay the loads.
    void prepare(const Problem& problem, const Tile& tile, int input) {
        receive(problem, tile, 0, input);
        const auto [row, column] =
            box_corner<BOXES>(problem, tile, threadIdx.x / 32 % BOXES, input + PREFETCHED_STEPS * BOX_SIZE);
        Box::prefetch_by_warp(problem, tile.group, row, column);
    }

    // Decodes the step at `input` into a stage's `weights`.
    void store(const Problem& problem, const Tile& tile, uint32 weights, int input) {
#pragma unroll
        for (int box = 0; box < BOXES; ++box) {
            if (box > 0 && box % IN_FLIGHT == 0) receive(problem, tile, box, input);
            arrived[box % IN_FLIGHT].store(weights + box * BOX_BYTES);
        }
    }
};

// Dense weights come by TMA.
template <class Config> struct DecodedWeights<Config, false> {
    DecodedWeights(const typename Config::Problem&, const Tile&) {}
};
