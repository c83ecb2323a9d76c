// Fused attention with mma.sync, for sm_80 and later, any size of block and any strides.
//
// The host sets OWN_IN_REGISTERS, which saves reading the own rows again at each step.
#include "ptx/copies.cuh"
#include "sparse/attention/double_buffer.cuh"
#include "sparse/attention/fragments.cuh"
#include "sparse/attention/passes.cuh"

template <int ROWS> void copy_tile(Tile<ROWS> tile, const Stack& stack, const char* corner, int width) {
    constexpr int ROWS_AT_ONCE = THREADS / 8;
    static_assert(ROWS % ROWS_AT_ONCE == 0);
#pragma unroll(ALIGNED ? ROWS : 1)
    for (int first = 0; first < ROWS; first += ROWS_AT_ONCE) {
        const int row = first + threadIdx.x / 8;
        const char* from = corner + row * stack.strides[2];
#pragma unroll
        for (int panel = 0; panel < WIDTH / 64; ++panel) {
            const uint32 to = tile.panel(panel) + swizzled(row, threadIdx.x % 8);
            const int column = 64 * panel + threadIdx.x % 8 * 8;
            if constexpr (ALIGNED) copy_or_clear_async(to, from + 2 * column, column < width);
            else store_chunk(to, load_run<8>(stack, from, column, width).words);
        }
    }
}

struct MmaEngine : DoubleBuffer<Tile> {
    using Weights = Fragments<STEP>;
    Fragments<WIDTH> own_fragments[OWN_SIDES];

    void wait_for_own() {
        DoubleBuffer::wait_for_own();
        if constexpr (OWN_IN_REGISTERS) {
#pragma unroll
            for (int side = 0; side < OWN_SIDES; ++side) own_fragments[side].load(own_tile(side), row_in_tile());
        }
    }

    template <int SIDE> void start_scoring(Scores& scores, StreamedTile tile) const {
        const int lane = lane_index();
#pragma unroll
        for (float& score : scores) score = 0;
#pragma unroll
        for (int slice = 0; slice < WIDTH / 16; ++slice) {
            uint32 left[4], right[4];
            if constexpr (OWN_IN_REGISTERS) {
                for (int word = 0; word < 4; ++word) left[word] = own_fragments[SIDE].slices[slice][word];
            } else {
                load_fragments<false>(left, own_tile(SIDE).chunk(row_in_tile() + lane % 16, 2 * slice, lane / 16));
            }
#pragma unroll
            for (int row = 0; row < STEP; row += 16) {
                load_fragments<false>(right, tile.chunk(row + lane / 16 * 8 + lane % 8, 2 * slice, lane / 8 % 2));
                mma<ELEMENT>(part_of<4>(scores, row / 2), left, right[0], right[1]);
                mma<ELEMENT>(part_of<4>(scores, row / 2 + 4), left, right[2], right[3]);
            }
        }
    }

    void start_accumulating(Sums& sums, const Weights& weights, StreamedTile tile) const {
        const int lane = lane_index();
#pragma unroll
        for (int slice = 0; slice < STEP / 16; ++slice) {
#pragma unroll
            for (int chunk = 0; chunk < WIDTH / 8; chunk += 2) {
                uint32 right[4];
                load_fragments<true>(right, tile.chunk(16 * slice + lane % 16, chunk, lane / 16));
                mma<ELEMENT>(part_of<4>(sums, 4 * chunk), weights.slices[slice], right[0], right[1]);
                mma<ELEMENT>(part_of<4>(sums, 4 * chunk + 4), weights.slices[slice], right[2], right[3]);
            }
        }
    }

    static bool is_known_finite(StreamedTile tile) { return !__any_sync(ALL_LANES, finds_non_finite<32>(tile)); }
    static void accumulate_visible(Sums& sums, const Weights& weights, StreamedTile tile) {
        accumulate_on_plain_cores(sums, weights, tile, {warp_row()});
    }

    template <int SIDE> static void store_half(ResultRow<SIDE> result, const Sums& sums, int half, float factor) {
        store_accumulators(result, sums, half, factor);
    }
};

constexpr int SHARED_BYTES = MmaEngine::SHARED_BYTES;

extern "C" __global__ void __launch_bounds__(THREADS)
attention_sm80(const __grid_constant__ Attention problem, const __grid_constant__ Index index,
               const __grid_constant__ AttentionSchedule schedule) {
    extern __shared__ __align__(128) char shared[];
    wait_for_earlier_kernels();
    MmaEngine engine{{problem, index, schedule, shared_address(shared)}};
    engine.start_item();
    run_item(engine, problem);
}
