// A consumer warpgroup: for each tile, the main loop at the least width that holds its tokens, and the epilogue.
#pragma once
#include "gemm/quantized/short_loop.cuh"

// A thread has two adjacent rows of each panel, so it stores straight from its registers, and a warp fills whole
// sectors.
template <class Function, int COUNT>
void store_results(const Gemm& problem, const TokenTile& tile, int unit, const float (&accumulators)[2][COUNT]) {
    constexpr bool HAS_GATE = Function::GATED, IS_SAVED = SAVES && !Function::IS_IDENTITY;
    const int first_token = threadIdx.x % 4 * 2, tokens_left = tile.tokens - first_token;
    const bool has_second = HAS_GATE || 2 * unit + 1 < panels_of(problem);
    int rows[2];
    float bias[2][2] = {};
#pragma unroll
    for (int half = 0; half < 2; ++half)
        rows[half] = panel_of(problem, HAS_GATE, unit, half) * PANEL_ROWS + threadIdx.x % 128 / 4 * 2;
    if (problem.bias.data) {
#pragma unroll
        for (int index = 0; index < 4; ++index) {
            bias[index / 2][index % 2] =
                load_wide_unconditionally(problem.bias.at(tile.group, rows[index / 2] + index % 2), problem.bias.dtype);
        }
    }
    const uint32 pitch = problem.out.row_stride, saved_pitch = problem.pre_activation.row_stride;
    char* out = problem.out.data + (uint64)pitch * (tile.row + first_token) + (int64)rows[0] * size_of(OUT);
    char* saved = problem.pre_activation.data + (uint64)saved_pitch * (tile.row + first_token);
    // Otherwise the compiler works it out again for each store.
    asm volatile("" : "+l"(out));
#pragma unroll
    for (int index = 0; index < COUNT / 2; ++index) {
        const int token = index / 2 * 8 + index % 2;
        auto sum = [&](int half, int row) {
            return fmaf(accumulators[half][index / 2 * 4 + row * 2 + index % 2], MainLoop::RESTORE, bias[half][row]);
        };
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const bool wanted = (token < 2 * COUNT - GRANULE || token < tokens_left) && (half == 0 || has_second);
            if (IS_SAVED)
                store_if(wanted, saved + (uint64)saved_pitch * token + 2ll * rows[half],
                         encode_pair<ELEMENT>(sum(half, 0), sum(half, 1)));
            if (HAS_GATE && half == 1) continue;
            auto result = [&](int row) {
                return Function::template apply<true>(problem.activation, sum(half, row), sum(1, row)).value;
            };
            char* to = out + (uint64)pitch * token + half * PANEL_ROWS * size_of(OUT);
            if constexpr (OUT == F32) store_if(wanted, to, result(0), result(1));
            else store_if(wanted, to, encode_pair<ELEMENT>(result(0), result(1)));
        }
    }
}

template <int WIDTH = TOKENS>
void multiply(const Projections& projections, Shared& shared, const TokenTile& tile, int consumer, Position& at) {
    if constexpr (WIDTH > GRANULE) {
        if (tile.tokens <= WIDTH - GRANULE) return multiply<WIDTH - GRANULE>(projections, shared, tile, consumer, at);
    }
    // Left undefined for the first wgmma to overwrite, the accumulators of all widths would count as live at once.
    float accumulators[2][WIDTH / 2] = {};
    using Loop = Conditional<WIDTH <= SHORT_TOKENS && HAS_SHORT_LOOP<WeightFormat>, ShortLoop<WeightFormat>, MainLoop>;
    Loop::run(accumulators, tile.problem(projections), shared, tile, consumer, at);
    const int unit = tile.unit + consumer;
    if (tile.is_second())
        store_results<Activation<Nonlinearity::Identity, false>>(projections.both[1], tile, unit, accumulators);
    else store_results<Gemm::Activation>(projections.both[0], tile, unit, accumulators);
}

inline void consume(const Projections& projections, Shared& shared, int consumer) {
    for (Position at;;) {
        shared.full(at.stage).wait(at.parity);
        const TokenTile tile = shared.tiles[at.stage];
        if (tile.tokens == 0) return;
        const Gemm& problem = tile.problem(projections);
        const bool present = tile.unit + consumer < units_of(problem, tile.is_gated());
        if (present) multiply(projections, shared, tile, consumer, at);
        else {
            // A warpgroup past the last unit only keeps the ring going.
#pragma unroll 1
            for (int step = 0; step < steps_of(problem); step += DEPTH, at.advance()) {
                shared.full(at.stage).wait(at.parity);
                shared.empty(at.stage).arrive();
            }
        }
        if (FUSED && !tile.is_second() && present) {
            __syncwarp();
            if (is_elected()) add_releasing(projections.counters + 1 + tile.group_start, tile.tokens);
        }
    }
}
