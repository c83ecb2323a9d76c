// The main loop for tiles of few tokens, on repacked weights. main_loop.cuh says what a main loop does.
#pragma once
#include "gemm/quantized/main_loop.cuh"
#include "repacked/scaled_sums.cuh"

template <class Format, bool = REPACKED> constexpr bool HAS_SHORT_LOOP = false;
template <class Format> constexpr bool HAS_SHORT_LOOP<Format, true> = CAN_SCALE_SUMS<typename Format::Recipe, ELEMENT>;

template <class Format> struct ShortLoop {
    static void prepare_block() {
        if constexpr (PAIR_TABLE && HAS_SHORT_LOOP<Format>) PairTable<typename Format::Recipe>::prepare_block();
    }

    template <int COUNT>
    static void run(float (&accumulators)[2][COUNT], const Gemm& problem, Shared& shared, const TokenTile&,
                    int consumer, Position& at) {
        RepackedStep<typename Format::Recipe, 2> weights = {};
        ScaledSums<typename Format::Recipe, 2, PAIR_TABLE> sums = {};
        const int steps = steps_of(problem);
        __builtin_assume(steps > 0);
        const uint32 thread = thread_in_warpgroup(), own_chunk = swizzled(thread % 8, thread % 32 / 8);
        const WeightSlots<Format>& slots = shared.weights;
#pragma unroll 1
        for (int first_step = 0; first_step < steps; first_step += DEPTH, at.advance()) {
            shared.full(at.stage).wait(at.parity);
            const char* slot = slots.stages[at.stage][consumer][0];
#pragma unroll
            for (int step = 0; step < DEPTH; ++step) {
                const bool has_header = load_step(weights, slot, first_step, step, thread);
                StepInputs inputs[COUNT / 4];
#pragma unroll
                for (int index = 0; index < COUNT / 2; ++index) {
                    const uint32 rows = shared_address(shared.tokens[at.stage][step]) + index / 2 * 1024;
                    load_fragments<false>(inputs[index / 2].words[index % 2], rows + (own_chunk ^ index % 2 * 64));
                }
                sums.add_step(accumulators, weights, has_header, inputs);
            }
            shared.empty(at.stage).arrive();
        }
    }
};
