// What every kernel uses: strided matrices, element conversions and warp helpers.
// NVRTC has no standard headers, so conversions are inline PTX.
//
// The host defines ARCH, the newest architecture whose instructions may be used (750, 800, ...), and HAS_WGMMA.
#pragma once

using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned;
using uint64 = unsigned long long;
using int64 = long long;

// The order of `dtype_code` in arguments.rs. ANY stands for a dtype known only at run time.
enum DType : int { F32, F16, BF16, F8E4M3, F8E5M2, U8, I16, I32, I64, ANY };

constexpr int size_of(int dtype) {
    return dtype == I64 ? 8 : dtype == F32 || dtype == I32 ? 4 : dtype == F16 || dtype == BF16 || dtype == I16 ? 2 : 1;
}

// Strides are in bytes. A null `data` is an absent argument.
struct Matrix {
    char* data;
    int64 row_stride, column_stride;
    int dtype;
    // Whether rows are contiguous and start at multiples of 16 bytes.
    int aligned;

    char* at(int64 row, int64 column) const { return data + row * row_stride + column * column_stride; }
};

constexpr uint32 ALL_LANES = 0xffffffffu;

inline int lane_index() { return threadIdx.x % 32; }
inline int64 thread_in_grid() { return (int64)blockIdx.x * blockDim.x + threadIdx.x; }
inline int64 threads_in_grid() { return (int64)gridDim.x * blockDim.x; }
inline int64 warp_in_grid() { return (int64)blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32; }
inline int64 warps_in_grid() { return (int64)gridDim.x * (blockDim.x / 32); }
constexpr int divide_up(int value, int divisor) { return (value + divisor - 1) / divisor; }
inline float infinity() { return __int_as_float(0x7f800000); }

// A kernel may start while the one before it drains, so each must call this before it touches global memory.
inline void wait_for_earlier_kernels() {
#if ARCH >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

inline void prefetch(const char* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Over each LANES adjacent lanes. The whole warp calls them together.
template <int LANES = 32, class T> T warp_sum(T value) {
    for (int offset = LANES / 2; offset > 0; offset /= 2) value += __shfl_xor_sync(ALL_LANES, value, offset);
    return value;
}

template <int LANES = 32> uint32 warp_max(uint32 value) {
#if ARCH >= 800
    if constexpr (LANES == 32) return __reduce_max_sync(ALL_LANES, value);
#endif
    for (int offset = LANES / 2; offset > 0; offset /= 2) value = max(value, __shfl_xor_sync(ALL_LANES, value, offset));
    return value;
}

template <class T> T warp_inclusive_sum(T value) {
    for (int offset = 1; offset < 32; offset *= 2) {
        T below = __shfl_up_sync(ALL_LANES, value, offset);
        if (lane_index() >= offset) value += below;
    }
    return value;
}

// The low bits of `bits`, as a float.
template <int DTYPE> float decode(uint32 bits) {
    if constexpr (DTYPE == F32) return __uint_as_float(bits);
    else if constexpr (DTYPE == BF16) return __uint_as_float(bits << 16);
    else if constexpr (DTYPE == F8E5M2) return decode<F16>(bits << 8);
    else if constexpr (DTYPE == F8E4M3) {
        // Moved under f16's exponent, the value is 2^8 too small, subnormals included.
        uint32 magnitude = bits & 0x7f;
        return 256.0f * decode<F16>(magnitude == 0x7f ? 0x7e00 : (bits & 0x80) << 8 | magnitude << 7);
    } else {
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
template <int DTYPE> uint32 encode_portably(float value) {
    if constexpr (DTYPE == BF16) return value != value ? 0x7fff : round_bits<16>(__float_as_uint(value));
    else if constexpr (DTYPE == F16) {
        uint16 bits;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
        return bits;
    } else {
        constexpr int MANTISSA = DTYPE == F8E4M3 ? 3 : 2, BIAS = DTYPE == F8E4M3 ? 7 : 15;
        if (value != value) return 0x7f;
        float magnitude = fminf(fabsf(value), DTYPE == F8E4M3 ? 448.0f : 57344.0f);
        uint32 subnormal = __float2uint_rn(magnitude * (1 << (BIAS - 1 + MANTISSA)));
        uint32 normal = round_bits<23 - MANTISSA>(__float_as_uint(magnitude)) - ((127 - BIAS) << MANTISSA);
        return (__float_as_uint(value) >> 24 & 0x80) | (subnormal <= 1 << MANTISSA ? subnormal : normal);
    }
}

// Two values of a 16-bit or 8-bit type, side by side in the low bits.
template <int DTYPE> uint32 encode_pair(float low, float high) {
    uint32 word;
    uint16 half_word;
    if constexpr (ARCH >= 800 && DTYPE == BF16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    else if constexpr (ARCH >= 800 && DTYPE == F16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
    else if constexpr (ARCH >= 900 && DTYPE == F8E4M3) {
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(half_word) : "f"(high), "f"(low));
        word = half_word;
    } else if constexpr (ARCH >= 900 && DTYPE == F8E5M2) {
        asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(half_word) : "f"(high), "f"(low));
        word = half_word;
    } else word = encode_portably<DTYPE>(low) | encode_portably<DTYPE>(high) << 8 * size_of(DTYPE);
    return word;
}

inline float load_16_bits(const char* address, int dtype) {
    const uint16 bits = *(const uint16*)address;
    return dtype == F16 ? decode<F16>(bits) : decode<BF16>(bits);
}

inline float load_wide(const char* address, int dtype) { return dtype == F32 ? *(const float*)address : load_16_bits(address, dtype); }

inline float load_float(const char* address, int dtype) {
    if (dtype == F32) return *(const float*)address;
    if (size_of(dtype) == 2) return load_16_bits(address, dtype);
    return dtype == F8E4M3 ? decode<F8E4M3>(*(const uint8*)address) : decode<F8E5M2>(*(const uint8*)address);
}

inline float load_float(const Matrix& matrix, int64 row, int64 column) {
    return load_float(matrix.at(row, column), matrix.dtype);
}

inline void store_float(char* address, int dtype, float value) {
    switch (dtype) {
        case F32: *(float*)address = value; break;
        case F16: *(uint16*)address = encode_pair<F16>(value, 0); break;
        case BF16: *(uint16*)address = encode_pair<BF16>(value, 0); break;
        case F8E4M3: *(uint8*)address = encode_pair<F8E4M3>(value, 0); break;
        default: *(uint8*)address = encode_pair<F8E5M2>(value, 0);
    }
}

// Floats give their bits, which `store_integer` puts back.
inline int64 load_integer(const Matrix& matrix, int64 row, int64 column) {
    const char* address = matrix.at(row, column);
    const int size = size_of(matrix.dtype);
    if (size == 4) return *(const int*)address;
    if (size == 8) return *(const int64*)address;
    return size == 2 ? *(const short*)address : *(const uint8*)address;
}

inline void store_integer(const Matrix& matrix, int64 row, int64 column, int64 value) {
    char* address = matrix.at(row, column);
    const int size = size_of(matrix.dtype);
    if (size == 4) *(int*)address = value;
    else if (size == 8) *(int64*)address = value;
    else if (size == 2) *(short*)address = value;
    else *(uint8*)address = value;
}

inline float sigmoid(float value) { return 1.0f / (1.0f + expf(-value)); }

// Of `value * scale`. Good to about 2 + that many f32 ulps, which is far finer than 16-bit results need.
inline float fast_exp(float value, float scale = 1) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(value * fminf(scale * 1.4426950408889634f, 3.40282347e38f)));
    return power;
}

inline float fast_sigmoid(float value) {
    float result;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1.0f + fast_exp(-value)));
    return result;
}
