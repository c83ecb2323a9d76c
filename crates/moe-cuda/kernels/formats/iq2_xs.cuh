// GGUF's IQ2_XS: a 9-bit index and 7 bits of signs for each 8 weights, a 4-bit scale for each 16, and one f16 factor.
//
// A block's codes are 16 bits for each 8 weights, and then the scales.
#pragma once
#include "formats/codebook.cuh"

struct Iq2Xs : CodebookFormat<8, 72> {
    template <int COUNT> struct Decoder : Iq2Decoder<Decoder<COUNT>, COUNT> {
        Fields<COUNT, 8, 16> octets;
        Fields<COUNT, 16, 4> scale_fields;
        uint32 factor_bits;

        void load(const char* codes, const char* scales, uint32 column) {
            const char* block = block_codes(codes, column);
            const uint32 position = this->position = column % BLOCK;
            octets.load(block, position);
            scale_fields.load(block + 64, position);
            factor_bits = load_scales(scales, column);
        }

        uint32 entry(int index) const { return octets[index] & 0x1ff; }
        uint32 signs(int quad) const { return this->spread_with_parity(octets[4 * quad] >> 9, quad); }
        float scale(int twin) const { return decode<F16>(factor_bits) * odd_multiple(0.125f, scale_fields[16 * twin]); }
    };
};
