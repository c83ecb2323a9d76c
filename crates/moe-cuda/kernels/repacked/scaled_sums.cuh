// Multiplies repacked weights by a few bf16 tokens, without decoding them.
//
// With few tokens, a group of weights has fewer sums than weights. So the tensor cores multiply the bare codes, and the
// group's scale is applied to the sums, in f32. An offset multiplies the sum of the group's inputs. No weight is
// rounded. The sums are needed after every group, which suits mma.sync better than wgmma.
#pragma once
#include "ptx/sm80.cuh"
#include "repacked/fragments.cuh"
#include "repacked/pair_table.cuh"

// With more tokens, scaling the sums costs as much as scaling the weights.
constexpr int SHORT_TOKENS = 16;

template <class Recipe, DType ELEMENT> constexpr bool CAN_SCALE_SUMS = ELEMENT == BF16 && Recipe::Codes::IS_BF16;

// A warp's right operands for a step of eight tokens: two words for each slice.
struct StepInputs {
    uint32 words[SLICES / 2][4];

    uint32& at(int slice, int half) { return words[slice / 2][slice % 2 * 2 + half]; }
};

// With HAS_TABLE, the block has prepared a `PairTable`.
template <class Recipe, int PANELS, bool HAS_TABLE = false> struct ScaledSums {
    using Step = RepackedStep<Recipe, PANELS>;
    static constexpr bool HAS_OFFSET = Recipe::SCALING == Scaling::Offset;
    static constexpr bool HAS_ZERO_POINT = Recipe::SCALING == Scaling::ZeroPoint;
    // Totals are in the units of decoded fragments, so that one epilogue serves both.
    static constexpr float RESTORE = RepackedFragments<Recipe, BF16, PANELS>::RESTORE;
    // A longer group is scaled after each step.
    static constexpr int GROUP_SLICES = SLICES / Step::Layout::GROUPS;

    // Of the current group, for each of the thread's rows.
    float scales[2 * PANELS], offsets[2 * PANELS];
    uint32 addends[2 * PANELS];

    // A code at the end of a mantissa needs only an exponent, instead of a multiplication, but is then 128 too large.
    // An offset can take that off, which costs 2^-17 of a step at most.
    static bool adds_128(uint32 row) { return HAS_OFFSET && (row % 2 == 0 || Recipe::Codes::ODD_EXPONENT == 0); }

    // `totals` are laid out as a wgmma's accumulators. `is_new` says whether a header came with this step.
    template <int COUNT>
    void add_step(float (&totals)[PANELS][COUNT], const Step& weights, bool is_new, StepInputs (&inputs)[COUNT / 4]) {
#pragma unroll
        for (int slice = 0; slice < SLICES; slice += GROUP_SLICES) {
            if (Step::starts_group(slice, is_new)) {
                const auto [scale, shift] = weights.own_factors(slice);
                Step::share(scales, scale * (Step::CODE_UNIT / RESTORE));
                if (HAS_OFFSET) Step::share(offsets, fmaf(adds_128(threadIdx.x) ? -128 : 0, scale, shift) / RESTORE);
                if (HAS_ZERO_POINT) Step::share(addends, Step::addend_for(shift));
            }
            add_group(totals, weights, inputs, slice);
        }
    }

    template <int COUNT>
    void add_group(float (&totals)[PANELS][COUNT], const Step& weights, StepInputs (&inputs)[COUNT / 4],
                   int first_slice) const {
        // A panel of ones, after the real panels, sums the inputs.
        constexpr int OPERANDS = PANELS + HAS_OFFSET;
        float sums[OPERANDS][COUNT / 4][4] = {};
#pragma unroll
        for (int index = 0; index < GROUP_SLICES * OPERANDS; ++index) {
            const int slice = first_slice + index / OPERANDS, panel = index % OPERANDS;
            uint32 left[4];
#pragma unroll
            for (int pair = 0; pair < 4; ++pair)
                left[pair] = panel == PANELS ? power_of_two_pair(0) : codes(weights, panel, 4 * slice + pair);
#pragma unroll
            for (int eight = 0; eight < COUNT / 4; ++eight)
                mma<BF16>(sums[panel][eight], left, inputs[eight].at(slice, 0), inputs[eight].at(slice, 1));
        }
#pragma unroll
        for (int index = 0; index < PANELS * COUNT; ++index) {
            const int panel = index / COUNT, eight = index % COUNT / 4, row = 2 * panel + index % 4 / 2;
            float& total = totals[panel][index % COUNT];
            if constexpr (HAS_OFFSET) total = fmaf(sums[PANELS][eight][index % 4], offsets[row], total);
            total = fmaf(sums[panel][eight][index % 4], scales[row], total);
        }
    }

    uint32 codes(const Step& weights, int panel, int number) const {
        const int row = 2 * panel + number % 2;
        if constexpr (HAS_TABLE) return PairTable<Recipe>::look_up(weights.words[panel], number);
        if (adds_128(row)) return weights.pair(panel, number) | in_register(power_of_two_pair(7 - Step::UNIT_EXPONENT));
        const uint32 addend = HAS_ZERO_POINT ? addends[row] : Step::addend_for(Recipe::ZERO);
        return Step::in_bf16(weights.pair(panel, number), row, addend);
    }
};
