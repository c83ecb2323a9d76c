// GGUF's Q3_K: 3-bit codes less 4 in blocks of 256, with a 6-bit scale less 32 for each 16 and one f16 factor.
//
// A block's codes are 32 bytes of third bits, as in Q5_K, 64 bytes of bit pairs, as in Q2_K, and 12 bytes of scales.
// Those are 8 bytes of low nibbles and 4 bytes of high bit pairs.
#pragma once
#include "formats/q2_k.cuh"

struct Q3K : BlockFormat<256, 108, 2> {
    static constexpr int TWIN_DISTANCE = 32;
    static constexpr bool FITS_TWICE = false;

    template <int COUNT> struct Decoder : AffineDecoder<Decoder<COUNT>> {
        static constexpr int BYTES = BitPairs<COUNT, ALIGNMENT>::BYTES;
        BitPairs<COUNT, ALIGNMENT> pairs;
        uint32 high[BYTES / 4], low_scales, high_scales, factor_bits, position;

        void load(const char* codes, const char* scales, uint32 column) {
            const char* block = block_codes(codes, column);
            position = column % BLOCK;
            load_in_pieces<BYTES, ALIGNMENT>(high, block + position % 32);
            pairs.load(block + 32, position);
            low_scales = *(const uint32*)(block + 96 + position / 64 % 2 * 4);
            high_scales = *(const uint32*)(block + 104);
            factor_bits = load_scales(scales, column);
        }

        uint32 codes(int quad) const {
            return pairs.codes(quad) | move_bits(high[quad % 4], position / 32 + quad / 4, 2);
        }
        float scale(int twin) const {
            // The four scales of 64 weights, a byte each.
            const uint32 four =
                (low_scales >> position / 128 * 4 & 0x0f0f0f0f) | (high_scales >> position / 64 * 2 << 4 & 0x30303030);
            return decode<F16>(factor_bits) * (byte_value(four, position / 16 % 4 + 2 * twin) - 32);
        }
        float offset(int twin) const { return -4 * scale(twin); }
    };
};
