// What the formats below 4 bits share whose codes are indices into a codebook, each of whose entries has several
// weights.
//
// Such a codebook has at most eight distinct values, its levels. The host writes each value as a nibble, its rank among
// them, and nibbles are what a byte permute selects with. So a decoder scales and rounds only the levels, and permutes
// copy them to the weights.
//
// Lanes read different entries, which constant memory would serve one by one. So the codebook is in global memory, and
// is read through the read-only cache. It is looked up while decoding, so that loading never waits for the indices.
#pragma once
#include "formats/fields.cuh"

// Of entries with WIDTH values.
template <int WIDTH> struct Codebook {
    using Entry = Conditional<WIDTH == 8, uint32, uint16>;

    static uint32 read(uint32 index) { return __ldg((const Entry*)CODEBOOK + index); }

    // A persistent kernel can define CODEBOOK_IN_SHARED, since a copy in shared memory serves scattered reads faster
    // still.
#ifdef CODEBOOK_IN_SHARED
    static constexpr int ENTRIES = sizeof(CODEBOOK) / sizeof(Entry);

    static uint32* copy() {
        __shared__ uint32 entries[ENTRIES];
        return entries;
    }
    static void prepare_block() {
        for (int index = threadIdx.x; index < ENTRIES; index += blockDim.x) copy()[index] = read(index);
    }
    static uint32 look_up(uint32 index) {
        return load_unchanging((uint32)__cvta_generic_to_shared(copy()) + 4 * index);
    }
#else
    static void prepare_block() {}
    static uint32 look_up(uint32 index) { return read(index); }
#endif
};

// Blocks of 256, of which the GEMV takes 32 adjacent weights at once.
template <int WIDTH, int CODES, int SCALES = 2> struct CodebookFormat : BlockFormat<256, CODES, SCALES> {
    static constexpr int TWIN_DISTANCE = 16;

    static void prepare_block() { Codebook<WIDTH>::prepare_block(); }
};

// A weight is one of the LEVELS, times a scale, with a sign. `Self` has these:
//
//   entry(index)   the number of the codebook's entry that has weight `index`
//   signs(quad)    of weights 4 * quad to 4 * quad + 3, in the top bits of four bytes
//   scale(twin)    of 16 weights
template <class Self, int COUNT, int WIDTH, int... LEVELS> struct CodebookDecoder {
    // The first weight's place in its block.
    uint32 position;

    const Self& self() const { return static_cast<const Self&>(*this); }

    // Which 8 of their 32 weights have weight `index`, and which half of its 8 a `quad` is.
    uint32 octet(int index) const { return (COUNT < 32 ? position / 8 % 4 : 0) + index / 8; }
    uint32 half_of(int quad) const { return COUNT < 8 ? position / 4 % 2 : quad % 2; }

    // The ranks of a quad's levels, in the low four nibbles.
    uint32 ranks(int quad) const {
        return Codebook<WIDTH>::look_up(self().entry(4 * quad)) >> (WIDTH == 8 ? 16 * half_of(quad) : 0);
    }

    // From the 8 signs of the quad's octet, in the low bits.
    uint32 spread(uint32 bits, int quad) const {
        return (bits & 0xf << 4 * half_of(quad)) * (0x10204080 >> 4 * half_of(quad));
    }
    // From 7 of them. The last makes the number of negative weights even.
    uint32 spread_with_parity(uint32 bits, int quad) const {
        const uint32 seven = bits & 0x7f;
        return half_of(quad) == 0 ? seven * 0x10204080 : seven * 0x01020408 + (__popc(seven) << 31);
    }

    static constexpr int level(int rank) {
        constexpr int ALL[8] = {LEVELS...};
        return ALL[rank];
    }

    float operator[](int index) const {
        // Plus 64, every level is a byte below 128.
        auto four = [](int first) {
            return level(first) + (level(first + 1) + (level(first + 2) + level(first + 3) * 256) * 256) * 256 +
                   0x40404040;
        };
        const uint32 bytes = permute_bytes(four(0), four(4), self().ranks(index / 4));
        const float scale = self().scale(index / 16),
                    value = fmaf(byte_plus_128(bytes, index % 4), scale, -192 * scale);
        return __uint_as_float(__float_as_uint(value) ^ (self().signs(index / 4) << 24 - index % 4 * 8 & 0x80000000));
    }

    template <DType DTYPE> uint32 pair(int index) const {
        const float scale = self().scale(index / 8);
        auto weight = [&](int rank) { return rank < sizeof...(LEVELS) ? level(rank) * scale : 0; };
        // One byte of each of the quad's weights.
        auto bytes = [&](int byte) {
            auto four = [&](int first) {
                if (first >= sizeof...(LEVELS)) return 0u;
                return permute_bytes(encode_pair<DTYPE>(weight(first), weight(first + 1)),
                                     encode_pair<DTYPE>(weight(first + 2), weight(first + 3)), 0x6420 + byte * 0x1111);
            };
            return permute_bytes(four(0), four(4), self().ranks(index / 2));
        };
        return permute_bytes(bytes(0), bytes(1) ^ (self().signs(index / 2) & 0x80808080), index % 2 ? 0x7362 : 0x5140);
    }
};

template <class Self, int COUNT> using Iq2Decoder = CodebookDecoder<Self, COUNT, 8, 8, 25, 43>;

// These formats store a scale of 2 * field + 1 units as `field`.
inline float odd_multiple(float unit, uint32 field) { return fmaf((float)field, 2 * unit, unit); }
