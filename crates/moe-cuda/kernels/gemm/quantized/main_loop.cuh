// The two wgmma main loops of a consumer warpgroup. Each multiplies one unit of weights by a tile's tokens, and leaves
// the sums in `accumulators`, which start as zeros. accumulators[half][4 * j + 2 * r + i] is the thread's row r in that
// half of the unit, and token 8 * j + 2 * (lane % 4) + i.
#pragma once
#include "gemm/quantized/config.cuh"
#include "ptx/wgmma_registers.cuh"
#include "repacked/fragments.cuh"

// As `SharedOperand`, but without the field that only transposed tiles use. Each slice then costs one addition.
inline uint64 describe_tokens(const Shared& shared, int stage, int step, int slice) {
    const uint32 start = shared_address(shared.tokens[stage]) % 0x40000 / 16;
    return start + (step * TOKENS * 128 + slice * 32) / 16 | 64ull << 32 | 1ull << 62;
}

inline void wait_until_full(const Shared& shared, Position at) {
    shared.full(at.stage).wait(at.parity);
    // cp.async's writes count as ordinary ones.
    fence_async_proxy();
}

// Through a shuffle, this stays in a register instead of being read from a special one in every stage.
inline uint32 thread_in_warpgroup() { return __shfl_sync(ALL_LANES, threadIdx.x % 128, lane_index()); }

// Loads `step` of the stage that starts at `first_step`, from its `slot`. Returns whether a header came with it.
template <class Step> bool load_step(Step& weights, const char* slot, int first_step, int step, uint32 thread) {
    using Layout = typename Step::Layout;
    const bool has_header =
        Layout::has_header(step) && (DEPTH >= Layout::HEADER_STEPS || Layout::has_header(first_step));
    if (has_header) weights.load_header(slot + Layout::header_offset(step), Layout::bytes_of(DEPTH), thread);
    weights.load(slot + Layout::step_offset(step), Layout::bytes_of(DEPTH), thread);
    return has_header;
}

// Every lane releases a stage for itself, here and below. That is no slower than electing one, and racecheck follows
// it.
template <class Format> struct RepackedLoop {
    using Fragments = RepackedFragments<typename Format::Recipe, ELEMENT, 2>;
    static constexpr float RESTORE = Fragments::RESTORE;

    template <int COUNT>
    static void run(float (&accumulators)[2][COUNT], const Gemm& problem, Shared& shared, const TokenTile&,
                    int consumer, Position& at) {
        // Of two slices: one is in flight while the next is decoded.
        uint32 fragments[2][2][4] = {};
        Fragments weights = {};
        const int steps = steps_of(problem);
        __builtin_assume(steps > 0);
        const uint32 thread = thread_in_warpgroup();
        const WeightSlots<Format>& slots = shared.weights;
        int previous = 0;
#pragma unroll 1
        for (int first_step = 0; first_step < steps; first_step += DEPTH, previous = at.stage, at.advance()) {
            wait_until_full(shared, at);
            const char* slot = slots.stages[at.stage][consumer][0];
#pragma unroll
            for (int index = 0; index < DEPTH * SLICES; ++index) {
                const int step = index / SLICES, slice = index % SLICES;
                const bool has_header = slice == 0 && load_step(weights, slot, first_step, step, thread);
                weights.prepare(slice, has_header);
                auto& left = fragments[index % 2];
                const uint64 right = describe_tokens(shared, at.stage, step, slice);
                weights.decode_slice(left[0], 0, slice), weights.decode_slice(left[1], 1, slice);
                begin_wgmmas();
                wgmma<ELEMENT>(accumulators[0], left[0], right), wgmma<ELEMENT>(accumulators[1], left[1], right);
                commit_wgmmas();
                wait_for_wgmmas<1>();
                if (index > 0) continue;
                // That wait ended the last wgmmas of the stage before.
                if (first_step > 0) shared.empty(previous).arrive();
#pragma unroll
                for (const auto& fragment : fragments[1]) mention_fragment(fragment, problem.top_k < 0);
            }
        }
        wait_for_wgmmas<0>();
        pin_registers(accumulators[0]), pin_registers(accumulators[1]);
        shared.empty(previous).arrive();
    }
};

// A warp's copy of the codes of its 32 `Packed` rows. Decoders make many small loads from eight rows at once, which
// shared memory serves in one go and L1 a row at a time.
template <class Format> struct SpanCopies {
    // Every row and every span starts on a multiple of this.
    static constexpr int PIECE =
        greatest_common_divisor(Format::bytes_of(Format::BLOCK < PANEL_STEP ? PANEL_STEP : Format::BLOCK), 16);
    static constexpr int PIECES = SPAN_BYTES / PIECE, ROW_LANES = PIECES > 16  ? 32
                                                                  : PIECES > 8 ? 16
                                                                  : PIECES > 4 ? 8
                                                                               : 4;
    static_assert(PIECE >= 4 && PIECES <= 32 && SPAN_INPUTS % Format::BLOCK == 0);

    const Gemm& problem;
    char (&spans)[2][32][SPAN_PITCH];
    int group, first_rows[2];

    // Starts the copy of `span`, as far as the rows go.
    void start(int span) const {
        const int own_row = lane_index() / ROW_LANES, own_byte = lane_index() % ROW_LANES * PIECE;
        const int64 first_byte = (int64)span * SPAN_BYTES + own_byte;
        const bool wanted = own_byte < SPAN_BYTES && first_byte < Format::bytes_of(problem.inputs);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const char* from = problem.weights_row(group, first_rows[half] + own_row) + first_byte;
            const uint32 to = shared_address(spans[span % 2][16 * half + own_row]) + own_byte;
#pragma unroll
            for (int row = 0; row < 16; row += 32 / ROW_LANES, from += 32 / ROW_LANES * problem.weights.row_stride) {
                copy_async_if<PIECE>(wanted, to + row * SPAN_PITCH, from);
            }
        }
        commit_copies();
    }

    // Waits for `span`, and starts the next.
    void enter(int span) const {
        wait_for_copies<0>();
        __syncwarp();
        start(span + 1);
    }

    // A thread's `row` in `span`.
    const char* codes(uint32 span, int half, int row) const {
        return spans[span % 2][16 * half + row] + lane_index() / 4 * 2 * SPAN_PITCH;
    }
};

// For any format, through its decoder. A thread decodes 16 adjacent weights of each of its rows, and the producer puts
// the inputs into the matching order. One panel's step is in flight while the other's is decoded.
template <class Format> struct PackedLoop {
    static constexpr float RESTORE = 1;

    template <int COUNT>
    static void run(float (&accumulators)[2][COUNT], const Gemm& problem, Shared& shared, const TokenTile& tile,
                    int consumer, Position& at) {
        static_assert(DEPTH == 1);
        const int warp = uniform(threadIdx.x / 32);
        WeightSlots<Format>& slots = shared.weights;
        SpanCopies<Format> copies = {problem, slots.spans[warp], tile.group};
        const char* scales[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            copies.first_rows[half] =
                panel_of(problem, tile.is_gated(), tile.unit + consumer, half) * PANEL_ROWS + warp % 4 * 16;
            scales[half] = problem.scales_row(tile.group, copies.first_rows[half] + lane_index() / 4 * 2);
        }
        const int64 next_scales = problem.rows_per_scale_log2 == 0 ? problem.scales.row_stride : 0;
        typename Format::template Decoder<16> decoders[2];
        auto load = [&](uint32 step, int half) {
            // A decoder takes its span for the start of the row, which leaves it less to work out. That will not do if
            // the row's scales have a header.
            const uint32 span = step / SPAN_STEPS, skipped = Format::SCALE_HEADER_BYTES > 0 ? 0 : span;
            const uint32 column =
                (span - skipped) * SPAN_INPUTS + step % SPAN_STEPS * PANEL_STEP + threadIdx.x % 4 * 16;
#pragma unroll
            for (int row = 0; row < 2; ++row) {
                decoders[row].load(copies.codes(span, half, row) - (int64)(span - skipped) * SPAN_BYTES,
                                   Format::block_scales(scales[half] + row * next_scales, skipped * SPAN_INPUTS),
                                   column);
            }
        };
        const int steps = steps_of(problem);
        __builtin_assume(steps > 0);
        // Other lanes may still be reading the last tile.
        __syncwarp();
        copies.start(0), copies.enter(0), load(0, 0);
        uint32 fragments[2][SLICES][4] = {};
        int previous = 0;
#pragma unroll 1
        for (int step = 0; step < steps; ++step, previous = at.stage, at.advance()) {
#pragma unroll
            for (int half = 0; half < 2; ++half) {
#pragma unroll
                for (int index = 0; index < 16; ++index) {
                    const int row = index / 8, pair = index % 8;
                    uint32& fragment = fragments[half][pair / 2][pair % 2 * 2 + row];
                    fragment = decoders[row].template pair<ELEMENT>(pair);
                    // Otherwise the compiler may sink the decoding between the wgmmas, which ptxas then serialises.
                    asm volatile("" : "+r"(fragment)::"memory");
                }
                if (half == 0) wait_until_full(shared, at);
                begin_wgmmas();
#pragma unroll
                for (int slice = 0; slice < SLICES; ++slice) {
                    wgmma<ELEMENT>(accumulators[half], fragments[half][slice],
                                   describe_tokens(shared, at.stage, 0, slice));
                }
                commit_wgmmas();
                if (half == 1 && (step + 1) % SPAN_STEPS == 0) copies.enter((step + 1) / SPAN_STEPS);
                load(min(step + half, steps - 1), 1 - half);
                wait_for_wgmmas<1>();
                if (half == 1) continue;
                // That wait ended the last wgmmas of the stage before.
                if (step > 0) shared.empty(previous).arrive();
#pragma unroll
                for (const auto& fragment : fragments[1]) mention_fragment(fragment, problem.top_k < 0);
            }
        }
        wait_for_wgmmas<0>();
        pin_registers(accumulators[0]), pin_registers(accumulators[1]);
        shared.empty(previous).arrive();
    }
};

using MainLoop = Conditional<REPACKED, RepackedLoop<WeightFormat>, PackedLoop<WeightFormat>>;
