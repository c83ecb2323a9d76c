// The kinds of codes in repacked weights. A thread has 16 pairs of codes in a step of a panel, in BITS words. They are
// stored so that a shift and a mask make two 16-bit floats of a pair. Those are too small by a power of two, and mostly
// subnormal. A kind has:
//
//   place(words, number, half, code)   stores one code of pair `number`
//   word_of(number)                    the word in which a pair starts. If STRADDLES, it may end in the next.
//   pair(word, next, number)           the two floats
//   value(pair, half)                  one of them as f32, 2^VALUE_EXPONENT too small
//
// If IS_BF16, a pair can be read as bf16 values that are 2^BF16_EXPONENT too small. A pair with an odd number is
// 2^ODD_EXPONENT times as large as one with an even number.
#pragma once
#include "common/dtypes.cuh"

// Unsigned integers. The low halves of the words are one stream of bits, and the high halves another. Up to 255, the
// value of a 16-bit float is proportional to its bits.
template <int WIDTH> struct IntegerCodes {
    static constexpr int BITS = WIDTH, VALUE_EXPONENT = 24, BF16_EXPONENT = 133;
    static constexpr bool IS_BF16 = true, STRADDLES = 16 % BITS != 0;
    // The high nibble of a byte stays where it is, which saves a shift.
    static constexpr int ODD_EXPONENT = BITS == 4 ? 4 : 0;

    static void place(uint32* words, int number, int half, uint32 code) {
        const uint32 bits = code << number * BITS % 16;
        words[word_of(number)] |= bits % 0x10000 << 16 * half;
        if (number * BITS % 16 + BITS > 16) words[word_of(number) + 1] |= bits >> 16 << 16 * half;
    }
    static int word_of(uint32 number) { return number * BITS / 16; }
    static uint32 pair(uint32 word, uint32 next, uint32 number) {
        constexpr uint32 MASK = (1 << BITS) - 1;
        const uint32 first = number * BITS % 16, here = MASK & 0xffff >> first;
        if constexpr (BITS == 4) return word >> (first & 8) & MASK * 0x10001 << (first & 4);
        else if constexpr (!STRADDLES) return word >> first & MASK * 0x10001;
        else return (word >> first & here * 0x10001) | (next << (16 - first) & (MASK - here) * 0x10001);
    }
    static float value(uint32 pair, int half) { return decode<F16>(pair >> 16 * half); }
};

// Indices into IQ4's codebook, in order. A pair is the entries plus 128, as 8-bit integers.
struct Iq4Codes {
    static constexpr int BITS = 4, VALUE_EXPONENT = 24, BF16_EXPONENT = 133, ODD_EXPONENT = 0;
    static constexpr bool IS_BF16 = true, STRADDLES = false;

    static void place(uint32* words, int number, int half, uint32 code) {
        words[word_of(number)] |= code << number % 4 * 8 + half * 4;
    }
    static int word_of(uint32 number) { return number / 4; }
    static uint32 pair(uint32 word, uint32, uint32 number) {
        // The first eight entries are negative and the others positive. A permute looks up the magnitudes of either
        // kind, and gives zero for an index whose top bit is set.
        auto magnitudes = [&](uint32 low, uint32 high, uint32 indices) {
            // The dot product is a shift that the multipliers do, which have less work.
            return permute_bytes(in_register(low), high, number & 2 ? __dp2a_lo(indices, 0x100u, 0u) : indices);
        };
        const uint32 four = 0x80808080 - magnitudes(0x4153687f, 0x0a162331, word) +
                            magnitudes(0x26190d01, 0x71594535, word ^ 0x88888888);
        return permute_bytes(four, 0, 0x4140 + number % 2 * 0x0202);
    }
    static float value(uint32 pair, int half) { return IntegerCodes<8>::value(pair, half); }
};

// E2M1. A sign and three bits at their distance in bf16 cannot tile a word, so every fourth pair is in two pieces.
struct E2m1Codes {
    static constexpr int BITS = 4, VALUE_EXPONENT = 0, BF16_EXPONENT = 126, ODD_EXPONENT = 0;
    static constexpr bool IS_BF16 = true, STRADDLES = false;

    static void place(uint32* words, int number, int half, uint32 code) {
        const uint32 bits = ((code & 8) << 12 | (code & 7) << 6) << 16 * half;
        words[word_of(number)] |= number % 4 == 3 ? (bits & 0x81808180) | (bits & 0x00400040) << 8
                                                  : __funnelshift_r(bits, bits, rotation(number));
    }
    static int word_of(uint32 number) { return number / 4; }
    static uint32 pair(uint32 word, uint32, uint32 number) {
        if (number % 4 == 3) return (word & 0x81808180) | (word >> 8 & 0x00400040);
        // Where a plain shift will do, the compiler can give it to the multipliers, which have less to do.
        return (number % 4 == 2 ? __funnelshift_l(word, word, rotation(2)) : word << rotation(number)) & 0x81c081c0;
    }
    static float value(uint32 pair, int half) {
        return __uint_as_float(half ? pair & 0xffff0000 : pair << 16) * 0x1p126f;
    }

    static int rotation(uint32 number) { return number % 4 == 0 ? 6 : number % 4 == 1 ? 2 : 12; }
};

// E4M3, in order. The conversion instruction gives f16, and keeps NaN.
struct E4m3Codes {
    static constexpr int BITS = 8, VALUE_EXPONENT = 0, ODD_EXPONENT = 0;
    static constexpr bool IS_BF16 = false, STRADDLES = false;

    static void place(uint32* words, int number, int half, uint32 code) {
        words[word_of(number)] |= code << number % 2 * 16 + half * 8;
    }
    static int word_of(uint32 number) { return number / 2; }
    static uint32 pair(uint32 word, uint32, uint32 number) {
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(word) : "h"((uint16)(word >> number % 2 * 16)));
        return word;
    }
    static float value(uint32 pair, int half) { return decode<F16>(pair >> 16 * half); }
};

inline float power_of_two(int exponent) { return __int_as_float(127 + exponent << 23); }
