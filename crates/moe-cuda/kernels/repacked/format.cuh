// Repacked weights as a format of formats/decoder.cuh, for the kernels that are not made for this layout.
//
// They find a row's codes at the start of its panel, and its scales as many bytes on as the row is into the panel.
#pragma once
#include "formats/decoder.cuh"
#include "repacked/layout.cuh"

template <class FormatRecipe> struct Repacked : BlockFormat<PANEL_STEP, 8 * FormatRecipe::Codes::BITS, 1> {
    using Recipe = FormatRecipe;
    using Codes = typename Recipe::Codes;
    using Layout = PanelLayout<Recipe>;
    static constexpr int INTERLEAVED_ROWS = PANEL_ROWS;

    template <int COUNT> struct Decoder : FloatDecoder<Decoder<COUNT>> {
        // Adjacent pairs of a row belong to adjacent threads of a quad.
        uint32 words[COUNT / 2], next_words[COUNT / 2], first_number, header, field;

        void load(const char* panel, const char* marker, uint32 column) {
            const uint32 row = marker - panel, thread = row / 2 * 4 + column / 2 % 4, step = column / PANEL_STEP;
            const char* codes = panel + Layout::step_offset(step);
            first_number = column % PANEL_STEP / 8 * 2 + row % 2;
#pragma unroll
            for (int pair = 0; pair < COUNT / 2; ++pair) {
                auto word = [&](int index) {
                    return *(const uint32*)(codes + Layout::word_offset(thread + pair % 4, index));
                };
                const int index = Codes::word_of(number_of(pair));
                words[pair] = word(index),
                next_words[pair] = Codes::STRADDLES ? word(min(index + 1, Layout::WORDS - 1)) : 0;
            }
            header = RowRecords<Recipe::HEADER_BYTES>::load(panel + Layout::header_offset(step), row);
            const uint64 fields = RowRecords<Layout::FIELD_BYTES>::load(codes + Layout::CODE_BYTES, row);
            field = Layout::field_of(fields, column % PANEL_STEP / Recipe::GROUP);
        }

        uint32 number_of(int pair) const { return first_number + pair / 4 * 2; }

        float operator[](int index) const {
            const int pair = index / 2;
            const float value = Codes::value(Codes::pair(words[pair], next_words[pair], number_of(pair)), index % 2);
            const float unit = power_of_two(Codes::VALUE_EXPONENT - first_number % 2 * Codes::ODD_EXPONENT);
            const Factors factors = Recipe::factors(header, field);
            if constexpr (Recipe::SCALING == Scaling::Offset) return fmaf(value, unit * factors.scale, factors.shift);
            else return fmaf(value, unit, -(factors.shift + Recipe::ZERO)) * factors.scale;
        }
    };
};
