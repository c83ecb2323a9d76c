// FP8: E4M3 codes, with an f32 scale for each 128.
#pragma once
#include "formats/decoder.cuh"

struct Fp8 : BlockFormat<128, 128, 4> {
    static constexpr bool RAGGED_ROWS = true;

    template <int COUNT> struct Decoder : FloatDecoder<Decoder<COUNT>> {
        uint32 words[COUNT / 4], scale_bits;

        void load(const char* codes, const char* scales, uint32 column) {
            load_words<COUNT>(words, codes + column);
            load_scale(scales, column);
        }

        // From any address. Weights from column `end` on are zero.
        void load_bytewise(const char* codes, const char* scales, int column, int end) {
#pragma unroll
            for (int index = 0; index < COUNT; ++index) {
                const uint32 code = column + index < end ? (uint8)codes[column + index] : 0;
                words[index / 4] = index % 4 == 0 ? code : words[index / 4] | code << index % 4 * 8;
            }
            load_scale(scales, column);
        }

        void load_scale(const char* scales, uint32 column) { scale_bits = ((const uint32*)scales)[column / BLOCK]; }

        float operator[](int index) const { return code_value(words[index / 4], index % 4) * decode<F32>(scale_bits); }
    };

    static float code_value(uint32 word, int index) {
        if constexpr (ARCH < 900) return decode<F8E4M3>(word >> index * 8);
        else {
            uint32 halves;
            asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"((uint16)(word >> index / 2 * 16)));
            return decode<F16>(halves >> index % 2 * 16);
        }
    }
};
