// What a format of weights must provide, and the parts that formats share. GEMM and GEMV are generic over it.
//
// A format is one file here, named as in the core's table. It defines a struct with the name of its `Packing`, derived
// from `BlockFormat`, with a member template `Decoder<COUNT>`. That holds COUNT adjacent weights of a row in registers,
// as they are stored. COUNT is 4, 8 or 16 and divides their first column, so they share a scale. A decoder has:
//
//   load(codes, scales, column)   reads them, given the starts of the row's codes and scales
//   operator[](index)             one weight, as f32
//   pair<DTYPE>(index)            weights 2 * index and the next, in a 16-bit dtype, for the tensor cores
//
// Loading is apart from decoding so that a kernel can compute while its loads are in flight. A decoder derived from
// `AffineDecoder` gets the last two from its integer codes, scale and offset.
//
// If the core's table gives a format a codebook, the host defines its bytes as the array of words CODEBOOK. One of more
// than 16 bytes is defined as codebook.cuh says.
//
// Tuning is optional, and stays in the format's file: define `operator[]` or `pair` there, or set TWIN_DISTANCE.
#pragma once
#include "common/dtypes.cuh"
#include "ptx/loads.cuh"

constexpr int greatest_common_divisor(int left, int right) {
    return right == 0 ? left : greatest_common_divisor(right, left % right);
}

// The weights in a block, and the bytes of its codes and of its scales. The host checks them against the core's table.
template <int WEIGHTS, int CODES, int SCALES> struct BlockFormat {
    static constexpr int BLOCK = WEIGHTS, CODE_BYTES = CODES, SCALE_BYTES = SCALES;
    // The bytes in a row of scales before those of its first block.
    static constexpr int SCALE_HEADER_BYTES = 0;
    // Codes start on 16 bytes, so each block of them starts on a multiple of this.
    static constexpr int ALIGNMENT = greatest_common_divisor(CODE_BYTES, 16);
    static constexpr bool QUANTIZED = SCALE_BYTES > 0;
    // Whether a row may start at any address and end within a block. The decoder then has `load_bytewise` too.
    static constexpr bool RAGGED_ROWS = false;
    // If this is set, the GEMV uses a `Decoder<32>`, which shares its loads between 16 adjacent weights and 16 more,
    // their twins, this many columns on. Indices from 16 on are the twins. The GEMV's rows are a multiple of 64 long.
    static constexpr int TWIN_DISTANCE = 0;
    // Whether the GEMV has the registers to load one step's decoders while it decodes those of the step before.
    static constexpr bool FITS_TWICE = true;

    // The rows whose bytes are mixed, as in repacked/format.cuh.
    static constexpr int INTERLEAVED_ROWS = 1;

    // A kernel that defines CODEBOOK_IN_SHARED calls this with all its threads, and synchronises before it decodes.
    static void prepare_block() {}

    // The bytes that the codes of `count` weights take.
    static constexpr int64 bytes_of(int64 count) {
        constexpr int DIVISOR = greatest_common_divisor(BLOCK, CODE_BYTES);
        return count / (BLOCK / DIVISOR) * (CODE_BYTES / DIVISOR);
    }

    // The codes and the scales of the block that has `column`, given those of its row.
    static const char* block_codes(const char* row, uint32 column) { return row + (uint64)(column / BLOCK) * CODES; }
    static const char* block_scales(const char* row, uint32 column) { return row + column / BLOCK * SCALES; }
    // Those scales, if they fit in a word.
    static uint32 load_scales(const char* row, uint32 column) {
        static_assert(SCALES <= 4);
        uint32 word[1];
        load_words<SCALES>(word, block_scales(row, column));
        return word[0];
    }
};

// Byte `index` of `word`. Under this exponent a byte is the last bits of a float, which is cheaper than a conversion.
inline float byte_value(uint32 word, int index) {
    return __uint_as_float(__byte_perm(word, 0x4b000000, 0x7440 + index)) - 8388608.0f;
}

// A byte below 128, plus 128. That saves the subtraction, since an excess so small can go into the weight's offset.
// The constant comes first because a permute has room for only one, and the compiler would keep reloading the selector.
inline float byte_plus_128(uint32 word, int index) {
    return __uint_as_float(__byte_perm(0x43000000, word, 0x3400 + index * 256));
}

// (A byte less 128) times `scale`. The float here is the byte plus 32768, which takes one instruction less than
// `byte_value`. The result is exact if the scale's product with 257 is.
inline float centered_byte_times(uint32 word, int index, float scale) {
    return fmaf(__uint_as_float(__byte_perm(0x47000000, word, 0x3040 + index * 16)), scale, -32896.0f * scale);
}

// Moves bit `from` of each byte to bit `to`, and clears the others.
inline uint32 move_bits(uint32 word, uint32 from, uint32 to) {
    return __funnelshift_r(word, word, from - to) & 0x01010101 << to;
}

// Gives `pair` to a decoder that has `operator[]`.
template <class Self> struct FloatDecoder {
    template <DType DTYPE> uint32 pair(int index) const {
        const Self& self = static_cast<const Self&>(*this);
        return encode_pair<DTYPE>(self[2 * index], self[2 * index + 1]);
    }
};

// A weight is code * scale + offset. `Self` has these, where `twin` is 0 unless COUNT is 32:
//
//   codes(quad)                the codes of weights 4 * quad to 4 * quad + 3, a byte below 128 each
//   scale(twin), offset(twin)  of 16 weights
template <class Self> struct AffineDecoder {
    float operator[](int index) const {
        const Self& self = static_cast<const Self&>(*this);
        return fmaf(byte_value(self.codes(index / 4), index % 4), self.scale(index / 16), self.offset(index / 16));
    }

    template <DType DTYPE> uint32 pair(int index) const {
        const Self& self = static_cast<const Self&>(*this);
        // Taking the 128 off with the offset costs 2^-17 of a step at most, which 16 bits do not show.
        const float scale = self.scale(index / 8), shift = fmaf(-128, scale, self.offset(index / 8));
        auto value = [&](int at) { return fmaf(byte_plus_128(self.codes(at / 4), at % 4), scale, shift); };
        return encode_pair<DTYPE>(value(2 * index), value(2 * index + 1));
    }
};
