// GGUF's Q8_0: signed bytes, with an f16 scale for each 32.
#pragma once
#include "formats/decoder.cuh"

struct Q8_0 : BlockFormat<32, 32, 2> {
    template <int COUNT> struct Decoder : FloatDecoder<Decoder<COUNT>> {
        uint32 words[COUNT / 4], scale_bits;

        void load(const char* codes, const char* scales, uint32 column) {
            load_words<COUNT>(words, codes + column);
            scale_bits = ((const uint16*)scales)[column / BLOCK];
        }

        float operator[](int index) const {
            return centered_byte_times(words[index / 4] ^ 0x80808080, index % 4, decode<F16>(scale_bits));
        }
    };
};
