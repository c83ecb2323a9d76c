// GGUF's Q4_0: 4-bit codes less 8, with an f16 scale for each 32. Q4_1, Q5_0 and Q5_1 are variations of it.
#pragma once
#include "formats/fields.cuh"

// With 5 BITS, a block starts with a word of fifth bits, one for each weight. With HAS_MINIMUM, the codes are unsigned,
// and an f16 offset follows the scale.
template <int BITS, bool HAS_MINIMUM> struct SmallBlocks : BlockFormat<32, 4 * BITS, HAS_MINIMUM ? 4 : 2> {
    static constexpr int TWIN_DISTANCE = 16;

    template <int COUNT> struct Decoder : AffineDecoder<Decoder<COUNT>> {
        SplitNibbles<COUNT, SmallBlocks::ALIGNMENT> nibbles;
        Fields<COUNT, 4, 4> fifth_bits;
        uint32 scale_bits;

        void load(const char* codes, const char* scales, uint32 column) {
            const char* block = SmallBlocks::block_codes(codes, column);
            if constexpr (BITS == 5) fifth_bits.load(block, COUNT == 32 ? 0 : column % 32);
            nibbles.load(block + (BITS == 5 ? 4 : 0), column);
            scale_bits = SmallBlocks::load_scales(scales, column);
        }

        uint32 codes(int quad) const {
            if constexpr (BITS == 4) return nibbles.codes(quad);
            // The product has bit i of the four at bit 4 of byte i. Its terms do not overlap, so nothing carries.
            else return nibbles.codes(quad) | (fifth_bits[4 * quad] * 0x02040810 & 0x10101010);
        }
        float scale(int) const { return decode<F16>(scale_bits); }
        float offset(int) const { return HAS_MINIMUM ? decode<F16>(scale_bits >> 16) : -(1 << (BITS - 1)) * scale(0); }
    };
};

struct Q4_0 : SmallBlocks<4, false> {};
