// GGUF's Q2_K: 2-bit codes in blocks of 256, with a 4-bit scale and a 4-bit minimum for each 16.
//
// A block's codes are a byte of those two for each 16 weights, and 64 bytes of bit pairs. Its scales are two f16
// factors, for the scales and the minimums.
#pragma once
#include "formats/fields.cuh"

// Each 128 weights have 32 bytes, and each 32 of them take two bits of every byte. Twins are 32 apart.
template <int COUNT, int ALIGNMENT> struct BitPairs {
    static constexpr int BYTES = COUNT == 32 ? 16 : COUNT;
    uint32 words[BYTES / 4], shift;

    void load(const char* bytes, uint32 position) {
        load_in_pieces<BYTES, ALIGNMENT>(words, bytes + (position / 128 * 32 + position % 32));
        shift = position / 32 % 4 * 2;
    }

    uint32 codes(int quad) const { return words[quad % 4] >> (shift + quad / 4 * 2) & 0x03030303; }
};

struct Q2K : BlockFormat<256, 80, 4> {
    static constexpr int TWIN_DISTANCE = 32;

    template <int COUNT> struct Decoder : AffineDecoder<Decoder<COUNT>> {
        BitPairs<COUNT, ALIGNMENT> pairs;
        // The scales and minimums of 64 weights, and which byte is that of these.
        Fields<COUNT, 64, 32> fields;
        uint32 field_index, factor_bits;

        void load(const char* codes, const char* scales, uint32 column) {
            const char* block = block_codes(codes, column);
            fields.load(block, column % BLOCK);
            pairs.load(block + 16, column % BLOCK);
            field_index = column / 16 % 4;
            factor_bits = load_scales(scales, column);
        }

        uint32 codes(int quad) const { return pairs.codes(quad); }
        float scale(int twin) const { return field(0, twin); }
        float offset(int twin) const { return -field(1, twin); }

        // Field 0 is the scale, and 1 the minimum.
        float field(int which, int twin) const {
            return decode<F16>(factor_bits >> 16 * which) *
                   byte_value(fields[0] >> 4 * which & 0x0f0f0f0f, field_index + 2 * twin);
        }
    };
};
