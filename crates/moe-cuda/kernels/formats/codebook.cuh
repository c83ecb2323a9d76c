// What the formats below 4 bits share whose codes are indices into a codebook, each of whose entries has several
// weights.
//
// Lanes read different entries, which constant memory would serve one by one. So the codebook is in global memory, and
// is read through the read-only cache. It is looked up while decoding, so that loading never waits for the indices.
#pragma once
#include "formats/fields.cuh"

// A persistent kernel can define CODEBOOK_IN_SHARED, since a copy in shared memory serves scattered reads faster still.
#ifdef CODEBOOK_IN_SHARED
__shared__ __align__(16) uint32 shared_codebook[sizeof(CODEBOOK) / 4];

template <int WORDS> uint2 look_up(uint32 entry) {
    if constexpr (WORDS == 1) return {shared_codebook[entry], 0};
    else return ((const uint2*)shared_codebook)[entry];
}
#else
template <int WORDS> uint2 look_up(uint32 entry) { return load_entry<WORDS>(CODEBOOK, entry); }
#endif

// Blocks of 256, of which the GEMV takes 32 adjacent weights at once.
template <int CODES, int SCALES = 2> struct CodebookFormat : BlockFormat<256, CODES, SCALES> {
    static constexpr int TWIN_DISTANCE = 16;

#ifdef CODEBOOK_IN_SHARED
    static void prepare_block() {
        for (int index = threadIdx.x; index < sizeof(CODEBOOK) / 16; index += blockDim.x) {
            ((uint4*)shared_codebook)[index] = ((const uint4*)CODEBOOK)[index];
        }
    }
#endif
};

// `Self` has `entry(index)`, which is the codebook's entry of WIDTH values that has weight `index`.
template <class Self, int COUNT, int WIDTH> struct CodebookDecoder {
    // The first weight's place in its block.
    uint32 position;

    const Self& self() const { return static_cast<const Self&>(*this); }

    // Which 8 of their 32 weights have weight `index`.
    uint32 octet(int index) const { return (COUNT < 32 ? position / 8 % 4 : 0) + index / 8; }
    // The first weight's place among its 8.
    uint32 skipped() const { return COUNT < 8 ? position % 8 : 0; }

    // The codebook's values for weights 4 * quad to 4 * quad + 3, a signed byte each.
    uint32 values(int quad) const {
        const uint32 entry = self().entry(4 * quad);
        if constexpr (WIDTH == 4) return look_up<1>(entry).x;
        else if constexpr (COUNT == 4) return look_up<1>(2 * entry + skipped() / 4).x;
        else {
            const uint2 eight = look_up<2>(entry);
            return quad % 2 ? eight.y : eight.x;
        }
    }
};

// For a codebook of magnitudes. `Self` also has these:
//
//   signs(index)   of the 8 weights that have weight `index`, in the low bits of a number below 2^15
//   scale(twin)    of 16 weights
template <class Self, int COUNT, int WIDTH> struct SignedDecoder : CodebookDecoder<Self, COUNT, WIDTH> {
    float magnitude(int index) const {
        const float scale = this->self().scale(index / 16);
        return fmaf(byte_plus_128(this->values(index / 4), index % 4), scale, -128 * scale);
    }

    uint32 own_signs(int index) const { return this->self().signs(index) >> this->skipped(); }

    float operator[](int index) const {
        return __uint_as_float(__float_as_uint(magnitude(index)) ^ (own_signs(index) << (31 - index % 8) & 0x80000000));
    }

    template <DType DTYPE> uint32 pair(int index) const {
        // The product is two copies of the signs, which put those of this pair at bits 15 and 31.
        const uint32 signs = own_signs(2 * index) * (0x40008000u >> index % 4 * 2) & 0x80008000;
        return encode_pair<DTYPE>(magnitude(2 * index), magnitude(2 * index + 1)) ^ signs;
    }
};

// Eight signs from the low seven `bits`. The last makes the number of negative weights even.
inline uint32 with_parity(uint32 bits) { return (bits & 0x7f) + 128 * __popc(bits & 0x7f); }

// These formats store the odd number 2 * field + 1 as `field`.
inline float odd_number(uint32 field) { return fmaf(__uint_as_float(0x4b000000 | field), 2, -16777215.0f); }
