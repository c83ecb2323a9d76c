// The GEMM for repacked weights and 16-bit tokens on cards without wgmma.
//
// As kernel.cu does, it computes the transposed product, with weights that are decoded in registers. A block is four
// warps and takes one unit of weights, by all of a tile's tokens. Tokens and weights both come through a ring of STAGES
// steps in shared memory. BLOCKS blocks share a multiprocessor, and hide each other's barriers and epilogues.
//
// The host also sets ELEMENT, OUT, SAVES, LOW_RANK, TOKENS and GRANULE, and the problem has the layout, as for
// kernel.cu.
#include "gemm/quantized/low_rank.cuh"
#include "repacked/scaled_sums.cuh"

using Layout = WeightFormat::Layout;
using Fragments = RepackedFragments<WeightFormat::Recipe, ELEMENT, 2>;

constexpr int THREADS = PANEL_THREADS, TILE_OUTPUTS = 2 * PANEL_ROWS / Gemm::OPERANDS;
// A stage is the tokens in the 128-byte swizzle, and a slot for each panel. A step without a header leaves the room for
// that empty.
constexpr int TOKEN_BYTES = TOKENS * 128, SLOT_BYTES = Layout::bytes_of(1), STAGE_BYTES = TOKEN_BYTES + 2 * SLOT_BYTES;
constexpr int SHARED_BYTES = STAGES * STAGE_BYTES;
static_assert(STAGES >= 2 && STAGE_BYTES % 128 == 0);

// A thread's copies for the tile's first WIDTH tokens. Eight threads cover a token, and two warps a panel.
template <int WIDTH> struct Loader {
    static constexpr int PASSES = divide_up(WIDTH, 16), PANEL_PASS_BYTES = 16 * THREADS / 2;
    const Gemm& problem;
    const char* panel;
    // In chunks of 16 bytes from the start of x.
    uint32 sources[PASSES];
    int tokens_left;

    Loader(const Gemm& problem, const Tile& tile, int tokens)
        : problem(problem), tokens_left(tokens - threadIdx.x / 8) {
        const int own_panel = panel_of(problem, GATED, tile.column / TILE_OUTPUTS, threadIdx.x / 64);
        panel = problem.weights_row(tile.group, own_panel * PANEL_ROWS) + threadIdx.x % 64 * 16;
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
            const uint32 row = problem.source_row(tile.row + min(pass * 16 + (int)threadIdx.x / 8, tokens - 1));
            sources[pass] = row * (uint32)(problem.x.row_stride / 16) + threadIdx.x % 8;
        }
    }

    void load(uint32 stage, int step) const {
        const bool is_there = step < steps_of(problem);
        const char *inputs = problem.x.data + step * 128,
                   *slot = panel + Layout::step_offset(step) - Layout::HEADER_BYTES;
#pragma unroll
        for (int first = 0; first < SLOT_BYTES; first += PANEL_PASS_BYTES) {
            const int byte = first + threadIdx.x % 64 * 16;
            const bool is_stored = byte < SLOT_BYTES && (byte >= Layout::HEADER_BYTES || Layout::has_header(step));
            copy_async_if<16>(is_there && is_stored, stage + TOKEN_BYTES + threadIdx.x / 64 * SLOT_BYTES + byte,
                              slot + first);
        }
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
            copy_async_if<16>(is_there && pass * 16 < tokens_left,
                              stage + pass * 16 * 128 + swizzled(threadIdx.x / 8, threadIdx.x % 8),
                              inputs + 16ull * sources[pass]);
        }
        commit_copies();
    }
};

// The right operands of two slices, for the `eight`-th eight of the `tokens`.
inline void load_tokens(uint32 (&words)[4], uint32 tokens, int eight, int half) {
    load_fragments<false>(words, tokens + eight * 1024 + (swizzled(lane_index() % 8, lane_index() / 8) ^ half * 64));
}

template <int COUNT> void add_step(float (&accumulators)[2][COUNT], Fragments& weights, bool is_new, uint32 tokens) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        uint32 left[4][4];
#pragma unroll
        for (int index = 0; index < 4; ++index) {
            if (index % 2 == 0) weights.prepare(2 * half + index / 2, is_new && half + index == 0);
            weights.decode_slice(left[index], index % 2, 2 * half + index / 2);
        }
#pragma unroll
        for (int eight = 0; eight < COUNT / 4; ++eight) {
            uint32 right[4];
            load_tokens(right, tokens, eight, half);
#pragma unroll
            for (int index = 0; index < 4; ++index) {
                mma<ELEMENT>((float (&)[4])accumulators[index % 2][4 * eight], left[index], right[index / 2 * 2],
                             right[index / 2 * 2 + 1]);
            }
        }
    }
}

// The tile at the least width that holds its tokens.
template <int WIDTH = TOKENS>
void multiply(const Gemm& problem, const LowRankTerm& term, const Tile& tile, int tokens, const char* stages) {
    if constexpr (WIDTH > GRANULE) {
        if (tokens <= WIDTH - GRANULE) return multiply<WIDTH - GRANULE>(problem, term, tile, tokens, stages);
    }
    const Loader<WIDTH> loader(problem, tile, tokens);
#pragma unroll
    for (int step = 0; step < STAGES - 1; ++step) loader.load(shared_address(stages) + step * STAGE_BYTES, step);
    float accumulators[2][WIDTH / 2] = {};
    Fragments weights = {};
    ScaledSums<WeightFormat::Recipe, 2> sums = {};
#pragma unroll 1
    for (int step = 0, stage = 0, freed = STAGES - 1; step < steps_of(problem); ++step) {
        wait_for_copies<STAGES - 2>();
        __syncthreads();
        loader.load(shared_address(stages) + freed * STAGE_BYTES, step + STAGES - 1);
        const char* start = stages + stage * STAGE_BYTES;
        const bool is_new = Layout::has_header(step);
        if (is_new) weights.load_header(start + TOKEN_BYTES, SLOT_BYTES, threadIdx.x);
        weights.load(start + TOKEN_BYTES + Layout::HEADER_BYTES, SLOT_BYTES, threadIdx.x);
        if constexpr (WIDTH <= SHORT_TOKENS && CAN_SCALE_SUMS<WeightFormat::Recipe, ELEMENT>) {
            StepInputs inputs[WIDTH / 8];
#pragma unroll
            for (int index = 0; index < WIDTH / 4; ++index)
                load_tokens(inputs[index / 2].words[index % 2], shared_address(start), index / 2, index % 2);
            sums.add_step(accumulators, weights, is_new, inputs);
        } else add_step(accumulators, weights, is_new, shared_address(start));
        freed = stage, stage = stage + 1 == STAGES ? 0 : stage + 1;
    }
    const UnitResults results{tile.group, tile.row, tokens, tile.column / TILE_OUTPUTS};
    if (LOW_RANK) add_low_rank(problem, term, results, accumulators, Fragments::RESTORE);
    store_results<Gemm::Activation>(problem, results, accumulators, Fragments::RESTORE);
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
gemm_repacked(const __grid_constant__ Gemm problem, const __grid_constant__ LowRankTerm term) {
    extern __shared__ __align__(1024) char stages[];
    wait_for_earlier_kernels();
    for_each_tile<TOKENS, TILE_OUTPUTS>(problem, [&](const Tile& found) {
        const Tile tile = found.uniform<Gemm>();
        multiply(problem, term, tile, min(tile.end - tile.row, TOKENS), stages);
        __syncthreads();
    });
}
