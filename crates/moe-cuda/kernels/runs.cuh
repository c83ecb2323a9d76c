// A run of adjacent weights or inputs: loaded as it is stored, and decoded when it is needed.
#pragma once
#include "prelude.cuh"

// The formats that follow the dtypes, in the order of `packing_code` in arguments.rs. `Packing` has their layouts.
enum Packing : int { FP8 = ANY + 1, MXFP4, Q8_0, Q4_K, Q6_K };

// The bytes that `count` elements of a row take, without their scales.
constexpr int64 bytes_of(int format, int64 count) {
    return format == MXFP4 || format == Q4_K ? count / 2 : format == Q6_K ? count / 16 * 13 : format < ANY ? count * size_of(format) : count;
}

// For weights that are read once: L2 gives up their lines first, and so keeps what others will need.
inline uint4 load_streaming(const char* from) {
#if ARCH >= 800
    uint4 four;
    asm volatile("{\n.reg .b64 policy;\ncreatepolicy.fractional.L2::evict_first.b64 policy, 1.0;\n"
                 "ld.global.L2::cache_hint.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4], policy;\n}"
                 : "=r"(four.x), "=r"(four.y), "=r"(four.z), "=r"(four.w) : "l"(from));
    return four;
#else
    return *(const uint4*)from;
#endif
}

// `from` is a multiple of BYTES, or of 16 if that is less.
template <int BYTES, bool ONCE = false, int WORDS> void load_words(uint32 (&words)[WORDS], const char* from) {
    if constexpr (BYTES == 2) words[0] = *(const uint16*)from;
    else if constexpr (BYTES == 4) words[0] = *(const uint32*)from;
    else if constexpr (BYTES == 8) {
        const uint2 two = *(const uint2*)from;
        words[0] = two.x, words[1] = two.y;
    } else {
#pragma unroll
        for (int word = 0; word < BYTES / 4; word += 4) {
            const uint4 four = ONCE ? load_streaming(from + 4 * word) : *(const uint4*)(from + 4 * word);
            words[word] = four.x, words[word + 1] = four.y, words[word + 2] = four.z, words[word + 3] = four.w;
        }
    }
}

// Under this exponent a byte is the last bits of a float, which is cheaper than a conversion.
inline float byte_value(uint32 word, int index, float zero) { return __uint_as_float(__byte_perm(word, 0x4b000000, 0x7440 + index)) - (8388608.0f + zero); }

// The same with an offset of only 128, for a byte below that. An offset so small can go into a multiply-add.
inline float plus_128(uint32 word, int index) { return __uint_as_float(__byte_perm(word, 0x43000000, 0x7044 + index * 256)); }

// Where a format has two codes in a byte, 16 bytes hold two runs of 16 elements. This far apart.
constexpr int twin_distance(int format) { return format == MXFP4 ? 16 : format == Q4_K ? 32 : format == Q6_K ? 64 : 0; }

// COUNT elements, 4, 8 or 16, from a column that is a multiple of COUNT. They share their scales in every format.
// A COUNT of 32 is a run of 16 and its twin.
template <int FORMAT, int COUNT> struct Run {
    static constexpr bool TWINNED = COUNT == 32;
    static constexpr int BYTES = FORMAT == MXFP4 || TWINNED ? COUNT / 2 : FORMAT < ANY ? COUNT * size_of(FORMAT) : COUNT;
    uint32 words[divide_up(BYTES, 4)], high[divide_up(BYTES, 4)], header[4];
    // Which 32 of a block of 256 they are in.
    int part;

    template <bool ONCE = false> void load(const char* row, const char* scales, uint32 column) {
        part = column / 32 % 8;
        if constexpr (FORMAT == Q4_K) {
            load_words<BYTES>(words, row + column / 64 * 32 + column % 32);
            load_words<16>(header, scales + column / 256 * 16);
        } else if constexpr (FORMAT == Q6_K) {
            const char* block = row + column / 256 * 208;
            load_words<BYTES>(words, block + part / 4 * 64 + column % 64);
            load_words<BYTES>(high, block + 128 + part / 4 * 32 + column % 32);
            header[0] = ((const uint16*)scales)[column / 256];
            // The factors of half a block.
            const uint2 factors = *(const uint2*)(block + 192 + part / 4 * 8);
            header[1] = factors.x, header[2] = factors.y, header[3] = column / 16 % 8;
        } else {
            load_words<BYTES, ONCE>(words, row + bytes_of(FORMAT, column));
            load_scale(scales, column);
        }
    }

    void load_scale(const char* scales, uint32 column) {
        if constexpr (FORMAT == FP8) header[0] = ((const uint32*)scales)[column / 128];
        if constexpr (FORMAT == MXFP4) header[0] = ((const uint8*)scales)[column / 32];
        if constexpr (FORMAT == Q8_0) header[0] = ((const uint16*)scales)[column / 32];
    }

    // FP8 alone may have rows of any length, at any address. Elements from `end` on are zero.
    void load_bytewise(const char* row, const char* scales, int column, int end) {
#pragma unroll
        for (int index = 0; index < COUNT; ++index) {
            const uint32 code = column + index < end ? (uint8)row[column + index] : 0;
            words[index / 4] = index % 4 == 0 ? code : words[index / 4] | code << index % 4 * 8;
        }
        load_scale(scales, column);
    }

    // Q4_K's factor of this part or its twin, or with `which` set the minimum.
    float field(int which, int twin) const {
        const uint32 whole = header[1 + which] & 0x3f3f3f3f, cut = (header[3] >> 4 * which & 0x0f0f0f0f) | (header[1 + which] >> 2 & 0x30303030);
        return decode<F16>(header[0] >> 16 * which) * byte_value(part < 4 ? whole : cut, part % 4 + twin, 0);
    }

    // Of Q4_K and Q6_K: the four low nibbles around an element, as bytes.
    uint32 nibbles(int index) const { return words[index / 4 % 4] >> (TWINNED ? index / 16 : part / (twin_distance(FORMAT) / 32) % 2) * 4 & 0x0f0f0f0f; }

    float operator[](int index) const {
        if constexpr (FORMAT == F32) return decode<F32>(words[index]);
        else if constexpr (FORMAT < ANY) return decode<FORMAT>(words[index / 2] >> index % 2 * 16);
        else if constexpr (FORMAT == FP8) return decode_e4m3(words[index / 4], index % 4) * decode<F32>(header[0]);
        else if constexpr (FORMAT == MXFP4) {
            // Moved under f16's exponent, a code is 2^14 too small. One word holds those that are four apart.
            const uint32 codes = words[index / 8] >> index % 4 * 4, halves = (codes & 0x00070007) << 9 | (codes & 0x00080008) << 12;
            return decode<F16>(halves >> index / 4 % 2 * 16) * (16384.0f * decode<F32>(max(header[0] << 23, 1u << 22)));
        } else if constexpr (FORMAT == Q8_0) {
            // The code plus 32896, which times the scale is exact.
            const float shifted = __uint_as_float(__byte_perm(words[index / 4] ^ 0x80808080, 0x47000000, 0x7404 + index % 4 * 16));
            return fmaf(shifted, decode<F16>(header[0]), -32896.0f * decode<F16>(header[0]));
        } else if constexpr (FORMAT == Q4_K) return fmaf(byte_value(nibbles(index), index % 4, 0), field(0, index / 16), -field(1, index / 16));
        else {
            const uint32 codes = nibbles(index) | (high[index / 4 % 4] >> part % 4 * 2 << (4 - index / 16 * 4) & 0x30303030);
            const float scale = decode<F16>(header[0]) * (signed char)__byte_perm(header[1], header[2], header[3] + index / 16 * 4);
            return fmaf(plus_128(codes, index % 4), scale, -160.0f * scale);
        }
    }

    // Elements `2 * index` and the next, in a 16-bit dtype.
    template <int DTYPE> uint32 pair(int index) const {
        if constexpr (FORMAT == DTYPE) return words[index];
        else if constexpr (FORMAT == MXFP4 && DTYPE == BF16) {
            // A byte's codes go to the two halves, and then under bf16's exponent, where they are 2^126 too small.
            uint32 codes;
            asm("prmt.b32 %0, %1, %2, %3;" : "=r"(codes) : "r"(words[index / 4] & 0x0f0f0f0f), "r"(words[index / 4] >> 4 & 0x0f0f0f0f), "r"(0x8480 + index % 4 * 0x101));
            return multiply_pairs(multiply_pairs(codes * 0x1040 & 0x81c081c0, 0x7e807e80), max(header[0] * 0x00800080, 0x00400040));
        } else if constexpr (FORMAT == Q4_K) {
            // Taking the offset off with the minimum costs 2^-17 of a step at most, which 16 bits do not show.
            const float factor = field(0, index / 8), offset = fmaf(-128, factor, -field(1, index / 8));
            auto value = [&](int at) { return fmaf(plus_128(nibbles(at), at % 4), factor, offset); };
            return encode_pair<DTYPE>(value(2 * index), value(2 * index + 1));
        } else return encode_pair<DTYPE>((*this)[2 * index], (*this)[2 * index + 1]);
    }

    // Of bf16.
    static uint32 multiply_pairs(uint32 left, uint32 right) {
        asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(left) : "r"(right), "r"(0x80008000));
        return left;
    }

    static float decode_e4m3(uint32 word, int index) {
        if constexpr (ARCH < 900) return decode<F8E4M3>(word >> index * 8);
        else {
            uint32 halves;
            asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"((uint16)(word >> index / 2 * 16)));
            return decode<F16>(halves >> index % 2 * 16);
        }
    }
};
