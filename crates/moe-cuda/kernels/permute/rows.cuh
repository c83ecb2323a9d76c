// What the kernels that move rows share. A warp takes one chunk of one token: DEPTH packets a lane.
//
// The host sets IN and OUT, two dtypes or both DType::Any; WIDTH, the elements in a packet; and DEPTH.
#pragma once
#include "common/matrix.cuh"
#include "common/pair_lists.cuh"
#include "settings.cuh"

constexpr int THREADS = 256;
constexpr int CHUNK_PACKETS = 32 * DEPTH;
constexpr int SCALE_BLOCK = 128;
// Scales on wider types are rare, and left to the DType::Any kernel, which spares the others the registers.
constexpr bool TAKES_SCALES = IN == DType::Any || size_of(IN) == 1 || size_of(OUT) == 1;

struct ScaledMatrix {
    Matrix values, scales;

    float scale(int row, int column) const { return *(const float*)scales.at(row, column / SCALE_BLOCK); }
};

// With null maps, token t has the one row t.
struct Plan {
    const int* row_of_pair;
    const int* pair_of_row;
    // See pair_lists.cuh; null if a token's pairs fit one window anyway.
    const int2* lists;
    int tokens, top_k, rows;
};

template <int BYTES> struct BitsOf;
template <> struct BitsOf<1> {
    using Type = uint8;
};
template <> struct BitsOf<2> {
    using Type = uint16;
};
template <> struct BitsOf<4> {
    using Type = uint32;
};
template <> struct BitsOf<8> {
    using Type = uint2;
};
template <> struct BitsOf<16> {
    using Type = uint4;
};

// WIDTH adjacent elements, moved by one instruction and kept as they are stored.
template <DType DTYPE> struct Packet {
    static constexpr int BITS = 8 * size_of(DTYPE), PER_WORD = BITS < 32 ? 32 / BITS : 1;
    using Bits = typename BitsOf<WIDTH * size_of(DTYPE)>::Type;
    union {
        Bits bits;
        uint32 words[4];
    };

    static Bits* address(const Matrix& matrix, int row, int column) {
        // Only single elements can be strided.
        return (Bits*)(matrix.at((uint32)row, 0) +
                       (uint32)column * (WIDTH > 1 ? (int64)size_of(DTYPE) : matrix.column_stride));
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
template <> struct Packet<DType::Any> {
    float value;

    // Without branches: NVRTC's time grows exponentially with a series of branches on the same dtype.
    void load(const Matrix& matrix, int row, int column) {
        const DType dtype = matrix.dtype;
        uint32 bits = 0;
        asm volatile("{ .reg .pred p;"
                     "setp.eq.s32 p, %2, 4; @p ld.global.u32 %0, [%1];"
                     "setp.eq.s32 p, %2, 2; @p ld.global.u16 %0, [%1];"
                     "setp.eq.s32 p, %2, 1; @p ld.global.u8 %0, [%1]; }"
                     : "+r"(bits)
                     : "l"(matrix.at(row, column)), "r"(size_of(dtype))
                     : "memory");
        const float as_f32 = __uint_as_float(bits << (dtype == BF16 ? 16 : 0));
        const float as_f16 = decode<F16>(bits << (dtype == F8E5M2 ? 8 : 0)), as_e4m3 = decode<F8E4M3>(bits);
        value = dtype == F32 || dtype == BF16 ? as_f32 : dtype == F8E4M3 ? as_e4m3 : as_f16;
    }
    void store(const Matrix& matrix, int row, int column) const {
        store_float(matrix.at(row, column), matrix.dtype, value);
    }
    float get(int) const { return value; }
    void set(const float (&values)[WIDTH]) { value = values[0]; }
};

// The real values of a packet that was loaded from `x` at (row, column).
template <DType DTYPE>
void unpack(float (&values)[WIDTH], const Packet<DTYPE>& packet, const ScaledMatrix& x, int row, int column) {
#pragma unroll
    for (int index = 0; index < WIDTH; ++index) values[index] = packet.get(index);
    if (!TAKES_SCALES || !x.scales.data) return;
    float scale = x.scale(row, column);
#pragma unroll
    for (int index = 0; index < WIDTH; ++index) values[index] *= scale;
}

template <DType DTYPE> void store_scaled(const ScaledMatrix& out, int row, int column, float (&values)[WIDTH]) {
    if (TAKES_SCALES && out.scales.data) {
        float scale = out.scale(row, column);
#pragma unroll
        for (int index = 0; index < WIDTH; ++index) values[index] /= scale;
    }
    Packet<DTYPE> packet;
    packet.set(values);
    packet.store(out.values, row, column);
}

inline int column_of(int chunk, int slot) { return (chunk * CHUNK_PACKETS + slot * 32 + lane_index()) * WIDTH; }

// Calls `body(slot, column)` for this lane's packets of a chunk.
template <class Body> void for_each_packet(int chunk, int columns, Body body) {
#pragma unroll
    for (int slot = 0; slot < DEPTH; ++slot) {
        if (column_of(chunk, slot) < columns) body(slot, column_of(chunk, slot));
    }
}

// The same for every slot: one past the row's end repeats its last packet. Loads use this, because the compiler
// follows a conditional load with moves that wait for it, and then only one is in flight.
template <class Body> void for_each_slot(int chunk, int columns, Body body) {
#pragma unroll
    for (int slot = 0; slot < DEPTH; ++slot) body(slot, min(column_of(chunk, slot), columns - WIDTH));
}

// Calls `body(row, chunk)` for this warp's share of the chunks. The host keeps their number within 32 bits.
template <class Body> void for_each_item(int rows, uint32 per_row, Body body) {
    for (uint32 item = warp_in_grid(); item < rows * per_row; item += warps_in_grid()) {
        body((int)(item / per_row), (int)(item % per_row));
    }
}

// A token's kept pairs, in order. The warp holds a window of them, one a lane.
struct Pairs {
    const Plan& plan;
    const Matrix& weights;
    const int token;
    int first = 0, lane_row = -1, lane_choice = 0;
    float lane_weight = 1.0f;
    uint32 remaining = 0;

    // Loads the next window, if there is one.
    bool advance() {
        if (first >= plan.top_k) return false;
        lane_row = -1, lane_choice = first + lane_index();
        if (lane_index() < LIST_WINDOW && lane_choice < plan.top_k) {
            const int pair = token * plan.top_k + lane_choice;
            if (plan.lists) {
                const int2 entry = plan.lists[pair];
                lane_row = entry.x, lane_choice = entry.y;
            } else lane_row = plan.row_of_pair ? plan.row_of_pair[pair] : token;
            // The usual dtype skips the conversion, which would wait for the load before the rows are asked for.
            if (weights.data && weights.dtype == F32) lane_weight = *(const float*)weights.at(token, lane_choice);
            else if (weights.data) lane_weight = load_16_bits(weights.at(token, lane_choice), weights.dtype);
        }
        remaining = __ballot_sync(ALL_LANES, lane_row >= 0);
        first = remaining >> (LIST_WINDOW - 1) ? first + LIST_WINDOW : plan.top_k;
        return true;
    }

    // The lane that holds the next pair of the window.
    int next() {
        const int lane = __ffs(remaining) - 1;
        remaining &= remaining - 1;
        return lane;
    }
    int row(int lane) const { return __shfl_sync(ALL_LANES, lane_row, lane); }
    float weight(int lane) const { return __shfl_sync(ALL_LANES, lane_weight, lane); }
};

inline void clear_unused_rows(const Matrix& out, const Plan& plan, int columns) {
    if (!plan.pair_of_row) return;
    // Unused rows come in stretches. A warp looks at rows far apart, so that a stretch is shared among many warps.
    int spacing = divide_up(plan.rows, 32);
    for (int64 first = warp_in_grid(); first < spacing; first += warps_in_grid()) {
        int row = first + lane_index() * spacing;
        uint32 unused = __ballot_sync(ALL_LANES, row < plan.rows && plan.pair_of_row[row] < 0);
        for (; unused; unused &= unused - 1) {
            const int target = first + (__ffs(unused) - 1) * spacing;
            for (int column = lane_index() * WIDTH; column < columns; column += 32 * WIDTH) {
                Packet<OUT>{}.store(out, target, column);
            }
        }
    }
}
