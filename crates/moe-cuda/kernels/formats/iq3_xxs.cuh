// GGUF's IQ3_XXS: an 8-bit index for each 4 weights, 7 bits of signs for each 8, a 4-bit scale for each 32, and one f16
// factor.
//
// A block's codes are the indices, and then a word for each 32 weights with their signs and their scale.
#pragma once
#include "formats/codebook.cuh"

struct Iq3Xxs : CodebookFormat<96> {
    template <int COUNT> struct Decoder : SignedDecoder<Decoder<COUNT>, COUNT, 4> {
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
        uint32 signs(int index) const { return with_parity(words[0] >> 7 * this->octet(index)); }
        float scale(int) const { return 0.25f * decode<F16>(factor_bits) * odd_number(words[0] >> 28); }
    };
};
