// What the kernels that move rows share. A warp takes one chunk of one token: DEPTH packets a lane.
//
// The host defines IN and OUT, two dtypes or both ANY; WIDTH, the elements in a packet; and DEPTH.
#pragma once
#include "prelude.cuh"

constexpr int THREADS = 256;
constexpr int CHUNK_PACKETS = 32 * DEPTH;
constexpr int SCALE_BLOCK = 128;
// Scales on wider types are rare, and left to the ANY kernel, which spares the others the registers.
constexpr bool TAKES_SCALES = IN == ANY || size_of(IN) == 1 || size_of(OUT) == 1;

struct Scaled {
    Matrix values, scales;

    float scale(int row, int column) const { return *(const float*)scales.at(row, column / SCALE_BLOCK); }
};

// With null maps, token t has the one row t.
struct Plan {
    const int* row_of_pair;
    const int* pair_of_row;
    int tokens, top_k, rows;
};

template <int BYTES> struct BitsOf;
template <> struct BitsOf<1> { using Type = uint8; };
template <> struct BitsOf<2> { using Type = uint16; };
template <> struct BitsOf<4> { using Type = uint32; };
template <> struct BitsOf<8> { using Type = uint2; };
template <> struct BitsOf<16> { using Type = uint4; };

// WIDTH adjacent elements, moved by one instruction and kept as they are stored.
template <int DTYPE> struct Packet {
    static constexpr int BITS = 8 * size_of(DTYPE), PER_WORD = BITS < 32 ? 32 / BITS : 1;
    using Bits = typename BitsOf<WIDTH * size_of(DTYPE)>::Type;
    union {
        Bits bits;
        uint32 words[4];
    };

    static Bits* address(const Matrix& matrix, int row, int column) {
        // Only single elements can be strided.
        return (Bits*)(matrix.at(row, 0) + column * (WIDTH > 1 ? (int64)size_of(DTYPE) : matrix.column_stride));
    }
    void load(const Matrix& matrix, int row, int column) { bits = *address(matrix, row, column); }
    void store(const Matrix& matrix, int row, int column) const { *address(matrix, row, column) = bits; }

    float get(int index) const { return decode<DTYPE>(words[index / PER_WORD] >> index % PER_WORD * BITS); }
    void set(const float (&values)[WIDTH]) {
#pragma unroll
        for (int word = 0; word < WIDTH / PER_WORD; ++word) {
            const float* from = values + word * PER_WORD;
            if constexpr (BITS == 32) words[word] = __float_as_uint(from[0]);
            else if constexpr (BITS == 16) words[word] = encode_pair<DTYPE>(from[0], from[1]);
            else words[word] = encode_pair<DTYPE>(from[0], from[1]) | encode_pair<DTYPE>(from[2], from[3]) << 16;
        }
    }
};

// One element of any float dtype, at any stride.
template <> struct Packet<ANY> {
    float value;

    void load(const Matrix& matrix, int row, int column) { value = load_float(matrix, row, column); }
    void store(const Matrix& matrix, int row, int column) const { store_float(matrix.at(row, column), matrix.dtype, value); }
    float get(int) const { return value; }
    void set(const float (&values)[WIDTH]) { value = values[0]; }
};

// The real values of a packet that was loaded from `x` at (row, column).
template <int DTYPE> void unpack(float (&values)[WIDTH], const Packet<DTYPE>& packet, const Scaled& x, int row, int column) {
#pragma unroll
    for (int index = 0; index < WIDTH; ++index) values[index] = packet.get(index);
    if (!TAKES_SCALES || !x.scales.data) return;
    float scale = x.scale(row, column);
#pragma unroll
    for (int index = 0; index < WIDTH; ++index) values[index] *= scale;
}

template <int DTYPE> void store_scaled(const Scaled& out, int row, int column, float (&values)[WIDTH]) {
    if (TAKES_SCALES && out.scales.data) {
        float scale = out.scale(row, column);
#pragma unroll
        for (int index = 0; index < WIDTH; ++index) values[index] /= scale;
    }
    Packet<DTYPE> packet;
    packet.set(values);
    packet.store(out.values, row, column);
}

// Calls `body(slot, column)` for this lane's packets of a chunk.
template <class Body> void for_each_packet(int chunk, int columns, Body body) {
#pragma unroll
    for (int slot = 0; slot < DEPTH; ++slot) {
        int column = (chunk * CHUNK_PACKETS + slot * 32 + lane_index()) * WIDTH;
        if (column < columns) body(slot, column);
    }
}

// Up to 32 pairs of one token, one a lane, handed out in order with the dropped ones skipped.
struct Pairs {
    int lane_row = -1;
    float lane_weight = 1.0f;
    uint32 remaining;

    Pairs(const Plan& plan, const Matrix& weights, int token, int first_choice) {
        int choice = first_choice + lane_index();
        if (choice < plan.top_k) {
            lane_row = plan.row_of_pair ? plan.row_of_pair[token * plan.top_k + choice] : token;
            if (weights.data) lane_weight = load_float(weights, token, choice);
        }
        remaining = __ballot_sync(ALL_LANES, lane_row >= 0);
    }

    bool next(int& row, float& weight) {
        if (!remaining) return false;
        int lane = __ffs(remaining) - 1;
        remaining &= remaining - 1;
        row = __shfl_sync(ALL_LANES, lane_row, lane);
        weight = __shfl_sync(ALL_LANES, lane_weight, lane);
        return true;
    }
};

// Calls `body(row)`, with the whole warp, for the rows that have no pair.
template <class Body> void for_each_unused_row(const Plan& plan, Body body) {
    if (!plan.pair_of_row) return;
    // Unused rows come in runs. A warp looks at rows far apart, so that a run is shared among many warps.
    int spacing = divide_up(plan.rows, 32);
    for (int64 first = warp_in_grid(); first < spacing; first += warps_in_grid()) {
        int row = first + lane_index() * spacing;
        uint32 unused = __ballot_sync(ALL_LANES, row < plan.rows && plan.pair_of_row[row] < 0);
        for (; unused; unused &= unused - 1) body(first + (__ffs(unused) - 1) * spacing);
    }
}
