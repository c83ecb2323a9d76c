// The FP8 GEMM for sm_89 and later, on mma.sync, at any sizes and strides.
//
// It has the tiles, the arithmetic and the epilogue of swapped.cu. Its warps load the next step for themselves, and
// skip the tokens that a short group lacks.
#include "gemm/fp8/swapped_results.cuh"
#include "ptx/fp8.cuh"
#include "ptx/shared_pointer.cuh"

constexpr int THREADS = 32 * SWAPPED_WARPS;
static_assert(THREADS == 8 * ROWS, "a thread loads one chunk of a token");

static_assert(STAGE_STEPS == 1);

struct __align__(128) Shared {
    union {
        Fp8Stage stages[2];
        ResultRows results;
    };
    RowScales scales[2];
    MagnitudeTables magnitudes;
};
constexpr int SHARED_BYTES = sizeof(Shared);

// Brings 16 bytes of a `row` of `matrix` to shared memory, from byte `first` on. Those from `end` on are zero.
inline void load_chunk(uint32 to, const Matrix& matrix, const char* row, int first, int end) {
    if (matrix.aligned && (first + 16 <= end || first >= end)) {
        return copy_or_clear_async(to, first < end ? row + first : row, first < end);
    }
#pragma unroll 1
    for (int index = 0; index < 16; ++index) {
        *SharedPointer<char>{to + index} = first + index < end ? row[(first + index) * matrix.column_stride] : 0;
    }
}

// A thread's part in loading the steps of a tile.
struct Loader {
    static constexpr int ROW_CHUNKS = WEIGHT_BYTES / 16, PASSES = FP8_TILE_WEIGHTS * ROW_CHUNKS / THREADS;
    const Gemm& problem;
    const char *token, *weight_rows[PASSES], *x_scales, *weight_scales;
    bool has_token;
    // Scales wait in registers while the step before theirs is multiplied.
    float x_scale;
    uint32 weight_scale;

    static int row_of(int pass) { return (pass * THREADS + threadIdx.x) / ROW_CHUNKS; }

    Loader(const Gemm& problem, const Tile& tile) : problem(problem), has_token(tile.row + threadIdx.x / 8 < tile.end) {
        const int source = problem.source_row(min(tile.row + (int)threadIdx.x / 8, tile.end - 1));
        token = problem.x.at(source, 0), x_scales = problem.x_scales.at(source, 0);
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
            weight_rows[pass] = problem.weights_row(tile.group, weight_row(problem, tile, row_of(pass)));
        }
        weight_scales = problem.scales_row(tile.group, weight_row(problem, tile, threadIdx.x % FP8_TILE_WEIGHTS));
    }

    void start(Fp8Stage& stage, int step) {
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
            const int chunk = threadIdx.x % ROW_CHUNKS;
            load_chunk(shared_address(stage.weights) + weight_chunk(row_of(pass), chunk), problem.weights,
                       weight_rows[pass], step * WEIGHT_BYTES + 16 * chunk,
                       IS_MXFP4 ? problem.inputs / 2 : problem.inputs);
        }
        if (has_token) {
            load_chunk(shared_address(stage.x) + swizzled(threadIdx.x / 8, threadIdx.x % 8), problem.x, token,
                       step * FP8_STEP + threadIdx.x % 8 * 16, stored_inputs(problem));
        }
        commit_copies();
        x_scale = *(const float*)(x_scales + step * problem.x_scales.column_stride);
        if (threadIdx.x >= FP8_TILE_WEIGHTS) return;
        weight_scale = IS_MXFP4 ? 0 : ((const uint32*)weight_scales)[step];
#pragma unroll
        for (int block = 0; block < 4 && IS_MXFP4; ++block) {
            weight_scale |= (uint8)weight_scales[min(4 * step + block, problem.inputs / MX_BLOCK - 1)] << 8 * block;
        }
    }

    void finish(RowScales& scales) const {
        if (threadIdx.x % 8 == 0) scales.x[threadIdx.x / 8] = x_scale;
        if (threadIdx.x < FP8_TILE_WEIGHTS) scales.weights[threadIdx.x] = weight_scale;
        wait_for_copies<0>();
        __syncthreads();
    }
};

inline void
multiply_step(SwappedSums& sums, const Shared& shared, const LanePlace& place, int turn, int tokens, int inputs_left) {
    const Fp8Stage& stage = shared.stages[turn];
    const int lane = lane_index(), warp = threadIdx.x / 32;
    const RowScales& scales = shared.scales[turn];
    const WeightRows<true> rows(scales, place, inputs_left, 0);
    uint32 left[4][4];
    if constexpr (IS_MXFP4) rows.decode_fragments(left, stage, 0, shared.magnitudes);
#pragma unroll
    for (int slice = 0; slice < 4 && !IS_MXFP4; ++slice) {
        load_fragments<false>(left[slice],
                              shared_address(stage.weights) + swizzled(16 * warp + lane % 16, 2 * slice + lane / 16));
    }
#pragma unroll
    for (int first = 0; first < ROWS; first += 8) {
        if (first >= tokens) break;
        float partial[4] = {};
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            uint32 right[4];
            load_fragments<false>(right, shared_address(stage.x) + swizzled(first + lane % 8, 4 * half + lane / 8));
            mma_fp8(partial, left[2 * half], right[0], right[1]),
                mma_fp8(partial, left[2 * half + 1], right[2], right[3]);
        }
        rows.promote(sums, partial, scales, first);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) gemm_fp8_sm89(const Gemm problem) {
    extern __shared__ Shared dynamic_shared[];
    Shared& shared = dynamic_shared[0];
    const LanePlace place(threadIdx.x / 32);
    shared.magnitudes.fill();
    wait_for_earlier_kernels();

    for_each_tile<ROWS, FP8_TILE_OUTPUTS>(problem, [&](const Tile& tile) {
        Loader loader(problem, tile);
        const int steps = divide_up(problem.inputs, FP8_STEP);
        SwappedSums sums = {};
        // The previous tile's results lie where the stages do.
        __syncthreads();
        // The step before 0 only loads.
#pragma unroll 1
        for (int step = -1; step < steps; ++step) {
            const int next = step + 1;
            if (next < steps) loader.start(shared.stages[next % 2], next);
            if (step >= 0)
                multiply_step(sums, shared, place, step % 2, tile.end - tile.row, problem.inputs - step * FP8_STEP);
            if (next < steps) loader.finish(shared.scales[next % 2]);
        }
        store_swapped(problem, tile, sums, shared.results, threadIdx.x / 32);
    });
}
