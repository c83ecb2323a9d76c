// GGUF's Q5_K: Q4_K with a fifth bit.
//
// A block's codes start with 32 bytes, in which each sub-block has one bit of every byte.
#pragma once
#include "formats/q4_k.cuh"

struct Q5K : BlockFormat<256, 160, 16> {
    static constexpr int TWIN_DISTANCE = Q4K::TWIN_DISTANCE;
    static constexpr bool FITS_TWICE = false;

    template <int COUNT> struct Decoder : AffineDecoder<Decoder<COUNT>> {
        static constexpr int BYTES = Q4K::Decoder<COUNT>::BYTES;
        Q4K::Decoder<COUNT> low;
        uint32 high[BYTES / 4];

        void load(const char* codes, const char* scales, uint32 column) {
            const char* block = block_codes(codes, column);
            load_words<BYTES>(high, block + column % 32);
            low.load(block + 32, block_scales(scales, column), column % BLOCK);
        }

        uint32 codes(int quad) const {
            return low.codes(quad) | move_bits(high[quad % 4], low.sub_block + quad / 4, 4);
        }
        float scale(int twin) const { return low.scale(twin); }
        float offset(int twin) const { return low.offset(twin); }
    };
};
