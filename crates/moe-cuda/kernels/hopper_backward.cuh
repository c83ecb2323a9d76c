// The exit of a product that is the gradient of an activation's results, which goes on back through the activation.
//
// It does what `activate_backward` does with routed rows. `problem.kept` is the pre-activation, and `problem.out` its
// gradient; `dots` gets a part of each row's dot product from each tile. The host defines BACK_CURVE and BACK_GATED.
//
// That is too much work for the multiplying warps, so they hand their strips to a fourth warpgroup.
#pragma once
#include "hopper_outbox.cuh"

// The two strips of a multiplying warp, as a queue. Each end has its own count of those that have passed.
struct Handover {
    Strips strips;

    uint32 strip() const { return strips.base + strips.turn % 2 * STRIP_BYTES; }
    Barrier filled() const { return {strips.barriers + strips.turn % 2 * 16}; }
    Barrier emptied() const { return {filled().address + 8}; }
    int parity() const { return strips.turn / 2 % 2; }
    void pass(Barrier barrier) {
        __syncwarp();
        if (is_elected()) barrier.arrive();
        ++strips.turn;
    }
};

// The multiplying warp's end. Sums that find no strip free wait in registers.
struct HandingOutbox {
    static constexpr int JOBS = PARTS > 2 ? PARTS - 2 : 0;

    Handover handover;
    int pending = 0;
    uint32 held[PARTS][4][4];

    void hand_over(int part) {
        handover.emptied().wait(handover.parity() ^ 1);
#pragma unroll
        for (int square = 0; square < 4; ++square) store_fragments<false>(square_address<false>(handover.strip(), square), held[part][square]);
        handover.pass(handover.filled());
    }

    void take(Sums& sums, const Tile&, int) {
#pragma unroll
        for (int index = 0; index < PARTS * 16; ++index) {
            held[index / 16][index / 4 % 4][index % 4] = encode_pair<ELEMENT>(sums[2 * index], sums[2 * index + 1]);
            if (index % 16 == 15 && index / 16 < 2) hand_over(index / 16);
        }
        pending = JOBS;
    }

    bool is_due(int, int) const { return __shfl_sync(ALL_LANES, handover.emptied().has_passed(handover.parity() ^ 1), 0); }

    void send() {
#pragma unroll
        for (int part = 2; part < PARTS; ++part) {
            if (pending == PARTS - part) hand_over(part);
        }
        --pending;
    }

    void close() const {}
};

// Eight adjacent values.
struct __align__(16) Chunk {
    uint32 words[4];

    float operator[](int index) const { return decode<ELEMENT>(words[index / 2] >> index % 2 * 16); }
    static Chunk& at(const Matrix& matrix, int row, int column) { return *(Chunk*)(matrix.at((uint32)row, 0) + 2 * (uint64)(uint32)column); }
};

// Finishes 16 rows of a tile, from `top` on. A strip takes 4 passes of 4 rows, so memory is met in whole lines.
inline void finish_rows(const Matmul& problem, const Outputs& outputs, Handover& handover, const Tile& tile, int top) {
    constexpr int HALVES = BACK_GATED ? 2 : 1;
    const int lane = lane_index();
    auto row_of = [&](int pass) { return top + 4 * pass + lane / 8; };
    auto column_of = [&](int part) { return tile.column + part * STRIP_COLUMNS + lane % 8 * 8; };
    Chunk operands[4][HALVES];
    auto load_operands = [&](int part, int pass) {
        const int row = min(row_of(pass), tile.end - 1), column = min(column_of(part), problem.outputs - 8);
#pragma unroll
        for (int half = 0; half < HALVES; ++half) operands[pass][half] = Chunk::at(problem.kept, row, half * problem.outputs + column);
    };

    // Lane `8 * i + pass` looks after the weight and the dot product of the row that it has in that pass.
    const int own_row = row_of(lane % 4), pair = problem.pair_of_row[min(own_row, tile.end - 1)];
#pragma unroll
    for (int pass = 0; pass < 4; ++pass) load_operands(0, pass);
    const int token = (uint32)pair / problem.top_k;
    const float own_weight = load_wide(outputs.routing_weights.at(token, pair - token * problem.top_k), outputs.routing_weights.dtype);
    float dots[4] = {};

#pragma unroll 1
    for (int part = 0; part < PARTS; ++part) {
        // Or the compiler would keep every row's addresses, and spill them.
        asm volatile("" : "+r"(top));
        handover.filled().wait(handover.parity());
#pragma unroll
        for (int pass = 0; pass < 4; ++pass) {
            const uint4 bits = load_chunk(handover.strip() + swizzled(4 * pass + lane / 8, lane % 8));
            const Chunk gradients{{bits.x, bits.y, bits.z, bits.w}};
            const float weight = __shfl_sync(ALL_LANES, own_weight, pass, 8);
            Chunk weighted, slopes[2];
            float dot = dots[pass];
#pragma unroll
            for (int index = 0; index < 8; index += 2) {
                auto activated = [&](int at) { return problem.activation.apply<true, BACK_CURVE, BACK_GATED>(operands[pass][0][at], operands[pass][HALVES - 1][at]); };
                const Activated first = activated(index), second = activated(index + 1);
                const float low = weight * gradients[index], high = weight * gradients[index + 1];
                dot = fmaf(second.value, gradients[index + 1], fmaf(first.value, gradients[index], dot));
                weighted.words[index / 2] = encode_pair<ELEMENT>(weight * first.value, weight * second.value);
                slopes[0].words[index / 2] = encode_pair<ELEMENT>(low * first.slope, high * second.slope);
                slopes[1].words[index / 2] = encode_pair<ELEMENT>(low * first.up_slope, high * second.up_slope);
            }
            if (part + 1 < PARTS) load_operands(part + 1, pass);
            if (row_of(pass) < tile.end && column_of(part) < problem.outputs) {
                dots[pass] = dot;
#pragma unroll
                for (int half = 0; half < HALVES; ++half) Chunk::at(problem.out, row_of(pass), half * problem.outputs + column_of(part)) = slopes[half];
                if (outputs.weighted.data) Chunk::at(outputs.weighted, row_of(pass), column_of(part)) = weighted;
            }
        }
        handover.pass(handover.emptied());
    }

    float own_dot = 0;
#pragma unroll
    for (int pass = 0; pass < 4; ++pass) {
#pragma unroll
        for (int offset = 1; offset < 8; offset *= 2) dots[pass] += __shfl_xor_sync(ALL_LANES, dots[pass], offset);
        if (lane % 4 == pass) own_dot = dots[pass];
    }
    if (lane % 8 < 4 && own_row < tile.end) *(float*)outputs.dots.at(own_row, tile.column / TILE_OUTPUTS) = own_dot;
}

// A finishing warp serves the multiplying warp in its own place in each slab.
template <class StripsOf> void finish(const Matmul& problem, const Outputs& outputs, int warp, StripsOf strips_of) {
    int turns[2] = {};
    for_each_block_tile(problem, [&](const Tile& tile, bool) {
#pragma unroll 1
        for (int slab = 0; slab < 2 && slab_row(tile, slab) < tile.end; ++slab) {
            Handover handover{strips_of(4 * slab + warp)};
            handover.strips.turn = slab == 0 ? turns[0] : turns[1];
            finish_rows(problem, outputs, handover, tile, slab_row(tile, slab) + 16 * warp);
            turns[0] += slab == 0 ? PARTS : 0, turns[1] += slab == 0 ? 0 : PARTS;
        }
    });
}
