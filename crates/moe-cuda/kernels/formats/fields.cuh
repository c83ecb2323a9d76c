// Bit fields that lie in the order of their weights.
#pragma once
#include "formats/decoder.cuh"

// Of an array with WIDTH bits for each SHARED_BY weights, lowest bits first, the fields of COUNT adjacent weights.
// The array starts on a multiple of ALIGNMENT, or of the bytes that those fields take if that is less.
template <int COUNT, int SHARED_BY, int WIDTH, int ALIGNMENT = 16> struct Fields {
    static constexpr int BITS = divide_up(COUNT, SHARED_BY) * WIDTH;
    uint32 words[divide_up(BITS, 32)], shift;

    // `position` is the first weight's place in the array.
    void load(const char* array, uint32 position) {
        const uint32 first_bit = position / SHARED_BY * WIDTH;
        load_in_pieces<divide_up(BITS, 8), ALIGNMENT>(words, array + first_bit / 8);
        shift = BITS < 8 ? first_bit % 8 : 0;
    }

    // The field of weight `index`.
    uint32 operator[](int index) const {
        const int bit = index / SHARED_BY * WIDTH;
        return words[bit / 32] >> shift >> bit % 32 & (~0u >> (32 - WIDTH));
    }
};

// Of 32 codes in 16 bytes, with the first 16 in the low nibbles, those of COUNT adjacent weights.
template <int COUNT, int ALIGNMENT = 16> struct SplitNibbles {
    static constexpr int BYTES = COUNT == 32 ? 16 : COUNT;
    uint32 words[BYTES / 4], shift;

    void load(const char* bytes, uint32 column) {
        load_in_pieces<BYTES, ALIGNMENT>(words, bytes + (COUNT < 16 ? column % 16 : 0));
        shift = COUNT == 32 ? 0 : column / 16 % 2 * 4;
    }

    // Those of weights 4 * quad to 4 * quad + 3, a byte each.
    uint32 codes(int quad) const { return words[quad % 4] >> shift >> quad / 4 * 4 & 0x0f0f0f0f; }
};
