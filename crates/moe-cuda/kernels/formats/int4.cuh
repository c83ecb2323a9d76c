// Unsigned 4-bit integers in order, with a scale and a zero point for each 128. The other integer formats vary it.
//
// A block's word of scales has the zero point in its lowest byte, and the scale as the other three bytes of an f32.
#pragma once
#include "formats/decoder.cuh"

template <int BITS, int GROUP> struct Integers : BlockFormat<GROUP, GROUP * BITS / 8, 4> {
    static constexpr int TWIN_DISTANCE = BITS == 4 ? 16 : 0;

    template <int COUNT> struct Decoder : FloatDecoder<Decoder<COUNT>> {
        uint32 words[divide_up(COUNT * BITS, 32)], scale_bits;

        void load(const char* codes, const char* scales, uint32 column) {
            load_words<COUNT * BITS / 8>(words, codes + column / (8 / BITS));
            scale_bits = Integers::load_scales(scales, column);
        }

        // A scale has 16 bits, so its product with any 8-bit integer is exact.
        float operator[](int index) const {
            const float scale = decode<F32>(scale_bits & ~0xffu), zero_point = byte_value(scale_bits, 0);
            if constexpr (BITS == 8) return fmaf(byte_value(words[index / 4], index % 4), scale, -zero_point * scale);
            else {
                const float code = byte_plus_128(words[index / 8] >> index % 2 * 4 & 0x0f0f0f0f, index % 8 / 2);
                return fmaf(code, scale, -(128 + zero_point) * scale);
            }
        }
    };
};

struct Int4 : Integers<4, 128> {};
