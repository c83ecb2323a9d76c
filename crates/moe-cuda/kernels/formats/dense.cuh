// Values that are not quantised, as a format without scales. The GEMV reads its tokens in this way too.
#pragma once
#include "formats/decoder.cuh"

template <DType DTYPE> struct Dense : BlockFormat<1, size_of(DTYPE), 0> {
    template <int COUNT> struct Decoder {
        static_assert(DTYPE == F32 || DTYPE == F16 || DTYPE == BF16);
        static constexpr int BYTES = COUNT * size_of(DTYPE);
        uint32 words[BYTES / 4];

        // Weights are read once, so they stream. Tokens should stay in L2.
        template <bool STREAMING = true> void load(const char* row, const char*, uint32 column) {
            load_words<BYTES, STREAMING>(words, row + Dense::bytes_of(column));
        }

        float operator[](int index) const {
            return decode<DTYPE>(DTYPE == F32 ? words[index] : words[index / 2] >> index % 2 * 16);
        }

        template <DType WANTED> uint32 pair(int index) const {
            static_assert(WANTED == DTYPE, "the tensor cores take two operands of one dtype");
            return words[index];
        }
    };
};
