// The main loop for tiles of few bf16 tokens, on repacked weights. See main_loop.cuh for what a main loop does.
//
// With few tokens, a group of weights has fewer sums than weights. So the tensor cores multiply the bare codes, and the
// group's scale is applied to the sums, in f32. An offset multiplies the sum of the group's inputs. No weight is
// rounded. The sums are needed after every group, which suits mma.sync better than wgmma.
#pragma once
#include "gemm/quantized/main_loop.cuh"

// With more tokens, scaling the sums costs as much as scaling the weights.
constexpr int SHORT_TOKENS = 16;

template <class Format, bool = REPACKED> constexpr bool HAS_SHORT_LOOP = false;
template <class Format> constexpr bool HAS_SHORT_LOOP<Format, true> = ELEMENT == BF16 && Format::Codes::IS_BF16;

template <class Format> struct ShortLoop {
    using Recipe = typename Format::Recipe;
    using Layout = typename Format::Layout;
    using Step = RepackedStep<Recipe, 2>;
    static constexpr bool HAS_OFFSET = Recipe::SCALING == Scaling::Offset;
    static constexpr bool HAS_ZERO_POINT = Recipe::SCALING == Scaling::ZeroPoint;
    // A longer group is scaled after each step.
    static constexpr int GROUP_SLICES = SLICES / Layout::GROUPS;

    // Of the current group, for each of the thread's rows.
    struct RowFactors {
        float scales[4], offsets[4];
        uint32 addends[4];

        void share(Factors own) {
            // The epilogue is that of the other loop.
            Step::share(scales, own.scale * (Step::CODE_UNIT / MainLoop::RESTORE));
            if (HAS_OFFSET) Step::share(offsets, own.shift / MainLoop::RESTORE);
            if (HAS_ZERO_POINT) Step::share(addends, Step::addend_for(own.shift));
        }
        uint32 addend(int row) const { return HAS_ZERO_POINT ? addends[row] : Step::addend_for(Recipe::ZERO); }
    };

    // Adds the group that starts at slice `first`. `inputs` has two words a slice, for each eight tokens.
    template <int COUNT>
    static void add_group(float (&accumulators)[2][COUNT], const Step& weights, const RowFactors& factors,
                          const uint32 (&inputs)[COUNT / 4][SLICES / 2][4], int first) {
        // Those of the two panels, and then those of the inputs alone.
        float sums[2 + HAS_OFFSET][COUNT / 4][4] = {};
#pragma unroll
        for (int index = 0; index < GROUP_SLICES * (2 + HAS_OFFSET); ++index) {
            const int slice = first + index / (2 + HAS_OFFSET), panel = index % (2 + HAS_OFFSET);
            uint32 left[4];
#pragma unroll
            for (int pair = 0; pair < 4; ++pair) {
                const int row = 2 * panel + pair % 2;
                left[pair] = panel == 2
                                 ? power_of_two_pair(0)
                                 : Step::in_bf16(weights.pair(panel, 4 * slice + pair), row, factors.addend(row));
            }
#pragma unroll
            for (int eight = 0; eight < COUNT / 4; ++eight) {
                const uint32* right = inputs[eight][slice / 2] + slice % 2 * 2;
                mma<BF16>(sums[panel][eight], left, right[0], right[1]);
            }
        }
#pragma unroll
        for (int index = 0; index < 2 * COUNT; ++index) {
            const int panel = index / COUNT, eight = index % COUNT / 4, row = 2 * panel + index % 4 / 2;
            float& total = accumulators[panel][index % COUNT];
            if constexpr (HAS_OFFSET) total = fmaf(sums[2][eight][index % 4], factors.offsets[row], total);
            total = fmaf(sums[panel][eight][index % 4], factors.scales[row], total);
        }
    }

    template <int COUNT>
    static void run(float (&accumulators)[2][COUNT], const Gemm& problem, Shared& shared, const TokenTile&,
                    int consumer, Position& at) {
        Step weights = {};
        RowFactors factors = {};
        const int steps = steps_of(problem);
        __builtin_assume(steps > 0);
        const uint32 thread = thread_in_warpgroup(), own_chunk = swizzled(thread % 8, thread % 32 / 8);
        const WeightSlots<Format>& slots = shared.weights;
#pragma unroll 1
        for (int first_step = 0; first_step < steps; first_step += DEPTH, at.advance()) {
            shared.full(at.stage).wait(at.parity);
#pragma unroll
            for (int step = 0; step < DEPTH; ++step) {
                const bool has_header =
                    load_step(weights, slots.stages[at.stage][consumer][0], first_step, step, thread);
                uint32 inputs[COUNT / 4][SLICES / 2][4];
#pragma unroll
                for (int index = 0; index < COUNT / 2; ++index) {
                    const uint32 rows = shared_address(shared.tokens[at.stage][step]) + index / 2 * 1024;
                    load_fragments<false>(inputs[index / 2][index % 2], rows + (own_chunk ^ index % 2 * 64));
                }
#pragma unroll
                for (int slice = 0; slice < SLICES; slice += GROUP_SLICES) {
                    if (Step::starts_group(slice, has_header)) factors.share(weights.own_factors(slice));
                    add_group(accumulators, weights, factors, inputs, slice);
                }
            }
            shared.empty(at.stage).arrive();
        }
    }
};
