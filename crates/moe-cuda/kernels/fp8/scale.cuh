// How values that share a scale become E4M3 codes. The scale brings their largest magnitude to 448, and infinity
// becomes NaN, since E4M3 has no infinity and a saturated code would hide it.
#pragma once
#include "common/matrix.cuh"

constexpr int FP8_BLOCK = 128;
constexpr float LARGEST_CODE = 448, SMALLEST_SCALE = 0x1p-126f;

inline float finite_magnitude(float value) { return fabsf(value) < infinity() ? fabsf(value) : 0; }

// Over the whole warp. Magnitudes have the order of their bits.
inline float warp_largest(float magnitude) { return __uint_as_float(warp_max(__float_as_uint(magnitude))); }

// The reference's codes, bit for bit, given the largest finite magnitude.
struct ExactScale {
    float value, inverse;

    explicit ExactScale(float largest) : value(fmaxf(largest / LARGEST_CODE, SMALLEST_SCALE)), inverse(1 / value) {}

    // That of another `lane`.
    ExactScale of_lane(int lane) const {
        ExactScale other = *this;
        other.value = __shfl_sync(ALL_LANES, value, lane), other.inverse = __shfl_sync(ALL_LANES, inverse, lane);
        return other;
    }

    // One step of Newton's method makes the product a correctly rounded quotient. It also turns infinity into NaN.
    float divide(float dividend) const {
        const float estimate = dividend * inverse;
        return fmaf(-fmaf(estimate, value, -dividend), inverse, estimate);
    }
};

// For values that are not exact anyway. An infinite magnitude gives an inverse of zero, and so a NaN code.
struct FastScale {
    float value, inverse;

    explicit FastScale(float largest) : value(fmaxf(largest * (1 / LARGEST_CODE), SMALLEST_SCALE)) {
        asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(value));
    }

    float divide(float dividend) const { return dividend * inverse; }
};

template <class Scale> uint32 two_codes(const Scale& scale, float first, float second) {
    return encode_pair<F8E4M3>(scale.divide(first), scale.divide(second));
}

template <class Scale> uint32 four_codes(const Scale& scale, const float* values) {
    return two_codes(scale, values[0], values[1]) | two_codes(scale, values[2], values[3]) << 16;
}

// From a `column` that is a multiple of four, as far as they are within `columns`.
inline void store_four_codes(const Matrix& out, int64 row, int column, int columns, uint32 codes) {
    char* to = out.at(row, column);
    if (out.aligned && column + 4 <= columns) *(uint32*)to = codes;
    else {
#pragma unroll 1
        for (int index = 0; index < min(columns - column, 4); ++index)
            to[index * out.column_stride] = codes >> 8 * index;
    }
}

// The same for rows that MXFP4 will multiply, which are padded with zeros to whole blocks. Within a block, each of a
// quad's lanes then meets 32 adjacent inputs on the tensor cores, and those share their power of two.
inline void store_interleaved(const Matrix& out, int64 row, uint32 column, int columns, uint32 codes) {
    const uint32 word = column % FP8_BLOCK / 4, first = column - 4 * word;
    if (first >= columns) return;
    ((uint32*)(out.at(row, 0) + first))[word % 8 * 4 + word / 8] = column < columns ? codes : 0;
}
