// Strided matrices, and access to elements whose dtype is known only at run time.
#pragma once
#include "common/dtypes.cuh"

// Strides are in bytes. A null `data` is an absent argument.
struct Matrix {
    char* data;
    int64 row_stride, column_stride;
    DType dtype;
    // Whether rows are contiguous and start at multiples of 16 bytes.
    int aligned;

    char* at(int64 row, int64 column) const { return data + row * row_stride + column * column_stride; }
};

inline float load_16_bits(const char* address, DType dtype) {
    const uint16 bits = *(const uint16*)address;
    return dtype == F16 ? decode<F16>(bits) : decode<BF16>(bits);
}

// Of f32, f16 or bf16.
inline float load_wide(const char* address, DType dtype) {
    return dtype == F32 ? *(const float*)address : load_16_bits(address, dtype);
}

// The same without a branch, so that several can be in flight at once.
inline float load_wide_unconditionally(const char* address, DType dtype) {
    const uint32 low = *(const uint16*)address, high = *(const uint16*)(address + (dtype == F32 ? 2 : 0));
    return dtype == F16 ? decode<F16>(low) : decode<F32>(high << 16 | (dtype == F32 ? low : 0));
}

inline float load_float(const char* address, DType dtype) {
    if (dtype == F32) return *(const float*)address;
    if (size_of(dtype) == 2) return load_16_bits(address, dtype);
    return dtype == F8E4M3 ? decode<F8E4M3>(*(const uint8*)address) : decode<F8E5M2>(*(const uint8*)address);
}

inline float load_float(const Matrix& matrix, int64 row, int64 column) {
    return load_float(matrix.at(row, column), matrix.dtype);
}

inline void store_float(char* address, DType dtype, float value) {
    switch (dtype) {
        case F32: *(float*)address = value; break;
        case F16: *(uint16*)address = encode_pair<F16>(value, 0); break;
        case BF16: *(uint16*)address = encode_pair<BF16>(value, 0); break;
        case F8E4M3: *(uint8*)address = encode_pair<F8E4M3>(value, 0); break;
        // F8E5M2: the core stores floats in no other dtype.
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
