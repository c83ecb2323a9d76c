// GGUF's IQ1_M: an 11-bit index and a shift for each 8 weights, a 3-bit scale for each 16, and one f16 factor.
//
// A block's codes are the indices' low bytes, and then a nibble for each with its high bits and the sign of its shift.
// Its scales are 16 bits for each 64 weights: four scales, and a nibble of the factor.
#pragma once
#include "formats/iq1_s.cuh"

struct Iq1M : CodebookFormat<8, 48, 8> {
    template <int COUNT> struct Decoder : TernaryDecoder<Decoder<COUNT>, COUNT> {
        Fields<COUNT, 8, 8> low;
        Fields<COUNT, 8, 4> high;
        uint32 header[2];

        void load(const char* codes, const char* scales, uint32 column) {
            const char* block = block_codes(codes, column);
            const uint32 position = this->position = column % BLOCK;
            low.load(block, position);
            high.load(block + 32, position);
            load_words<8>(header, block_scales(scales, column));
        }

        uint32 entry(int index) const { return low[index] | (high[index] & 7) << 8; }
        bool shifts_down(int index) const { return high[index] & 8; }
        float scale(int twin) const {
            const uint32 nibbles = (header[0] >> 12 & 0x000f000f) | (header[1] >> 4 & 0x0f000f00);
            const uint32 word = this->position < 128 ? header[0] : header[1];
            const uint32 fields = word >> (this->position / 64 % 2 * 16 + this->position / 16 % 4 * 3);
            return decode<F16>(nibbles | nibbles >> 12) * odd_multiple(0.125f, fields >> 3 * twin & 7);
        }
    };
};
