// The device layouts of quantised weights, and their decoders. README.md has the layout in full.
//
// A format is a kind of codes with a kind of scales. Codes are stored so that a rotation and a mask make a pair of bf16
// values out of them. Those are tiny, and mostly subnormal, and one multiplication by the scale brings them up.
#pragma once
#include "ptx.cuh"

// A warpgroup multiplies a panel of weight rows, a step of inputs at a time. A wgmma takes one slice of a step.
constexpr int PANEL_ROWS = 128, STEP = 64, SLICES = 4;

// A scale that undid all of a code's smallness would overflow. So decoded weights stay 2^HEADROOM too small, and the
// epilogue multiplies by RESTORE.
constexpr int HEADROOM = 32;
constexpr float RESTORE = 0x1p32f;

// Codes. `pair(words, index)` is register `index` of a fragment, and `place` is its inverse for a code in the low half.

// E2M1, decoded 2^126 too small. Its sign and three other bits cannot tile a word, so one pair is in two pieces.
struct E2m1Codes {
    static constexpr int WORDS = 1, SMALLNESS = 126;

    static DEVICE uint32 pair(const uint32* words, int index) {
        const uint32 word = words[0];
        if (index == 3) return mask_and_set<0x00400040>(word >> 8, word & 0x81808180);
        return (index == 0 ? word << 6 : index == 1 ? word << 2 : rotate_left(word, 12)) & 0x81c081c0;
    }
    static DEVICE void place(uint32* words, int index, int half, uint32 code) {
        const uint32 bits = ((code & 8) << 12 | (code & 7) << 6) << 16 * half;
        if (index == 3) words[0] |= (bits & 0x81808180) | (bits & 0x00400040) << 8;
        else words[0] |= rotate_left(bits, 32 - (index == 0 ? 6 : index == 1 ? 2 : 12));
    }
};

// Integers from 0 to 15, stored as the sign and magnitude of their distance from 7.5. The mask sets the half.
// So no subtraction is needed, and the offset that is left to add is small enough to round to bf16.
struct Int4Codes {
    static constexpr int WORDS = 1, SMALLNESS = 129;
    static constexpr float MIDDLE = 7.5f;

    static DEVICE uint32 pair(const uint32* words, int index) { return mask_and_set<0x80708070>(rotate_left(words[0], 4 * index), 0x00080008); }
    static DEVICE void place(uint32* words, int index, int half, uint32 code) {
        words[0] |= rotate_left((code < 8 ? 0x8000 | (7 - code) << 4 : (code - 8) << 4) << 16 * half, 32 - 4 * index);
    }
};

// The same for integers from 0 to 255. The magnitude reaches the exponent's lowest bit, where bf16 is still linear.
struct Int8Codes {
    static constexpr int WORDS = 2, SMALLNESS = 132;
    static constexpr float MIDDLE = 127.5f;

    static DEVICE uint32 pair(const uint32* words, int index) {
        const uint32 word = words[index / 2];
        if (index % 2 == 0) return mask_and_set<0x80fe80fe>(word, 0x00010001);
        return mask_and_set<0x80008000>(word << 15, mask_and_set<0x00fe00fe>(word >> 7, 0x00010001));
    }
    static DEVICE void place(uint32* words, int index, int half, uint32 code) {
        const uint32 sign = code < 128, magnitude = sign ? 127 - code : code - 128;
        words[index / 2] |= (index % 2 == 0 ? sign << 15 | magnitude << 1 : sign | magnitude << 8) << 16 * half;
    }
};

// Scales. A panel has STEP_BYTES of them in each step, and a header before every HEADER_STEPS steps.
// `load` only reads, so that many loads can be in flight; `prepare` then makes the factors of a thread's four rows,
// and `apply` scales a pair of one of those rows in one of the step's two groups of 32 inputs.

// An E8M0 exponent for 32 weights, plus REBASE, which must leave it below 255.
// A word has four, turned so that a mask makes bf16 values of two.
template <class Codes> struct ExponentScales {
    static constexpr int STEP_BYTES = 2 * PANEL_ROWS, HEADER_BYTES = 0, HEADER_STEPS = 1, REBASE = Codes::SMALLNESS - HEADROOM;
    uint2 stored;
    uint32 factors[2][2];

    DEVICE void load(const char*, const char* scales, int thread, bool) { stored = ((const uint2*)scales)[thread / 4]; }
    DEVICE void prepare(bool) {
#pragma unroll
        for (int index = 0; index < 4; ++index) factors[index / 2][index % 2] = rotate_left(index < 2 ? stored.x : stored.y, index % 2 * 8) & 0x7f807f80;
    }
    DEVICE uint32 apply(uint32 pair, int row, int group) const { return multiply_pairs(pair, broadcast(factors[row / 2][group], row % 2)); }
};

// What the scales of integer codes share. The four lanes that have the same four rows each work out the factors of one.
template <class Codes, int GROUPS> struct AffineFactors {
    // Pairs of the scale and the weight of a code in the middle.
    uint32 factors[4][GROUPS];

    DEVICE void share(int group, float scale, float middle) {
        const uint32 own = to_pair(scale * __uint_as_float(127 + Codes::SMALLNESS - HEADROOM << 23), middle * (1 / RESTORE));
#pragma unroll
        for (int row = 0; row < 4; ++row) factors[row][group] = __shfl_sync(ALL_LANES, own, row, 4);
    }
    DEVICE void share_with_zero_point(int group, float scale, float zero) { share(group, scale, (Codes::MIDDLE - zero) * scale); }
    DEVICE uint32 apply(uint32 pair, int row, int group) const {
        const uint32 both = factors[row][group % GROUPS];
        return multiply_add_pairs(pair, broadcast(both, 0), broadcast(both, 1));
    }
};

// (code - zero) * scale, with an f16 scale and an f16 zero point for each GROUP weights, a multiple of 64.
template <class Codes, int GROUP> struct ZeroPointScales : AffineFactors<Codes, 1> {
    static_assert(GROUP % STEP == 0);
    static constexpr int STEP_BYTES = 0, HEADER_BYTES = 4 * PANEL_ROWS, HEADER_STEPS = GROUP / STEP;
    uint32 stored;

    DEVICE void load(const char* header, const char*, int thread, bool has_header) {
        if (has_header) stored = ((const uint32*)header)[thread];
    }
    DEVICE void prepare(bool has_header) {
        if (has_header) this->share_with_zero_point(0, from_f16(stored), from_f16(stored >> 16));
    }
};

// The same for groups of 32.
template <class Codes> struct ZeroPointScales<Codes, 32> : AffineFactors<Codes, 2> {
    static constexpr int STEP_BYTES = 8 * PANEL_ROWS, HEADER_BYTES = 0, HEADER_STEPS = 1;
    uint2 stored;

    DEVICE void load(const char*, const char* scales, int thread, bool) { stored = ((const uint2*)scales)[thread]; }
    DEVICE void prepare(bool) {
        this->share_with_zero_point(0, from_f16(stored.x), from_f16(stored.x >> 16));
        this->share_with_zero_point(1, from_f16(stored.y), from_f16(stored.y >> 16));
    }
};

// An f16 scale for 32 weights, and a zero point of 8 or 128.
template <class Codes> struct SymmetricScales : AffineFactors<Codes, 2> {
    static constexpr int STEP_BYTES = 4 * PANEL_ROWS, HEADER_BYTES = 0, HEADER_STEPS = 1;
    uint32 stored;

    DEVICE void load(const char*, const char* scales, int thread, bool) { stored = ((const uint32*)scales)[thread]; }
    DEVICE void prepare(bool) {
#pragma unroll
        for (int group = 0; group < 2; ++group) this->share_with_zero_point(group, from_f16(stored >> 16 * group), Codes::MIDDLE + 0.5f);
    }
};

// code * scale - minimum, where each is a 6-bit integer for 32 weights times an f16 unit for 256.
// A row's 24 bits in a step are in a plane of 16 and a plane of 8: scale, minimum, scale, minimum, from the lowest.
template <class Codes> struct SixBitScales : AffineFactors<Codes, 2> {
    static constexpr int STEP_BYTES = 3 * PANEL_ROWS, HEADER_BYTES = 4 * PANEL_ROWS, HEADER_STEPS = 4;
    uint32 units, low, high;

    DEVICE void load(const char* header, const char* scales, int thread, bool has_header) {
        if (has_header) units = ((const uint32*)header)[thread];
        low = ((const uint16*)scales)[thread], high = ((const uint8*)scales)[2 * PANEL_ROWS + thread];
    }
    DEVICE void prepare(bool) {
        const uint32 fields = high << 16 | low;
        // Under this exponent, the field that starts at bit `first` counts in ones.
        auto field = [&](int first) {
            const uint32 exponent = 150 - first << 23;
            return __uint_as_float(fields & 63 << first | exponent) - __uint_as_float(exponent);
        };
#pragma unroll
        for (int group = 0; group < 2; ++group) {
            const float scale = from_f16(units) * field(12 * group), minimum = group == 0 ? field(6) : (float)(high >> 2);
            this->share(group, scale, fmaf(Codes::MIDDLE, scale, -from_f16(units >> 16) * minimum));
        }
    }
};

// A thread's part of a panel's step: its warp has two tiles of 16 rows, and it has a fragment of each in every slice.
template <class CodesType, class ScalesType> struct Format {
    using Codes = CodesType;
    using Scales = ScalesType;
    static constexpr int CODE_BYTES = 2 * Codes::WORDS * 16 * PANEL_ROWS, STEP_BYTES = CODE_BYTES + Scales::STEP_BYTES;
    static constexpr int HEADER_BYTES = Scales::HEADER_BYTES, HEADER_STEPS = Scales::HEADER_STEPS;

    static __host__ __device__ constexpr bool has_header(uint32 step) { return HEADER_BYTES > 0 && step % HEADER_STEPS == 0; }
    // Where a step starts in its panel, with its header if it has one.
    static __host__ __device__ constexpr int offset_of(int step) { return step * STEP_BYTES + divide_up(step, HEADER_STEPS) * HEADER_BYTES; }

    uint32 words[2][SLICES * Codes::WORDS];
    Scales scales;

    DEVICE void load(const char* header, const char* step, int thread, bool has_header) {
        scales.load(header, step + CODE_BYTES, thread, has_header);
#pragma unroll
        for (int index = 0; index < 2 * Codes::WORDS; ++index) {
            const uint4 four = ((const uint4*)step)[index * PANEL_ROWS + thread];
            uint32* to = &words[index / Codes::WORDS][index % Codes::WORDS * 4];
            to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
        }
    }

    DEVICE void decode(uint32 (&fragment)[4], int tile, int slice) const {
#pragma unroll
        for (int index = 0; index < 4; ++index) {
            fragment[index] = scales.apply(Codes::pair(&words[tile][slice * Codes::WORDS], index), 2 * tile + index % 2, slice / 2);
        }
    }
};

using Mxfp4 = Format<E2m1Codes, ExponentScales<E2m1Codes>>;
using Int4Group128 = Format<Int4Codes, ZeroPointScales<Int4Codes, 128>>;
using Int4Group32 = Format<Int4Codes, ZeroPointScales<Int4Codes, 32>>;
using Q4_0 = Format<Int4Codes, SymmetricScales<Int4Codes>>;
using Q4_K = Format<Int4Codes, SixBitScales<Int4Codes>>;
using Q8_0 = Format<Int8Codes, SymmetricScales<Int8Codes>>;
