// Decodes a thread's part of a step of repacked weights into left operands for the tensor cores.
//
// As with any format, a weight is rounded to the tokens' dtype only once. In general it is decoded to f32 for that. If
// the tokens are bf16 and the weight is a product, two are decoded at once: the code less its zero point is exact in
// bf16, and the scale is split into a high and a low part, whose two products one multiply-add rounds together.
#pragma once
#include "repacked/step.cuh"

template <class Recipe, DType ELEMENT, int PANELS> struct RepackedFragments : RepackedStep<Recipe, PANELS> {
    using Step = RepackedStep<Recipe, PANELS>;
    using Codes = typename Recipe::Codes;
    static constexpr Scaling SCALING = Recipe::SCALING;
    static constexpr bool IN_PAIRS = ELEMENT == BF16 && Codes::IS_BF16 && SCALING != Scaling::Offset;
    static constexpr bool HAS_SHIFTS =
        SCALING == Scaling::ZeroPoint || SCALING == Scaling::Offset || (!IN_PAIRS && Recipe::ZERO != 0);
    // The sums of these fragments must be multiplied by this.
    static constexpr float RESTORE = IN_PAIRS ? Step::CODE_UNIT : 1;

    // Of the current group, for each of the thread's rows.
    uint32 scales[2 * PANELS], shifts[2 * PANELS];

    // A whole warp calls this before it decodes each slice. `is_new` says whether a header came with this step.
    void prepare(int slice, bool is_new) {
        if constexpr (IN_PAIRS && SCALING == Scaling::PowerOfTwo) {
            // Both groups of the step at once. The exponent 0 stands for a subnormal.
            static_assert(Step::Layout::GROUPS == 2);
            if (slice == 0) Step::share(scales, __vmaxu2(__byte_perm(this->fields, 0, 0x4140) << 7, 0x00400040));
            return;
        }
        if (!Step::starts_group(slice, is_new)) return;
        const auto [scale, shift] = this->own_factors(slice);
        if constexpr (IN_PAIRS) {
            const float high = decode<BF16>(encode_pair<BF16>(scale, 0));
            Step::share(scales, encode_pair<BF16>(scale, scale - high));
            if (HAS_SHIFTS) Step::share(shifts, Step::addend_for(shift));
        } else {
            const float unit = power_of_two(Codes::VALUE_EXPONENT - threadIdx.x % 2 * Codes::ODD_EXPONENT);
            const float offset = SCALING == Scaling::Offset ? shift : -(shift + Recipe::ZERO) * scale;
            Step::share(scales, __float_as_uint(scale * unit));
            if (HAS_SHIFTS) Step::share(shifts, __float_as_uint(offset));
        }
    }

    void decode_slice(uint32 (&fragment)[4], int panel, int slice) const {
#pragma unroll
        for (int index = 0; index < 4; ++index)
            fragment[index] = scaled(this->pair(panel, 4 * slice + index), 2 * panel + index % 2, slice);
    }

    uint32 scaled(uint32 pair, int row, int slice) const {
        if constexpr (IN_PAIRS) {
            const uint32 code = Step::in_bf16(pair, row, HAS_SHIFTS ? shifts[row] : Step::addend_for(Recipe::ZERO));
            if constexpr (SCALING == Scaling::PowerOfTwo)
                return multiply_pairs(code, broadcast(scales[row], slice / 2));
            else
                return multiply_add_pairs(code, broadcast(scales[row], 0),
                                          multiply_pairs(code, broadcast(scales[row], 1)));
        } else {
            auto weight = [&](int half) {
                const float value = Codes::value(pair, half), scale = __uint_as_float(scales[row]);
                return HAS_SHIFTS ? fmaf(value, scale, __uint_as_float(shifts[row])) : value * scale;
            };
            return encode_pair<ELEMENT>(weight(0), weight(1));
        }
    }
};
