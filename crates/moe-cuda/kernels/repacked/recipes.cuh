// How each format is repacked. A recipe has the name of its `Packing`, and is derived from `Recipe`.
//
// Weights that share a scale are a group. A group's own bits are its field, and those that several steps of a row share
// are their header. A recipe takes all three from a block of the `Packed` format, given a weight's index in it:
//
//   code(block, index), field(block, index), header(block)
//
// and `factors(header, field)` says what they mean.
#pragma once
#include "repacked/codes.cuh"

// What a weight is made of, besides its code and a scale.
enum class Scaling {
    // Nothing, and the scale is a power of two.
    PowerOfTwo,
    // (code - ZERO) * scale
    Symmetric,
    // (code - shift) * scale, where the shift is an integer.
    ZeroPoint,
    // code * scale + shift
    Offset,
};

struct Factors {
    float scale, shift = 0;
};

struct PackedBlock {
    const uint8 *codes, *scales, *row_scales;
};

// `count` bits from bit `first` of `bytes` on, which lie within one byte or are whole bytes.
inline uint32 bits_at(const uint8* bytes, int first, int count) {
    if (count < 8) return bytes[first / 8] >> first % 8 & (1 << count) - 1;
    uint32 bits = 0;
    for (int byte = 0; byte < count / 8; ++byte) bits |= bytes[first / 8 + byte] << 8 * byte;
    return bits;
}

// By default codes are in order, a field is a block's scales, and there is no header.
template <class CodeKind, Scaling KIND, int WEIGHTS, int BITS> struct Recipe {
    using Codes = CodeKind;
    static constexpr Scaling SCALING = KIND;
    static constexpr int GROUP = WEIGHTS, FIELD_BITS = BITS, HEADER_BYTES = 0, HEADER_STEPS = 1, ZERO = 0;

    static uint32 code(PackedBlock block, int index) { return bits_at(block.codes, index * Codes::BITS, Codes::BITS); }
    static uint32 field(PackedBlock block, int) { return bits_at(block.scales, 0, FIELD_BITS); }
    static uint32 header(PackedBlock block) { return bits_at(block.scales, 0, 32); }
};

namespace recipes {

struct Mxfp4 : Recipe<E2m1Codes, Scaling::PowerOfTwo, 32, 8> {
    static Factors factors(uint32, uint32 field) { return {__uint_as_float(max(field << 23, 1u << 22))}; }
};

// Each header repeats the row's factor.
struct Nvfp4 : Recipe<E2m1Codes, Scaling::Symmetric, 16, 8> {
    static constexpr int HEADER_BYTES = 4, HEADER_STEPS = 8;

    static uint32 header(PackedBlock block) { return bits_at(block.row_scales, 0, 32); }
    static Factors factors(uint32 header, uint32 field) {
        return {decode<F32>(header) * E4m3Codes::value(E4m3Codes::pair(field, 0, 0), 0)};
    }
};

// Each row has its own copy of a scale that 128 rows share.
struct Fp8 : Recipe<E4m3Codes, Scaling::Symmetric, 128, 0> {
    static constexpr int HEADER_BYTES = 4, HEADER_STEPS = 2;

    static Factors factors(uint32 header, uint32) { return {decode<F32>(header)}; }
};

template <int BITS, int GROUP>
struct WithZeroPoint : Recipe<IntegerCodes<BITS>, Scaling::ZeroPoint, GROUP, GROUP == 32 ? 32 : 0> {
    static constexpr int HEADER_BYTES = GROUP == 32 ? 0 : 4, HEADER_STEPS = divide_up(GROUP, 64);

    static Factors factors(uint32 header, uint32 field) {
        const uint32 both = GROUP == 32 ? field : header;
        return {decode<F32>(both & ~0xff), (float)(both & 0xff)};
    }
};
using Int4 = WithZeroPoint<4, 128>;
using Int4G32 = WithZeroPoint<4, 32>;
using Int8 = WithZeroPoint<8, 128>;
using Int8G32 = WithZeroPoint<8, 32>;

// GGUF's 32 codes in 16 bytes, with the first half in the low nibbles. A word of fifth bits may come before them.
template <int BITS> uint32 split_code(const uint8* codes, int index) {
    if constexpr (BITS == 5) return bits_at(codes, index, 1) << 4 | split_code<4>(codes + 4, index);
    else return bits_at(codes + index % 16, index / 16 * 4, 4);
}

template <class Codes, int MIDDLE> struct WithF16Scale : Recipe<Codes, Scaling::Symmetric, 32, 16> {
    static constexpr int ZERO = MIDDLE;

    static uint32 code(PackedBlock block, int index) {
        if constexpr (Codes::BITS == 8) return block.codes[index] ^ 0x80;
        else return split_code<Codes::BITS>(block.codes, index);
    }
    static Factors factors(uint32, uint32 field) { return {decode<F16>(field)}; }
};
using Q4_0 = WithF16Scale<IntegerCodes<4>, 8>;
using Q5_0 = WithF16Scale<IntegerCodes<5>, 16>;
using Q8_0 = WithF16Scale<IntegerCodes<8>, 128>;
using Iq4Nl = WithF16Scale<Iq4Codes, 128>;

template <int BITS> struct WithF16Offset : Recipe<IntegerCodes<BITS>, Scaling::Offset, 32, 32> {
    static uint32 code(PackedBlock block, int index) { return split_code<BITS>(block.codes, index); }
    static Factors factors(uint32, uint32 field) { return {decode<F16>(field), decode<F16>(field >> 16)}; }
};
using Q4_1 = WithF16Offset<4>;
using Q5_1 = WithF16Offset<5>;

// A field is a scale and a minimum of 6 bits, and the header has their units.
template <int BITS> struct WithSixBitFields : Recipe<IntegerCodes<BITS>, Scaling::Offset, 32, 12> {
    static constexpr int HEADER_BYTES = 4, HEADER_STEPS = 4;

    static uint32 code(PackedBlock block, int index) {
        const uint32 low = bits_at(block.codes + (BITS - 4) * 32 + index / 64 * 32 + index % 32, index / 32 % 2 * 4, 4);
        return BITS == 4 ? low : bits_at(block.codes + index % 32, index / 32, 1) << 4 | low;
    }
    static uint32 field(PackedBlock block, int index) {
        const uint8* bytes = block.scales + 4 + index / 32 % 4;
        auto six_bits = [&](int which) {
            return index < 128 ? bytes[4 * which] % 64 : bits_at(bytes + 8, 4 * which, 4) | bytes[4 * which] / 64 << 4;
        };
        return six_bits(0) | six_bits(1) << 6;
    }
    static Factors factors(uint32 header, uint32 field) {
        return {decode<F16>(header) * (float)(field % 64), -decode<F16>(header >> 16) * (float)(field / 64)};
    }
};
using Q4K = WithSixBitFields<4>;
using Q5K = WithSixBitFields<5>;

// Each 128 weights have 32 bytes, and each 32 of them take two bits of every byte.
inline uint32 bit_pair(const uint8* bytes, int index) {
    return bits_at(bytes + index / 128 * 32 + index % 32, index / 32 % 4 * 2, 2);
}

// A field is a scale and a minimum of 4 bits, and the header has their units.
struct Q2K : Recipe<IntegerCodes<2>, Scaling::Offset, 16, 8> {
    static constexpr int HEADER_BYTES = 4, HEADER_STEPS = 4;

    static uint32 code(PackedBlock block, int index) { return bit_pair(block.codes + 16, index); }
    static uint32 field(PackedBlock block, int index) { return block.codes[index / 16]; }
    static Factors factors(uint32 header, uint32 field) {
        return {decode<F16>(header) * (float)(field % 16), -decode<F16>(header >> 16) * (float)(field / 16)};
    }
};

// A field is a scale plus 32, and the header is its unit.
struct Q3K : Recipe<IntegerCodes<3>, Scaling::Symmetric, 16, 6> {
    static constexpr int HEADER_BYTES = 2, HEADER_STEPS = 4, ZERO = 4;

    static uint32 code(PackedBlock block, int index) {
        return bits_at(block.codes + index % 32, index / 32, 1) << 2 | bit_pair(block.codes + 32, index);
    }
    static uint32 field(PackedBlock block, int index) {
        const uint32 high = bits_at(block.codes + 104 + index / 16 % 4, index / 64 * 2, 2);
        return high << 4 | bits_at(block.codes + 96 + index / 16 % 8, index / 128 * 4, 4);
    }
    static uint32 header(PackedBlock block) { return bits_at(block.scales, 0, 16); }
    static Factors factors(uint32 header, uint32 field) { return {decode<F16>(header) * (float)((int)field - 32)}; }
};

// A field is a signed byte, and the header is its unit.
template <class Codes, int GROUP, int MIDDLE> struct WithByteFields : Recipe<Codes, Scaling::Symmetric, GROUP, 8> {
    static constexpr int HEADER_BYTES = 2, HEADER_STEPS = 4, ZERO = MIDDLE;

    static uint32 header(PackedBlock block) { return bits_at(block.scales, 0, 16); }
    static Factors factors(uint32 header, uint32 field) { return {decode<F16>(header) * (signed char)field}; }
};

struct Q6K : WithByteFields<IntegerCodes<6>, 16, 32> {
    static uint32 code(PackedBlock block, int index) {
        const uint32 low = bits_at(block.codes + index / 128 * 64 + index % 64, index / 64 % 2 * 4, 4);
        return bit_pair(block.codes + 128, index) << 4 | low;
    }
    static uint32 field(PackedBlock block, int index) { return block.codes[192 + index / 16]; }
};

struct Iq4Xs : WithByteFields<Iq4Codes, 32, 128> {
    static uint32 code(PackedBlock block, int index) {
        return split_code<4>(block.codes + index / 32 * 16, index % 32);
    }
    static uint32 field(PackedBlock block, int index) {
        const uint32 high = bits_at(block.scales + 2, index / 32 * 2, 2);
        return (uint8)((high << 4 | bits_at(block.scales + 4, index / 32 * 4, 4)) - 32);
    }
};

} // namespace recipes
