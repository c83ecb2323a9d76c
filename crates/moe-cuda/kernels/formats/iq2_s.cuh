// GGUF's IQ2_S: a 10-bit index for each 8 weights, a sign for each, a 4-bit scale for each 16, and one f16 factor.
//
// A block's codes are the indices' low bytes, the signs, the indices' high bit pairs, and the scales.
#pragma once
#include "formats/codebook.cuh"

struct Iq2S : CodebookFormat<8, 80> {
    template <int COUNT> struct Decoder : Iq2Decoder<Decoder<COUNT>, COUNT> {
        Fields<COUNT, 8, 8> low, sign_bits;
        Fields<COUNT, 8, 2> high;
        Fields<COUNT, 16, 4> scale_fields;
        uint32 factor_bits;

        void load(const char* codes, const char* scales, uint32 column) {
            const char* block = block_codes(codes, column);
            const uint32 position = this->position = column % BLOCK;
            low.load(block, position);
            sign_bits.load(block + 32, position);
            high.load(block + 64, position);
            scale_fields.load(block + 72, position);
            factor_bits = load_scales(scales, column);
        }

        uint32 entry(int index) const { return low[index] | high[index] << 8; }
        uint32 signs(int quad) const { return this->spread(sign_bits[4 * quad], quad); }
        float scale(int twin) const { return decode<F16>(factor_bits) * odd_multiple(0.125f, scale_fields[16 * twin]); }
    };
};
