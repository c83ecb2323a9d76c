// The element types, and their conversions to and from f32.
#pragma once
#include "common/prelude.cuh"

// DType::Any, which follows them, stands for a dtype that is known only at run time.
constexpr DType F32 = DType::F32, F16 = DType::F16, BF16 = DType::BF16, F8E4M3 = DType::F8E4M3, F8E5M2 = DType::F8E5M2;
constexpr DType U8 = DType::U8, I16 = DType::I16, I32 = DType::I32, I64 = DType::I64;

// A choice at run time tests for all but the last of the dtypes that the core allows there, to save a branch. So a new
// dtype must not compile until each such choice knows it or cannot meet it.
static_assert((int)DType::Any == 9,
              "add the new dtype to size_of, common/matrix.cuh, Packet<DType::Any> and gemm/epilogue.cuh");

constexpr int size_of(DType dtype) {
    return dtype == I64 ? 8 : dtype == F32 || dtype == I32 ? 4 : dtype == F16 || dtype == BF16 || dtype == I16 ? 2 : 1;
}

// The low bits of `bits`, as a float.
template <DType DTYPE> float decode(uint32 bits) {
    if constexpr (DTYPE == F32) return __uint_as_float(bits);
    else if constexpr (DTYPE == BF16) return __uint_as_float(bits << 16);
    else if constexpr (DTYPE == F8E5M2) return decode<F16>(bits << 8);
    else if constexpr (DTYPE == F8E4M3) {
        // Moved under f16's exponent, the value is 2^8 too small, subnormals included.
        uint32 magnitude = bits & 0x7f;
        return 256.0f * decode<F16>(magnitude == 0x7f ? 0x7e00 : (bits & 0x80) << 8 | magnitude << 7);
    } else {
        static_assert(DTYPE == F16, "this dtype has no conversion to f32");
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((uint16)bits));
        return value;
    }
}

// Drops the low `DROPPED` bits, rounding to nearest even.
template <int DROPPED> uint32 round_bits(uint32 bits) {
    return (bits + (1u << (DROPPED - 1)) - 1 + (bits >> DROPPED & 1)) >> DROPPED;
}

// Rounds to nearest even without the conversion instructions of newer cards. FP8 saturates.
template <DType DTYPE> uint32 encode_portably(float value) {
    if constexpr (DTYPE == BF16) return value != value ? 0x7fff : round_bits<16>(__float_as_uint(value));
    else if constexpr (DTYPE == F16) {
        uint16 bits;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
        return bits;
    } else {
        static_assert(DTYPE == F8E4M3 || DTYPE == F8E5M2, "this dtype has no conversion from f32");
        constexpr int MANTISSA = DTYPE == F8E4M3 ? 3 : 2, BIAS = DTYPE == F8E4M3 ? 7 : 15;
        if (value != value) return 0x7f;
        float magnitude = fminf(fabsf(value), DTYPE == F8E4M3 ? 448.0f : 57344.0f);
        uint32 subnormal = __float2uint_rn(magnitude * (1 << (BIAS - 1 + MANTISSA)));
        uint32 normal = round_bits<23 - MANTISSA>(__float_as_uint(magnitude)) - ((127 - BIAS) << MANTISSA);
        return (__float_as_uint(value) >> 24 & 0x80) | (subnormal <= 1 << MANTISSA ? subnormal : normal);
    }
}

// Two values of a 16-bit or 8-bit type, side by side in the low bits.
template <DType DTYPE> uint32 encode_pair(float low, float high) {
    uint32 word;
    uint16 half_word;
    if constexpr (ARCH >= 800 && DTYPE == BF16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    else if constexpr (ARCH >= 800 && DTYPE == F16)
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    else if constexpr (ARCH >= 900 && DTYPE == F8E4M3) {
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(half_word) : "f"(high), "f"(low));
        word = half_word;
    } else if constexpr (ARCH >= 900 && DTYPE == F8E5M2) {
        asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(half_word) : "f"(high), "f"(low));
        word = half_word;
    } else word = encode_portably<DTYPE>(low) | encode_portably<DTYPE>(high) << 8 * size_of(DTYPE);
    return word;
}
