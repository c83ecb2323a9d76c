// GGUF's Q4_K: 4-bit codes in blocks of 256, whose sub-blocks of 32 each have a 6-bit scale and a 6-bit minimum.
//
// Each 32 bytes of codes hold one sub-block in their low nibbles, and the next in their high ones. A block's scales are
// two f16 factors, for the scales and the minimums, and 12 bytes of 6-bit fields.
#pragma once
#include "formats/decoder.cuh"

struct Q4K : BlockFormat<256, 128, 16> {
    static constexpr int TWIN_DISTANCE = 32;

    template <int COUNT> struct Decoder : AffineDecoder<Decoder<COUNT>> {
        static constexpr bool HAS_TWINS = COUNT == 32;
        static constexpr int BYTES = HAS_TWINS ? 16 : COUNT;
        uint32 words[BYTES / 4], header[4];
        int sub_block;

        void load(const char* codes, const char* scales, uint32 column) {
            sub_block = column / 32 % 8;
            load_words<BYTES>(words, codes + column / 64 * 32 + column % 32);
            load_words<16>(header, scales + column / BLOCK * SCALE_BYTES);
        }

        uint32 codes(int quad) const {
            return words[quad % 4] >> (HAS_TWINS ? quad / 4 : sub_block % 2) * 4 & 0x0f0f0f0f;
        }
        float scale(int twin) const { return field(0, twin); }
        float offset(int twin) const { return -field(1, twin); }

        // Field 0 is the scale, and 1 the minimum. The first four sub-blocks have theirs whole, and the others in
        // pieces.
        float field(int which, int twin) const {
            const uint32 whole = header[1 + which] & 0x3f3f3f3f,
                         joined = (header[3] >> 4 * which & 0x0f0f0f0f) | (header[1 + which] >> 2 & 0x30303030);
            return decode<F16>(header[0] >> 16 * which) *
                   byte_value(sub_block < 4 ? whole : joined, sub_block % 4 + twin);
        }
    };
};
