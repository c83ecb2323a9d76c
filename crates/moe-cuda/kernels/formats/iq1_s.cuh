// GGUF's IQ1_S: an 11-bit index for each 8 weights, a 3-bit scale and a shift for each 32, and one f16 factor.
//
// A block's codes are the indices' low bytes, and then 16 bits for each 32 weights: three high bits for each index, the
// scale, and the sign of the shift.
#pragma once
#include "formats/codebook.cuh"

// For a codebook of -1, 0 and 1, whose values are shifted up or down by an eighth. Its levels count eighths: those
// shifted up, and from rank 4 on those shifted down. `Self` has `shifts_down(index)` instead of signs.
template <class Self, int COUNT> struct TernaryDecoder : CodebookDecoder<Self, COUNT, 8, -7, 1, 9, 9, -9, -1, 7> {
    uint32 ranks(int quad) const {
        const uint32 entry = Codebook<8>::look_up(this->self().entry(4 * quad));
        return (this->self().shifts_down(4 * quad) ? entry | 0x44444444 : entry) >> 16 * this->half_of(quad);
    }
    uint32 signs(int) const { return 0; }
};

struct Iq1S : CodebookFormat<8, 48> {
    template <int COUNT> struct Decoder : TernaryDecoder<Decoder<COUNT>, COUNT> {
        Fields<COUNT, 8, 8> low;
        Fields<COUNT, 32, 16> high;
        uint32 factor_bits;

        void load(const char* codes, const char* scales, uint32 column) {
            const char* block = block_codes(codes, column);
            const uint32 position = this->position = column % BLOCK;
            low.load(block, position);
            high.load(block + 32, position);
            factor_bits = load_scales(scales, column);
        }

        uint32 entry(int index) const { return low[index] | (high[0] >> 3 * this->octet(index) & 7) << 8; }
        bool shifts_down(int) const { return high[0] & 0x8000; }
        float scale(int) const { return decode<F16>(factor_bits) * odd_multiple(0.125f, high[0] >> 12 & 7); }
    };
};
