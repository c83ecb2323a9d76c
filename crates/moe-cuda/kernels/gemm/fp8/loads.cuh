// What the producer of gemm/sm90 loads for the two FP8 GEMMs on Hopper: weights, tokens and their scales.
//
// The host sets CLUSTER.
#pragma once
#include "gemm/fp8/fragments.cuh"
#include "gemm/sm90/gather.cuh"
#include "gemm/sm90/producer.cuh"
#include "ptx/copies.cuh"

// The exponents of a row of MXFP4, a word for each step. A row may start anywhere in a word, which cp.async cannot
// follow, so whole words pass through registers.
struct ExponentStream {
    const uint32* start;
    uint32 shift, last, words[STAGE_STEPS + 1];

    void open(const char* row, int inputs) {
        const uint32 skipped = (uint64)row % 4;
        start = (const uint32*)(row - skipped), shift = 8 * skipped;
        last = (skipped + inputs / MX_BLOCK - 1) / 4;
        words[STAGE_STEPS] = start[0];
#pragma unroll 1
        for (uint32 word = 8; word <= last; word += 8) prefetch((const char*)(start + word));
    }

    // For the stage that starts at `first_step`.
    void load(uint32 first_step) {
        words[0] = words[STAGE_STEPS];
#pragma unroll
        for (int step = 1; step <= STAGE_STEPS; ++step) words[step] = start[min(first_step + step, last)];
    }

    uint32 of(int step) const { return __funnelshift_r(words[step], words[step + 1], shift); }
};

// By a whole warp, which has a step's exponents for a panel, two rows to a lane.
inline void follow_exponents(CommonExponent& common, bool is_first, uint32 first, uint32 second) {
    constexpr uint32 RADIUS = EXACT_DISTANCE / 2;
    static_assert(RADIUS == 7);
    if (is_first) {
        // In each half, the high byte decides. Later steps may have exponents of up to four more.
        const uint32 halves = __vmaxu2(__vmaxu2(first, first << 8), __vmaxu2(second, second << 8));
        common = {(uint16)min(max(warp_max(max(halves, halves << 16)) >> 24, 3u) + 4, 247u), true};
    }
    const uint32 centres = (common.value - RADIUS) * 0x01010101;
    if (__any_sync(ALL_LANES,
                   (__vabsdiffu4(first, centres) | __vabsdiffu4(second, centres)) & ~(RADIUS * 0x01010101))) {
        common.fits = false;
    }
}

// There are WEIGHT_SCALES in a step. If X_BY_TMA, tokens come as one box, which needs them to be in order.
template <int WEIGHT_SCALES, bool X_BY_TMA> struct Fp8Loads {
    struct Config {
        using Problem = Gemm;
        static constexpr int TILE_ROWS = ROWS, TILE_OUTPUTS = FP8_TILE_OUTPUTS, CLUSTER = ::CLUSTER;
        static constexpr bool THIN = false;
    };
    using Scales = StageScales<WEIGHT_SCALES>;
    static constexpr int STEP = STAGE_STEPS * FP8_STEP, OWN_SCALES = divide_up(WEIGHT_SCALES, WARPGROUP_THREADS);
    static constexpr bool COPIES = true, DECODES = false;

    struct Maps {
        const TensorMap &x, &weights;
        // The stages of the first tile whose weights are brought to L2 while the kernel before this one drains.
        int early_stages;

        void prefetch() const {
            prefetch_map(weights);
            if (X_BY_TMA) prefetch_map(x);
        }
    };

    // See gemm/sm90/main_loop_16.cuh.
    struct Loader {
        const Gemm& problem;
        const Tile& tile;
        GatherRows<Gemm, ROWS, 1> gather;
        // Each thread copies the scales of one token, and of OWN_SCALES rows of weights.
        const char *x_scale, *weight_scales[OWN_SCALES];
        ExponentStream streams[OWN_SCALES];
        // Of the panel that has the warp's number.
        CommonExponent common;

        Loader(const Gemm& problem, const Tile& tile)
            : problem(problem), tile(tile), gather(problem, tile),
              x_scale(problem.x_scales.at(problem.source_row(min(tile.row + (int)threadIdx.x, tile.end - 1)), 0)) {
#pragma unroll
            for (int own = 0; own < OWN_SCALES; ++own) {
                const int index = scale_index(own) % WEIGHT_SCALES;
                const int row = weight_row(problem, tile, index * (FP8_TILE_WEIGHTS / WEIGHT_SCALES));
                weight_scales[own] = problem.scales_row(tile.group, row);
                if (IS_MXFP4) streams[own].open(weight_scales[own], problem.inputs);
            }
        }

        static int scale_index(int own) { return (threadIdx.x / 32 * OWN_SCALES + own) * 32 + lane_index(); }

        Corner corner_of(int panel, int input) const {
            return {(int)WeightFormat::bytes_of(input), panel_row(problem, tile, panel), tile.group};
        }

        void open(const Maps& maps) const {
            const int input = threadIdx.x / PANELS * STEP;
            if (threadIdx.x < PANELS * maps.early_stages && input < problem.inputs && tile.row < tile.end) {
                prefetch_box(maps.weights, corner_of(threadIdx.x % PANELS, input));
            }
            __syncwarp();
            wait_for_earlier_kernels();
        }

        void prepare(int input) {
#pragma unroll
            for (int own = 0; own < OWN_SCALES && IS_MXFP4; ++own) streams[own].load((uint32)input / FP8_STEP);
        }

        void
        load_boxes(const Maps& maps, SharedPointer<Fp8Stage> stage, Barrier full, int input, bool multicasts) const {
            if (tile.row >= tile.end) return full.arrive();
            full.arrive_expecting(X_BY_TMA ? sizeof(Fp8Stage) : sizeof(Fp8Stage::weights));
#pragma unroll
            for (int panel = 0; panel < PANELS; ++panel) {
                const uint32 to = stage.address + panel * PANEL * WEIGHT_BYTES;
                if (!multicasts) load_box(to, maps.weights, corner_of(panel, input), full);
                else if (panel / 2 == block_rank<CLUSTER>())
                    multicast_box(to, maps.weights, corner_of(panel, input), full);
            }
            if (X_BY_TMA) load_box(stage.field(&Fp8Stage::x).address, maps.x, {input, tile.row}, full);
        }

        template <class Pipeline> void copy(const Pipeline& pipeline, int first_input) {
#pragma unroll
            for (int step = 0; step < STAGE_STEPS; ++step) {
                const int input = first_input + step * FP8_STEP;
                if (step > 0 && input >= problem.inputs) break;
                if (!X_BY_TMA) gather.copy(shared_address((*pipeline.stage()).x[step]), input, stored_inputs(problem));
                copy_scales((*pipeline.scales()).steps[step], step, input);
            }
            if (IS_MXFP4 && lane_index() == 0) (*pipeline.scales()).commons[threadIdx.x / 32] = common;
            if (IS_MXFP4) pipeline.full().arrive_after_copies_and_stores();
            else pipeline.full().arrive_after_copies();
        }

        void copy_scales(StepScales<WEIGHT_SCALES>& scales, int step, uint32 input) {
            copy_async_if<4>(threadIdx.x < ROWS, shared_address(scales.x + threadIdx.x), x_scale);
            x_scale += problem.x_scales.column_stride;
#pragma unroll
            for (int own = 0; own < OWN_SCALES; ++own) {
                const int index = scale_index(own);
                if constexpr (IS_MXFP4) scales.weights[index] = streams[own].of(step);
                else {
                    copy_async_if<4>(index < WEIGHT_SCALES, shared_address(scales.weights + index),
                                     weight_scales[own] + (uint32)problem.scales.column_stride * (input / FP8_STEP));
                }
            }
            if constexpr (IS_MXFP4) follow_exponents(common, input == 0, streams[0].of(step), streams[1].of(step));
        }
    };
};

// Sets up the block's `pipeline`, and then runs the producer or, in the other WARPGROUPS, `consume(warp)`.
// Those get all the registers but the producer's.
template <class Loads, int WARPGROUPS, int PRODUCER_REGISTERS, class Pipeline, class Consume>
void run_block(const Gemm& problem, const typename Loads::Maps& maps, const Pipeline& pipeline, Consume consume) {
    // Through a shuffle, the compiler knows that a whole warp has the same value.
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
    if (threadIdx.x == 0) {
        maps.prefetch();
        pipeline.initialize(PRODUCER_ARRIVALS<Loads>, 4 * WARPGROUPS);
        Barrier::publish_initialization();
    }
    __syncthreads();
    if (CLUSTER > 1) synchronize_cluster();
    // A producer that starts early waits in `Loader::open`. Its fence drops what L1 may hold of an older routing.
    if (warp >= 4 || maps.early_stages == 0) wait_for_earlier_kernels();
    else __threadfence();

    if (warp < 4) {
        release_registers<PRODUCER_REGISTERS>();
        produce<Loads>(problem, maps, pipeline, warp);
    } else {
        constexpr int ALL_REGISTERS = 512 / (1 + WARPGROUPS) / 8 * 8 * (1 + WARPGROUPS);
        claim_registers<(ALL_REGISTERS - PRODUCER_REGISTERS) / WARPGROUPS / 8 * 8>();
        consume(warp - 4);
    }
}
