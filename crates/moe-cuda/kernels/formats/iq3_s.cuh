// GGUF's IQ3_S: a 9-bit index for each 4 weights, a sign for each, a 4-bit scale for each 32, and one f16 factor.
//
// A block's codes are the indices' low bytes, their ninth bits, the signs, and the scales.
#pragma once
#include "formats/codebook.cuh"

struct Iq3S : CodebookFormat<4, 108> {
    template <int COUNT> struct Decoder : CodebookDecoder<Decoder<COUNT>, COUNT, 4, 1, 3, 5, 7, 9, 11, 13, 15> {
        Fields<COUNT, 4, 8, ALIGNMENT> low;
        Fields<COUNT, 4, 1> high;
        Fields<COUNT, 8, 8> sign_bits;
        Fields<COUNT, 32, 4> scale_fields;
        uint32 factor_bits;

        void load(const char* codes, const char* scales, uint32 column) {
            const char* block = block_codes(codes, column);
            const uint32 position = this->position = column % BLOCK;
            low.load(block, position);
            high.load(block + 64, position);
            sign_bits.load(block + 72, position);
            scale_fields.load(block + 104, position);
            factor_bits = load_scales(scales, column);
        }

        uint32 entry(int index) const {
            // Four entries share the product, which has their ninth bits a byte apart, and two share the permute.
            const uint32 ninth_bits = (high.words[0] >> high.shift >> index / 16 * 4 & 0xf) * 0x00204081 & 0x01010101;
            const uint32 two = __byte_perm(low.words[index / 16], ninth_bits, index / 8 % 2 ? 0x7362 : 0x5140);
            return two >> index / 4 % 2 * 16 & 0xffff;
        }
        uint32 signs(int quad) const { return this->spread(sign_bits[4 * quad], quad); }
        float scale(int) const { return decode<F16>(factor_bits) * odd_multiple(1, scale_fields[0]); }
    };
};
