// NVFP4: E2M1 codes in order, low nibble first, with an E4M3 scale for each 16. A row's scales follow its f32 factor.
#pragma once
#include "formats/fields.cuh"
#include "formats/fp8.cuh"
#include "formats/mxfp4.cuh"

struct Nvfp4 : BlockFormat<16, 8, 1> {
    static constexpr int SCALE_HEADER_BYTES = 4, TWIN_DISTANCE = 16;

    template <int COUNT> struct Decoder {
        uint32 words[divide_up(COUNT, 8)], factor_bits;
        Fields<COUNT, 16, 8> scale_codes;

        void load(const char* codes, const char* scales, uint32 column) {
            // Rows start on only 8 bytes in general, but on 32 in the GEMV, which alone loads 16 at once.
            load_words<COUNT / 2>(words, codes + column / 2);
            factor_bits = *(const uint32*)scales;
            scale_codes.load(scales + SCALE_HEADER_BYTES + column / BLOCK, 0);
        }

        float scale(int twin) const { return Fp8::code_value(scale_codes.words[0], twin) * decode<F32>(factor_bits); }

        float operator[](int index) const {
            return Mxfp4::small_value(words[index / 8], index % 8) * (16384.0f * scale(index / 16));
        }

        // A block has only eight magnitudes, so they are scaled and rounded once, and then looked up a byte at a time.
        template <DType DTYPE> uint32 pair(int index) const {
            const float unit = scale(index / 8);
            auto scaled = [&](float low, float high) { return encode_pair<DTYPE>(low * unit, high * unit); };
            const uint32 table[4] = {scaled(0, 0.5f), scaled(1, 1.5f), scaled(2, 3), scaled(4, 6)};
            // Four weights share this work. A permute ignores the sign, which is the highest bit of each nibble.
            const uint32 word = words[index / 4], half = index / 2 % 2;
            auto look_up = [&](uint32 bytes) {
                return __byte_perm(__byte_perm(table[0], table[1], bytes), __byte_perm(table[2], table[3], bytes),
                                   word >> 16 * half);
            };
            const uint32 signs = __byte_perm(word << 4, word, half ? 0x7362 : 0x5140) & 0x80808080;
            return __byte_perm(look_up(0x6420), look_up(0x7531) ^ signs, index % 2 ? 0x7362 : 0x5140);
        }
    };
};
