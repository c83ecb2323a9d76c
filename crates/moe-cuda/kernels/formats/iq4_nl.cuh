// GGUF's IQ4_NL: 4-bit indices into a codebook of 16 signed bytes, with an f16 scale for each 32.
#pragma once
#include "formats/fields.cuh"

// Gives the weights to a decoder that has `scale()`. The codebook stays in registers, where permutes look it up.
template <class Self, int COUNT> struct NonlinearDecoder : FloatDecoder<Self> {
    SplitNibbles<COUNT> nibbles;

    float operator[](int index) const {
        // Two bytes of codes are looked up at once, which gives two weights and their twins.
        const uint32 codes = nibbles.words[index % 16 / 4] >> nibbles.shift >> index / 2 % 2 * 16;
        auto of_eight = [&](int word) {
            return __byte_perm(CODEBOOK[word] ^ 0x80808080, CODEBOOK[word + 1] ^ 0x80808080, codes);
        };
        const uint32 values = __byte_perm(of_eight(0), of_eight(2), (codes >> 1 & 0x4444) | 0x3210);
        return centered_byte_times(values, index % 2 * 2 + index / 16, static_cast<const Self&>(*this).scale());
    }
};

struct Iq4Nl : BlockFormat<32, 16, 2> {
    static constexpr int TWIN_DISTANCE = 16;

    template <int COUNT> struct Decoder : NonlinearDecoder<Decoder<COUNT>, COUNT> {
        uint32 scale_bits;

        void load(const char* codes, const char* scales, uint32 column) {
            this->nibbles.load(block_codes(codes, column), column);
            scale_bits = load_scales(scales, column);
        }

        float scale() const { return decode<F16>(scale_bits); }
    };
};
