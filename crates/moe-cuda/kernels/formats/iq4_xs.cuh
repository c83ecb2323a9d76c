// GGUF's IQ4_XS: the codes of IQ4_NL in blocks of 256, with a 6-bit scale less 32 for each 32.
//
// A block's scales are an f16 factor, 16 bits of the scales' high pairs, and a word of their low nibbles.
#pragma once
#include "formats/iq4_nl.cuh"

struct Iq4Xs : BlockFormat<256, 128, 8> {
    static constexpr int TWIN_DISTANCE = 16;

    template <int COUNT> struct Decoder : NonlinearDecoder<Decoder<COUNT>, COUNT> {
        uint32 header[2], sub_block;

        void load(const char* codes, const char* scales, uint32 column) {
            this->nibbles.load(codes + column / 32 * 16, column);
            load_words<8>(header, block_scales(scales, column));
            sub_block = column / 32 % 8;
        }

        float scale() const {
            const int field = (header[1] >> 4 * sub_block & 0xf) | (header[0] >> (12 + 2 * sub_block) & 0x30);
            return decode<F16>(header[0]) * (field - 32);
        }
    };
};
