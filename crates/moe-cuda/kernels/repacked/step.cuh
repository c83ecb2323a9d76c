// A thread's part of a step of repacked weights, in registers.
#pragma once
#include "ptx/loads.cuh"
#include "ptx/pairs.cuh"
#include "repacked/layout.cuh"

// A wgmma or an mma takes one slice of 16 inputs.
constexpr int SLICES = PANEL_STEP / 16;

// Of one or two PANELS. A quad of lanes has the same rows, and each of its lanes works out the factors of one.
template <class Recipe, int PANELS> struct RepackedStep {
    using Codes = typename Recipe::Codes;
    using Layout = PanelLayout<Recipe>;
    // The largest power of two in bf16 does not quite bring integer codes up. So `in_bf16` counts in this unit.
    static constexpr int UNIT_EXPONENT = Codes::VALUE_EXPONENT > 0 ? 6 : 0;
    static constexpr float CODE_UNIT = 1 << UNIT_EXPONENT;

    uint32 words[PANELS][Layout::WORDS], header;
    uint64 fields;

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
            constexpr int FIRST = Layout::FIRST_WORDS, LATER = Layout::LATER_WORDS;
            load_words<4 * FIRST>(words[panel], step + panel * distance + Layout::word_offset(thread, 0));
            if constexpr (LATER > 0) {
                load_words<4 * LATER>((uint32(&)[LATER])words[panel][FIRST],
                                      step + panel * distance + Layout::word_offset(thread, FIRST));
            }
        }
    }

    // Whether `slice` has other factors than the one before. `is_new` says whether a header came with this step.
    static bool starts_group(int slice, bool is_new) {
        return slice * 16 % Recipe::GROUP == 0 && (Recipe::FIELD_BITS > 0 || is_new);
    }

    Factors own_factors(int slice) const {
        return Recipe::factors(header, Layout::field_of(fields, slice * 16 / Recipe::GROUP));
    }

    // Gives a thread the value of each of its rows. A whole warp calls this.
    template <class Value> static void share(Value (&all)[2 * PANELS], Value own) {
#pragma unroll
        for (int row = 0; row < 2 * PANELS; ++row) all[row] = __shfl_sync(ALL_LANES, own, row, 4);
    }

    uint32 pair(int panel, int number) const {
        const int word = Codes::word_of(number);
        return Codes::pair(words[panel][word], words[panel][min(word + 1, Layout::WORDS - 1)], number);
    }

    // The codes of a `pair` in `row`, less the zero point that `addend` stands for. They are exact.
    static uint32 in_bf16(uint32 pair, int row, uint32 addend) {
        const uint32 factor = power_of_two_pair(Codes::BF16_EXPONENT - UNIT_EXPONENT - row % 2 * Codes::ODD_EXPONENT);
        return multiply_add_pairs(pair, factor, broadcast(addend, 1));
    }
    static uint32 addend_for(float zero_point) { return __float_as_uint(zero_point * (-1 / CODE_UNIT)); }
};
