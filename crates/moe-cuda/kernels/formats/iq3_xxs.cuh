// GGUF's IQ3_XXS: an 8-bit index for each 4 weights, 7 bits of signs for each 8, a 4-bit scale for each 32, and one f16
// factor.
//
// A block's codes are the indices, and then a word for each 32 weights with their signs and their scale.
#pragma once
#include "formats/codebook.cuh"

struct Iq3Xxs : CodebookFormat<4, 96> {
    template <int COUNT> struct Decoder : CodebookDecoder<Decoder<COUNT>, COUNT, 4, 4, 12, 20, 28, 36, 44, 52, 62> {
        Fields<COUNT, 4, 8> entries;
        Fields<COUNT, 32, 32> words;
        uint32 factor_bits;

        void load(const char* codes, const char* scales, uint32 column) {
            const char* block = block_codes(codes, column);
            const uint32 position = this->position = column % BLOCK;
            entries.load(block, position);
            words.load(block + 64, position);
            factor_bits = load_scales(scales, column);
        }

        uint32 entry(int index) const { return entries[index]; }
        uint32 signs(int quad) const { return this->spread_with_parity(words[0] >> 7 * this->octet(4 * quad), quad); }
        float scale(int) const { return decode<F16>(factor_bits) * odd_multiple(0.25f, words[0] >> 28); }
    };
};
