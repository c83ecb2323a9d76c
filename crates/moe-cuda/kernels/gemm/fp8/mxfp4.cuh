// MXFP4 weights as E4M3, for the FP8 tensor cores.
//
// Each 32 weights have a power of two. The largest power of several such blocks becomes their common factor, and a
// block's codes are looked up in a table that holds the eight magnitudes at its distance from the largest. That is
// exact up to EXACT_DISTANCE. Further blocks are rounded to multiples of 2^-15 of the largest power.
#pragma once
#include "common/dtypes.cuh"

// The nearest table has magnitudes of up to 6 * 2^HEADROOM.
constexpr int HEADROOM = 6, EXACT_DISTANCE = 14, MX_BLOCK = 32;

// For a block whose exponent is `distance` below the largest.
inline uint2 magnitudes_at(uint32 distance) {
    const float unit = __uint_as_float(127 + HEADROOM - min(distance, 127u) << 23);
    auto pair = [&](float first, float second) { return encode_pair<F8E4M3>(first * unit, second * unit); };
    return {pair(0, 0.5f) | pair(1, 1.5f) << 16, pair(2, 3) | pair(4, 6) << 16};
}

inline float common_factor(uint32 largest_exponent) {
    return decode<F32>(max(largest_exponent << 23, 1u << 22)) * (1.0f / (1 << HEADROOM));
}

// Four of the eight E2M1 `codes`: those of the low or the high `half`.
inline uint32 look_up(uint2 table, uint32 codes, int half) {
    // In C++ the compiler would mask each half apart.
    uint32 selectors, magnitudes;
    asm("and.b32 %0, %1, 0x77777777;" : "=r"(selectors) : "r"(codes));
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(magnitudes) : "r"(table.x), "r"(table.y), "r"(selectors >> 16 * half));
    return magnitudes | (__byte_perm(codes << 4, codes, 0x5140 + 0x2222 * half) & 0x80808080);
}
