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
// Tuning is optional, and stays in the format's file: define `operator[]` or `pair` there, or set TWIN_DISTANCE.
#pragma once
#include "common/dtypes.cuh"
#include "ptx/loads.cuh"

constexpr int greatest_common_divisor(int left, int right) {
    return right == 0 ? left : greatest_common_divisor(right, left % right);
}

// The weights in a block, and the bytes of its codes and of its scales. The host checks them against the core's table.
// Codes start on 16 bytes, so each block of them starts on the largest power of two, up to 16, that divides its size.
template <int WEIGHTS, int CODES, int SCALES> struct BlockFormat {
    static constexpr int BLOCK = WEIGHTS, CODE_BYTES = CODES, SCALE_BYTES = SCALES;
    static constexpr bool QUANTIZED = SCALE_BYTES > 0;
    // Whether a row may start at any address and end within a block. The decoder then has `load_bytewise` too.
    static constexpr bool RAGGED_ROWS = false;
    // Where a byte has two codes, 16 bytes hold 16 adjacent weights and 16 more, their twins, this many columns on. If
    // this is set, the GEMV takes both from one load with a `Decoder<32>`, whose indices from 16 on are the twins.
    static constexpr int TWIN_DISTANCE = 0;

    // The bytes that the codes of `count` weights take.
    static constexpr int64 bytes_of(int64 count) {
        constexpr int DIVISOR = greatest_common_divisor(BLOCK, CODE_BYTES);
        return count / (BLOCK / DIVISOR) * (CODE_BYTES / DIVISOR);
    }
};

// Byte `index` of `word`. Under this exponent a byte is the last bits of a float, which is cheaper than a conversion.
inline float byte_value(uint32 word, int index) {
    return __uint_as_float(__byte_perm(word, 0x4b000000, 0x7440 + index)) - 8388608.0f;
}

// A byte below 128, plus 128. That saves the subtraction, since an excess so small can go into the weight's offset.
inline float byte_plus_128(uint32 word, int index) {
    return __uint_as_float(__byte_perm(word, 0x43000000, 0x7044 + index * 256));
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
//   codes(quad)                the codes of weights 4 * quad to 4 * quad + 3, an unsigned byte each
//   scale(twin), offset(twin)  of 16 weights
template <class Self> struct AffineDecoder : FloatDecoder<Self> {
    float operator[](int index) const {
        const Self& self = static_cast<const Self&>(*this);
        return fmaf(byte_value(self.codes(index / 4), index % 4), self.scale(index / 16), self.offset(index / 16));
    }
};
