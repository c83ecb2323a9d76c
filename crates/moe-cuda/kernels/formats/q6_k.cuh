// GGUF's Q6_K: 6-bit codes less 32 in blocks of 256, with a signed byte of scale for each 16 and one f16 factor.
//
// A block's codes are 128 bytes of low nibbles, 64 bytes of high bit pairs, and the 16 scales. Each half of the block
// has half of each, and is four sub-blocks of 32 weights.
#pragma once
#include "formats/decoder.cuh"

struct Q6K : BlockFormat<256, 208, 2> {
    static constexpr int TWIN_DISTANCE = 64;

    template <int COUNT> struct Decoder : FloatDecoder<Decoder<COUNT>> {
        static constexpr bool HAS_TWINS = COUNT == 32;
        static constexpr int BYTES = HAS_TWINS ? 16 : COUNT;
        uint32 low[BYTES / 4], high[BYTES / 4], factor_bits;
        // The scales of half a block, and which of them is that of these weights.
        uint32 half_scales[2], scale_index;
        int sub_block;

        void load(const char* codes, const char* scales, uint32 column) {
            sub_block = column / 32 % 8;
            const char* block = codes + column / BLOCK * CODE_BYTES;
            load_words<BYTES>(low, block + sub_block / 4 * 64 + column % 64);
            load_words<BYTES>(high, block + 128 + sub_block / 4 * 32 + column % 32);
            factor_bits = ((const uint16*)scales)[column / BLOCK];
            load_words<8>(half_scales, block + 192 + sub_block / 4 * 8);
            scale_index = column / 16 % 8;
        }

        uint32 codes(int quad) const {
            const uint32 nibbles = low[quad % 4] >> (HAS_TWINS ? quad / 4 : sub_block / 2 % 2) * 4 & 0x0f0f0f0f;
            return nibbles | (high[quad % 4] >> sub_block % 4 * 2 << (4 - quad / 4 * 4) & 0x30303030);
        }
        float scale(int twin) const {
            return decode<F16>(factor_bits) *
                   (signed char)__byte_perm(half_scales[0], half_scales[1], scale_index + twin * 4);
        }

        // A scale has 18 bits, so its product with 128 + 32 is exact.
        float operator[](int index) const {
            const uint32 quad = codes(index / 4);
            const float factor = scale(index / 16);
            return fmaf(byte_plus_128(quad, index % 4), factor, -160.0f * factor);
        }
    };
};
