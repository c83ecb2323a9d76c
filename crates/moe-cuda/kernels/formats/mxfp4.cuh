// MXFP4: E2M1 codes in order, low nibble first, with a power of two for each 32.
#pragma once
#include "formats/decoder.cuh"

struct Mxfp4 : BlockFormat<32, 16, 1> {
    static constexpr int TWIN_DISTANCE = 16;

    template <int COUNT> struct Decoder {
        uint32 words[divide_up(COUNT, 8)], exponent;

        void load(const char* codes, const char* scales, uint32 column) {
            load_words<COUNT / 2>(words, codes + bytes_of(column));
            exponent = ((const uint8*)scales)[column / BLOCK];
        }

        float operator[](int index) const {
            return small_value(words[index / 8], index % 8) * (16384.0f * decode<F32>(max(exponent << 23, 1u << 22)));
        }

        template <DType DTYPE> uint32 pair(int index) const {
            if constexpr (DTYPE == BF16) {
                // A byte's codes go to the two halves, and then under bf16's exponent, where they are 2^126 too small.
                uint32 codes;
                asm("prmt.b32 %0, %1, %2, %3;"
                    : "=r"(codes)
                    : "r"(words[index / 4] & 0x0f0f0f0f), "r"(words[index / 4] >> 4 & 0x0f0f0f0f),
                      "r"(0x8480 + index % 4 * 0x101));
                return multiply_bf16_pairs(multiply_bf16_pairs(codes * 0x1040 & 0x81c081c0, 0x7e807e80),
                                           max(exponent * 0x00800080, 0x00400040));
            } else return encode_pair<DTYPE>((*this)[2 * index], (*this)[2 * index + 1]);
        }
    };

    // Code `index` of `word`, moved under f16's exponent, where it is 2^14 too small.
    static float small_value(uint32 word, int index) {
        // Codes that are four apart share this work.
        const uint32 codes = word >> index % 4 * 4, halves = (codes & 0x00070007) << 9 | (codes & 0x00080008) << 12;
        return decode<F16>(halves >> index / 4 * 16);
    }

    static uint32 multiply_bf16_pairs(uint32 left, uint32 right) {
        asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(left) : "r"(right), "r"(0x80008000));
        return left;
    }
};
