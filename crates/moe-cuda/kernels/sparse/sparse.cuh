// What every sparse kernel uses: views of four axes, the pattern, and vectors of elements.
//
// The host sets three dtypes, OUT, FIRST and SECOND, for the output and the inputs; and BLOCK, which is 1 for CSR.
#pragma once
#include "common/matrix.cuh"
#include "settings.cuh"

// Values are [batch, entry, row, column], and dense tensors [batch, head, row, column]. Strides are in bytes.
struct Stack {
    char* data;
    int64 strides[4];
    // Whether rows are contiguous, and start and end at multiples of 16 bytes.
    int64 aligned;

    char* at(int64 batch, int64 matrix, int64 row, int64 column) const {
        return data + batch * strides[0] + matrix * strides[1] + row * strides[2] + column * strides[3];
    }
};

// `Index` of the contract. A line is a row of blocks: head * rows + row.
struct Index {
    const int *offsets, *columns, *lines, *longest_first;
    int heads, rows, entries, batches;
};

// COUNT adjacent elements, kept as they are stored. They must be aligned to their size, up to 16 bytes.
template <DType DTYPE, int COUNT = 1> struct Vector {
    static_assert(DTYPE == F32 || DTYPE == F16 || DTYPE == BF16);
    static constexpr int BYTES = COUNT * size_of(DTYPE), WORDS = divide_up(BYTES, 4);
    uint32 words[WORDS];

    static Vector load(const char* from) {
        Vector vector;
        if constexpr (BYTES == 2) vector.words[0] = *(const uint16*)from;
        else if constexpr (BYTES == 4) vector.words[0] = *(const uint32*)from;
        else if constexpr (BYTES == 8) {
            const uint2 bits = *(const uint2*)from;
            vector.words[0] = bits.x, vector.words[1] = bits.y;
        } else {
#pragma unroll
            for (int word = 0; word < WORDS; word += 4) {
                const uint4 bits = *(const uint4*)(from + 4 * word);
                vector.words[word] = bits.x, vector.words[word + 1] = bits.y, vector.words[word + 2] = bits.z,
                vector.words[word + 3] = bits.w;
            }
        }
        return vector;
    }

    float operator[](int index) const {
        return decode<DTYPE>(DTYPE == F32 ? words[index] : words[index / 2] >> index % 2 * 16);
    }

    static void store(char* to, const float* values) {
        auto word = [&](int index) -> uint32 {
            if constexpr (DTYPE == F32) return __float_as_uint(values[index]);
            else return encode_pair<DTYPE>(values[2 * index], COUNT > 1 ? values[2 * index + 1] : 0.0f);
        };
        if constexpr (BYTES == 2) *(uint16*)to = word(0);
        else if constexpr (BYTES == 4) *(uint32*)to = word(0);
        else if constexpr (BYTES == 8) *(uint2*)to = {word(0), word(1)};
        else {
#pragma unroll
            for (int first = 0; first < WORDS; first += 4) {
                *(uint4*)(to + 4 * first) = {word(first), word(first + 1), word(first + 2), word(first + 3)};
            }
        }
    }
};
