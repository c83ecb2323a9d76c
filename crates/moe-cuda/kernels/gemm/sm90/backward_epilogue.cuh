// The epilogue of a GEMM whose result is the gradient of an activation's output. It carries that on, back through the
// activation.
//
// It does what `activate_backward` does with routed rows. It reads `problem.pre_activation`, whose gradient is
// `problem.out`. `dots` gets a part of each row's dot product from each tile.
//
// That is too much work for the consumers, so they hand their staging tiles over to a helper warpgroup.
#pragma once
#include "gemm/sm90/epilogue.cuh"
#include "gemm/sm90/scheduler.cuh"

// The two staging tiles of a consumer warp, as a queue. Each end has its own count of those that have passed.
struct Handover {
    Staging staging;

    uint32 tile() const { return staging.tiles[staging.turn % 2].address; }
    Barrier full() const { return full_barrier(staging.barriers[staging.turn % 2]); }
    Barrier empty() const { return empty_barrier(staging.barriers[staging.turn % 2]); }
    int parity() const { return staging.turn / 2 % 2; }
    void pass(Barrier barrier) {
        __syncwarp();
        if (is_elected()) barrier.arrive();
        ++staging.turn;
    }
};

// The consumer's end; gemm/sm90/consumer.cuh says what its methods do. Results that find no staging tile free wait in
// registers.
template <class Config> struct HandoverEpilogue {
    static_assert(Config::Problem::Activation::IS_IDENTITY && !Config::Problem::EXTRAS &&
                  !Config::Problem::RAGGED_INPUTS);
    static constexpr int HELPER_WARPGROUPS = 1, PARTS = Config::TILE_OUTPUTS / STAGING_COLUMNS;
    static constexpr int JOBS = PARTS > 2 ? PARTS - 2 : 0;

    Handover handover;
    int pending = 0;
    uint32 deferred[PARTS][4][4];

    void hand_over(int part) {
        handover.empty().wait(handover.parity() ^ 1);
#pragma unroll
        for (int square = 0; square < 4; ++square) {
            store_fragments<false>(square_address<false>(handover.tile(), square), deferred[part][square]);
        }
        handover.pass(handover.full());
    }

    void accept(typename Config::Accumulators& accumulators, const Tile&, int) {
#pragma unroll
        for (int index = 0; index < PARTS * 16; ++index) {
            deferred[index / 16][index / 4 % 4][index % 4] =
                encode_pair<Config::ELEMENT>(accumulators[2 * index], accumulators[2 * index + 1]);
            if (index % 16 == 15 && index / 16 < 2) hand_over(index / 16);
        }
        pending = JOBS;
    }

    bool is_due(int, int) const {
        return __shfl_sync(ALL_LANES, handover.empty().has_passed(handover.parity() ^ 1), 0);
    }

    void run_job() {
#pragma unroll
        for (int part = 2; part < PARTS; ++part) {
            if (pending == PARTS - part) hand_over(part);
        }
        --pending;
    }

    void close() const {}
};

// Eight adjacent values.
template <DType ELEMENT> struct __align__(16) ChunkOf {
    uint32 words[4];

    float operator[](int index) const { return decode<ELEMENT>(words[index / 2] >> index % 2 * 16); }
    static ChunkOf& at(const Matrix& matrix, int row, int column) {
        return *(ChunkOf*)(matrix.at((uint32)row, 0) + 2 * (uint64)(uint32)column);
    }
};

// Takes 16 rows of a tile, from `top` on. A staging tile takes 4 passes of 4 rows, so memory is met in whole lines.
template <class Config, class Activation>
void backpropagate_rows(const typename Config::Problem& problem, const EpilogueArguments& arguments, Handover& handover,
                        const Tile& tile, int top) {
    constexpr DType ELEMENT = Config::ELEMENT;
    constexpr int HALVES = Activation::OPERANDS, PARTS = HandoverEpilogue<Config>::PARTS;
    using Chunk = ChunkOf<ELEMENT>;
    const int lane = lane_index();
    auto row_of = [&](int pass) { return top + 4 * pass + lane / 8; };
    auto column_of = [&](int part) { return tile.column + part * STAGING_COLUMNS + lane % 8 * 8; };
    Chunk operands[4][HALVES];
    auto load_operands = [&](int part, int pass) {
        const int row = min(row_of(pass), tile.end - 1), column = min(column_of(part), problem.outputs - 8);
#pragma unroll
        for (int half = 0; half < HALVES; ++half) {
            operands[pass][half] = Chunk::at(problem.pre_activation, row, half * problem.outputs + column);
        }
    };

    // Lane `8 * i + pass` looks after the weight and the dot product of the row that it has in that pass.
    const int own_row = row_of(lane % 4), pair = problem.pair_of_row[min(own_row, tile.end - 1)];
#pragma unroll
    for (int pass = 0; pass < 4; ++pass) load_operands(0, pass);
    const int token = (uint32)pair / problem.top_k;
    const float own_weight =
        load_wide(arguments.routing_weights.at(token, pair - token * problem.top_k), arguments.routing_weights.dtype);
    float dots[4] = {};

#pragma unroll 1
    for (int part = 0; part < PARTS; ++part) {
        // Or the compiler would keep every row's addresses, and spill them.
        asm volatile("" : "+r"(top));
        handover.full().wait(handover.parity());
#pragma unroll
        for (int pass = 0; pass < 4; ++pass) {
            const uint4 bits = load_shared_chunk(handover.tile() + swizzled(4 * pass + lane / 8, lane % 8));
            const Chunk gradients{{bits.x, bits.y, bits.z, bits.w}};
            const float weight = __shfl_sync(ALL_LANES, own_weight, pass, 8);
            Chunk weighted, grad_operands[2];
            float dot = dots[pass];
#pragma unroll
            for (int index = 0; index < 8; index += 2) {
                auto activated = [&](int at) {
                    return Activation::template apply<true>(problem.activation, operands[pass][0][at],
                                                            operands[pass][HALVES - 1][at]);
                };
                const Activated first = activated(index), second = activated(index + 1);
                const float low = weight * gradients[index], high = weight * gradients[index + 1];
                dot = fmaf(second.value, gradients[index + 1], fmaf(first.value, gradients[index], dot));
                weighted.words[index / 2] = encode_pair<ELEMENT>(weight * first.value, weight * second.value);
                grad_operands[0].words[index / 2] =
                    encode_pair<ELEMENT>(first.by_x.times(low), second.by_x.times(high));
                grad_operands[1].words[index / 2] =
                    encode_pair<ELEMENT>(first.by_up.times(low), second.by_up.times(high));
            }
            if (part + 1 < PARTS) load_operands(part + 1, pass);
            if (row_of(pass) < tile.end && column_of(part) < problem.outputs) {
                dots[pass] = dot;
#pragma unroll
                for (int half = 0; half < HALVES; ++half) {
                    Chunk::at(problem.out, row_of(pass), half * problem.outputs + column_of(part)) =
                        grad_operands[half];
                }
                if (arguments.weighted.data) Chunk::at(arguments.weighted, row_of(pass), column_of(part)) = weighted;
            }
        }
        handover.pass(handover.empty());
    }

    float own_dot = 0;
#pragma unroll
    for (int pass = 0; pass < 4; ++pass) {
#pragma unroll
        for (int offset = 1; offset < 8; offset *= 2) dots[pass] += __shfl_xor_sync(ALL_LANES, dots[pass], offset);
        if (lane % 4 == pass) own_dot = dots[pass];
    }
    if (lane % 8 < 4 && own_row < tile.end) {
        *(float*)arguments.dots.at(own_row, tile.column / Config::TILE_OUTPUTS) = own_dot;
    }
}

// A helper warp serves the consumer warp in its own place in each slab.
template <class Config, class Activation>
void backpropagate(const typename Config::Problem& problem, const EpilogueArguments& arguments,
                   SharedPointer<StagingStorage> storage, int warp) {
    constexpr int PARTS = HandoverEpilogue<Config>::PARTS;
    int turns[2] = {};
    for_each_block_tile<Config>(problem, [&](const Tile& tile, bool) {
#pragma unroll 1
        for (int slab = 0; slab < CONSUMERS && slab_row(tile, slab) < tile.end; ++slab) {
            Handover handover{Staging(storage, 4 * slab + warp)};
            handover.staging.turn = slab == 0 ? turns[0] : turns[1];
            backpropagate_rows<Config, Activation>(problem, arguments, handover, tile,
                                                   slab_row(tile, slab) + 16 * warp);
            turns[0] += slab == 0 ? PARTS : 0, turns[1] += slab == 0 ? 0 : PARTS;
        }
    });
}
