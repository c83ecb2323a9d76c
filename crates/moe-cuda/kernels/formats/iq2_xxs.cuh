// GGUF's IQ2_XXS: an 8-bit index and 7 bits of signs for each 8 weights, a 4-bit scale for each 32, and one f16 factor.
//
// Each 32 weights have a word of indices, and a word with their signs and their scale.
#pragma once
#include "formats/codebook.cuh"

struct Iq2Xxs : CodebookFormat<8, 64> {
    template <int COUNT> struct Decoder : Iq2Decoder<Decoder<COUNT>, COUNT> {
        uint32 words[2], factor_bits;

        void load(const char* codes, const char* scales, uint32 column) {
            const char* block = block_codes(codes, column);
            const uint32 position = this->position = column % BLOCK;
            load_words<8>(words, block + position / 32 * 8);
            factor_bits = load_scales(scales, column);
        }

        uint32 entry(int index) const { return words[0] >> 8 * this->octet(index) & 0xff; }
        uint32 signs(int quad) const { return this->spread_with_parity(words[1] >> 7 * this->octet(4 * quad), quad); }
        float scale(int) const { return decode<F16>(factor_bits) * odd_multiple(0.125f, words[1] >> 28); }
    };
};
