// What every sparse kernel uses: views of four axes, the pattern, and runs of elements.
//
// The host defines three dtypes, OUT, FIRST and SECOND, for the output and the inputs; and BLOCK, which is 1 for CSR.
#pragma once
#include "prelude.cuh"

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
template <int DTYPE, int COUNT = 1> struct Run {
    static constexpr int BYTES = COUNT * size_of(DTYPE), WORDS = divide_up(BYTES, 4);
    uint32 words[WORDS];

    static Run load(const char* from) {
        Run run;
        if constexpr (BYTES == 1) run.words[0] = *(const uint8*)from;
        else if constexpr (BYTES == 2) run.words[0] = *(const uint16*)from;
        else if constexpr (BYTES == 4) run.words[0] = *(const uint32*)from;
        else if constexpr (BYTES == 8) {
            const uint2 bits = *(const uint2*)from;
            run.words[0] = bits.x, run.words[1] = bits.y;
        } else {
#pragma unroll
            for (int word = 0; word < WORDS; word += 4) {
                const uint4 bits = *(const uint4*)(from + 4 * word);
                run.words[word] = bits.x, run.words[word + 1] = bits.y, run.words[word + 2] = bits.z, run.words[word + 3] = bits.w;
            }
        }
        return run;
    }

    float operator[](int index) const { return decode<DTYPE>(DTYPE == F32 ? words[index] : words[index / 2] >> index % 2 * 16); }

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
            for (int first = 0; first < WORDS; first += 4) *(uint4*)(to + 4 * first) = {word(first), word(first + 1), word(first + 2), word(first + 3)};
        }
    }
};
