// A run of adjacent weights or inputs: loaded as it is stored, and decoded when it is needed.
#pragma once
#include "prelude.cuh"

// The formats that follow the dtypes, in the order of `packing_code` in arguments.rs. `Packing` has their layouts.
enum Packing : int { FP8 = ANY + 1, MXFP4, Q8_0, Q4_K, Q6_K };

// The bytes that `count` elements of a row take, without their scales.
constexpr int64 bytes_of(int format, int64 count) {
    return format == MXFP4 || format == Q4_K ? count / 2 : format == Q6_K ? count / 16 * 13 : format < ANY ? count * size_of(format) : count;
}

// `from` is a multiple of BYTES, or of 16 if that is less.
template <int BYTES, int WORDS> void load_words(uint32 (&words)[WORDS], const char* from) {
    if constexpr (BYTES == 2) words[0] = *(const uint16*)from;
    else if constexpr (BYTES == 4) words[0] = *(const uint32*)from;
    else if constexpr (BYTES == 8) {
        const uint2 two = *(const uint2*)from;
        words[0] = two.x, words[1] = two.y;
    } else {
#pragma unroll
        for (int word = 0; word < BYTES / 4; word += 4) {
            const uint4 four = *(const uint4*)(from + 4 * word);
            words[word] = four.x, words[word + 1] = four.y, words[word + 2] = four.z, words[word + 3] = four.w;
        }
    }
}

// Under this exponent a byte is the last bits of a float, which is cheaper than a conversion.
inline float byte_value(uint32 word, int index, float zero) { return __uint_as_float(__byte_perm(word, 0x4b000000, 0x7440 + index)) - (8388608.0f + zero); }

// COUNT elements, 4, 8 or 16, from a column that is a multiple of COUNT. They share their scales in every format.
template <int FORMAT, int COUNT> struct Run {
    static constexpr int BYTES = FORMAT == MXFP4 ? COUNT / 2 : FORMAT < ANY ? COUNT * size_of(FORMAT) : COUNT;
    uint32 words[divide_up(BYTES, 4)], high[COUNT / 4], header[4];
    // Which 32 of a block of 256 they are in.
    int part;

    void load(const char* row, const char* scales, uint32 column) {
        part = column / 32 % 8;
        if constexpr (FORMAT == Q4_K) {
            load_words<BYTES>(words, row + column / 64 * 32 + column % 32);
            load_words<16>(header, scales + column / 256 * 16);
        } else if constexpr (FORMAT == Q6_K) {
            const char* block = row + column / 256 * 208;
            load_words<BYTES>(words, block + part / 4 * 64 + column % 64);
            load_words<BYTES>(high, block + 128 + part / 4 * 32 + column % 32);
            header[0] = ((const uint16*)scales)[column / 256], header[1] = ((const signed char*)block)[192 + column / 16 % 16];
        } else {
            load_words<BYTES>(words, row + bytes_of(FORMAT, column));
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

    // Q4_K's factor of this part, or with `which` set its minimum.
    float field(int which) const {
        const uint32 whole = header[1 + which] & 0x3f3f3f3f, cut = (header[3] >> 4 * which & 0x0f0f0f0f) | (header[1 + which] >> 2 & 0x30303030);
        return decode<F16>(header[0] >> 16 * which) * byte_value(part < 4 ? whole : cut, part % 4, 0);
    }

    float operator[](int index) const {
        if constexpr (FORMAT == F32) return decode<F32>(words[index]);
        else if constexpr (FORMAT < ANY) return decode<FORMAT>(words[index / 2] >> index % 2 * 16);
        else if constexpr (FORMAT == FP8) return decode_e4m3(words[index / 4], index % 4) * decode<F32>(header[0]);
        else if constexpr (FORMAT == MXFP4) {
            // Moved under f16's exponent, a code is 2^14 too small. One word holds those that are four apart.
            const uint32 codes = words[index / 8] >> index % 4 * 4, halves = (codes & 0x00070007) << 9 | (codes & 0x00080008) << 12;
            return decode<F16>(halves >> index / 4 % 2 * 16) * (16384.0f * decode<F32>(max(header[0] << 23, 1u << 22)));
        } else if constexpr (FORMAT == Q8_0) return byte_value(words[index / 4] ^ 0x80808080, index % 4, 128) * decode<F16>(header[0]);
        else if constexpr (FORMAT == Q4_K) return fmaf(byte_value(words[index / 4] >> part % 2 * 4 & 0x0f0f0f0f, index % 4, 0), field(0), -field(1));
        else {
            const uint32 codes = (words[index / 4] >> part / 2 % 2 * 4 & 0x0f0f0f0f) | (high[index / 4] >> part % 4 * 2 & 0x03030303) << 4;
            return byte_value(codes, index % 4, 32) * (decode<F16>(header[0]) * (int)header[1]);
        }
    }

    // Elements `2 * index` and the next, in a 16-bit dtype.
    template <int DTYPE> uint32 pair(int index) const {
        if constexpr (FORMAT == DTYPE) return words[index];
        else return encode_pair<DTYPE>((*this)[2 * index], (*this)[2 * index + 1]);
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
