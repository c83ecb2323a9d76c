// Decodes a thread's part of a step of repacked weights into left operands for the tensor cores.
//
// As with any format, a weight is rounded to the tokens' dtype only once. In general it is decoded to f32 for that. If
// the tokens are bf16 and the weight is a product, two are decoded at once: the code less its zero point is exact in
// bf16, and the scale is split into a high and a low part, whose two products one multiply-add rounds together.
#pragma once
#include "ptx/loads.cuh"
#include "ptx/pairs.cuh"
#include "repacked/layout.cuh"

// A wgmma or an mma takes one slice of 16 inputs.
constexpr int SLICES = PANEL_STEP / 16;

// Of one or two PANELS. A quad of lanes has the same rows, and each of its lanes works out the factors of one.
template <class Recipe, DType ELEMENT, int PANELS> struct RepackedFragments {
    using Codes = typename Recipe::Codes;
    using Layout = PanelLayout<Recipe>;
    static constexpr Scaling SCALING = Recipe::SCALING;
    static constexpr bool IN_PAIRS = ELEMENT == BF16 && Codes::IS_BF16 && SCALING != Scaling::Offset;
    static constexpr bool HAS_SHIFTS =
        SCALING == Scaling::ZeroPoint || SCALING == Scaling::Offset || (!IN_PAIRS && Recipe::ZERO != 0);
    // The largest power of two in bf16 does not quite bring integer codes up. So fragments are 2^SHRINK too small, and
    // their sums must be multiplied by RESTORE.
    static constexpr int SHRINK = IN_PAIRS && Codes::VALUE_EXPONENT > 0 ? 6 : 0;
    static constexpr float RESTORE = 1 << SHRINK;

    uint32 words[PANELS][Layout::WORDS], header;
    uint64 fields;
    // Of the current group, for each of the thread's rows.
    uint32 scales[2 * PANELS], shifts[2 * PANELS];

    // The panel, and the row in it, whose factors a thread works out.
    static int own_panel(uint32 thread) { return thread / 2 % PANELS; }
    static int own_row(uint32 thread) { return thread / 4 * 2 + thread % 2; }

    void load_header(const char* first_panel, int64 distance, uint32 thread) {
        header = RowRecords<Recipe::HEADER_BYTES>::load(first_panel + own_panel(thread) * distance, own_row(thread));
    }

    // Each panel's step is `distance` bytes after that of the one before.
    void load(const char* step, int64 distance, uint32 thread) {
        const char* own_fields = step + own_panel(thread) * distance + Layout::CODE_BYTES;
        fields = RowRecords<Layout::FIELD_BYTES>::load(own_fields, own_row(thread));
#pragma unroll
        for (int panel = 0; panel < PANELS; ++panel) {
            load_words<16>(words[panel], step + panel * distance + Layout::word_offset(thread, 0));
            if constexpr (Layout::WORDS > 4) {
                load_words<4 * (Layout::WORDS - 4)>((uint32(&)[Layout::WORDS - 4]) words[panel][4],
                                                    step + panel * distance + Layout::word_offset(thread, 4));
            }
        }
    }

    // A whole warp calls this before it decodes each slice. `is_new` says whether a header came with this step.
    void prepare(int slice, bool is_new) {
        auto factors_of = [&](int group) { return Recipe::factors(header, Layout::field_of(fields, group)); };
        if constexpr (IN_PAIRS && SCALING == Scaling::PowerOfTwo) {
            // Both groups of the step at once. The exponent 0 stands for a subnormal.
            static_assert(Layout::GROUPS == 2);
            if (slice == 0) share(scales, __vmaxu2(__byte_perm(fields, 0, 0x4140) << 7, 0x00400040));
            return;
        }
        if (slice * 16 % Recipe::GROUP != 0 || (Recipe::FIELD_BITS == 0 && !is_new)) return;
        const auto [scale, shift] = factors_of(slice * 16 / Recipe::GROUP);
        if constexpr (IN_PAIRS) {
            const float high = decode<BF16>(encode_pair<BF16>(scale, 0));
            share(scales, encode_pair<BF16>(scale, scale - high));
            if (HAS_SHIFTS) share(shifts, __float_as_uint(shift * (-1 / RESTORE)));
        } else {
            const float unit = power_of_two(Codes::VALUE_EXPONENT - threadIdx.x % 2 * Codes::ODD_EXPONENT);
            const float offset = SCALING == Scaling::Offset ? shift : -(shift + Recipe::ZERO) * scale;
            share(scales, __float_as_uint(scale * unit));
            if (HAS_SHIFTS) share(shifts, __float_as_uint(offset));
        }
    }

    static void share(uint32 (&all)[2 * PANELS], uint32 own) {
#pragma unroll
        for (int row = 0; row < 2 * PANELS; ++row) all[row] = __shfl_sync(ALL_LANES, own, row, 4);
    }

    void decode_slice(uint32 (&fragment)[4], int panel, int slice) const {
#pragma unroll
        for (int index = 0; index < 4; ++index) {
            const int number = 4 * slice + index, word = Codes::word_of(number);
            const uint32 pair = Codes::pair(words[panel][word], words[panel][min(word + 1, Layout::WORDS - 1)], number);
            fragment[index] = scaled(pair, 2 * panel + index % 2, slice);
        }
    }

    uint32 scaled(uint32 pair, int row, int slice) const {
        if constexpr (IN_PAIRS) {
            const uint32 unit = power_of_two_pair(Codes::BF16_EXPONENT - SHRINK - row % 2 * Codes::ODD_EXPONENT);
            const uint32 shift = HAS_SHIFTS ? shifts[row] : __float_as_uint(-Recipe::ZERO / RESTORE);
            const uint32 code = multiply_add_pairs(pair, unit, broadcast(shift, 1));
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
