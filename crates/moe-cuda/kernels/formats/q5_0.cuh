// GGUF's Q5_0: 5-bit codes less 16, with an f16 scale for each 32.
//
// A block's codes are a word of fifth bits, one for each weight, and 16 bytes. The first 16 weights are in their low
// nibbles, and the others in their high ones.
#pragma once
#include "formats/decoder.cuh"

struct Q5_0 : BlockFormat<32, 20, 2> {
    template <int COUNT> struct Decoder : AffineDecoder<Decoder<COUNT>> {
        uint32 words[COUNT / 4], fifth_bits, scale_bits;
        // The first weight's place in its block.
        uint32 first;

        void load(const char* codes, const char* scales, uint32 column) {
            // A block starts on only 4 bytes, so no wider load will do.
            const uint32* block = (const uint32*)(codes + (uint64)(column / BLOCK) * CODE_BYTES);
            first = column % BLOCK;
            fifth_bits = block[0];
#pragma unroll
            for (int quad = 0; quad < COUNT / 4; ++quad) words[quad] = block[1 + first % 16 / 4 + quad];
            scale_bits = ((const uint16*)scales)[column / BLOCK];
        }

        uint32 codes(int quad) const {
            // The product has bit i of the four at bit 4 of byte i. Its terms do not overlap, so nothing carries.
            const uint32 fifths = (fifth_bits >> first >> 4 * quad & 0xf) * 0x02040810 & 0x10101010;
            return (words[quad] >> first / 16 * 4 & 0x0f0f0f0f) | fifths;
        }
        float scale(int) const { return decode<F16>(scale_bits); }
        float offset(int) const { return -16 * scale(0); }
    };
};
