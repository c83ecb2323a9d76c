// The FP8 GEMM on Hopper with the weights as wgmma's left operand, and ROWS tokens as its right.
//
// That suits short groups, and lets MXFP4 be decoded in registers. A step is a chain of short waits, so each panel has
// a warpgroup of its own, and those fill each other's gaps.
//
// It has the producer, the scheduler and the pipeline of gemm/sm90. The host also sets STAGES.
#include "gemm/fp8/loads.cuh"
#include "gemm/fp8/swapped_results.cuh"
#include "gemm/sm90/consumer.cuh"
#include "ptx/fp8.cuh"

struct EpilogueStorage {
    ResultRows results;
    MagnitudeTables magnitudes;
};

using Loads = Fp8Loads<FP8_TILE_WEIGHTS, false>;
using Ring = Pipeline<Fp8Stage, STAGES, CLUSTER, Loads::Scales, EpilogueStorage>;
constexpr int THREADS = WARPGROUP_THREADS * (1 + PANELS), SHARED_BYTES = sizeof(Ring::Storage);
// Beside the sums of more tokens, registers have room for only half of their partial sums.
constexpr int PASS_TOKENS = ROWS <= 64 ? ROWS : ROWS / 2;
static_assert(CLUSTER == 1);

template <bool HAS_FACTORS>
void multiply_step(SwappedSums& sums, const Ring& pipeline, int step, int warp, const LanePlace& place, int tokens,
                   int inputs_left, uint32 common) {
    const auto stage = pipeline.stage();
    const RowScales& scales = (*pipeline.scales()).steps[step];
    const WeightRows<HAS_FACTORS> rows(scales, place, inputs_left, common);
    uint32 fragments[4][4];
    if constexpr (IS_MXFP4) {
        rows.decode_fragments(fragments, *stage, step, (*pipeline.staging()).magnitudes);
        // Otherwise the compiler may sink the decoding between the wgmmas, which ptxas then serialises.
#pragma unroll
        for (int index = 0; index < 16; ++index) asm volatile("" : "+r"(fragments[index / 4][index % 4]));
    }
#pragma unroll
    for (int first = 0; first < ROWS; first += PASS_TOKENS) {
        if (first > 0 && first >= tokens) break;
        const SharedOperand<> right{stage.field(&Fp8Stage::x).address + (step * ROWS + first) * FP8_STEP};
        float partial[PASS_TOKENS / 2];
        if constexpr (IS_MXFP4) start_fp8_product(partial, fragments, right);
        else start_fp8_product(partial, SharedOperand<>{stage.address + warp / 4 * PANEL * WEIGHT_BYTES}, right);
        wait_for_wgmmas<0>();
        pin_registers(partial);
#pragma unroll
        for (int token = 0; token < PASS_TOKENS; token += 8)
            rows.promote(sums, partial + token / 2, scales, first + token);
        pin_registers(sums);
    }
}

// Multiplies a stage that is full, and releases it.
template <bool HAS_FACTORS>
void multiply_stage(SwappedSums& sums, Ring& pipeline, int warp, const LanePlace& place, int tokens, int inputs_left,
                    uint32 common) {
    // The tokens arrive as ordinary writes.
    fence_async_proxy();
    // Unrolled, long tiles would spill.
#pragma unroll(ROWS > 64 ? 1 : STAGE_STEPS)
    for (int step = 0; step < STAGE_STEPS; ++step, inputs_left -= FP8_STEP) {
        if (step > 0 && inputs_left <= 0) break;
        multiply_step<HAS_FACTORS>(sums, pipeline, step, warp, place, tokens, inputs_left, common);
    }
    __syncwarp();
    Ring::release(pipeline.empty());
    pipeline.advance();
}

inline void multiply_tile(SwappedSums& sums, Ring& pipeline, const Tile& tile, int warp) {
    const LanePlace place(warp);
    int left = tile.input_end;
    if constexpr (IS_MXFP4) {
        auto common = [&] { return (*pipeline.scales()).commons[warp / 4]; };
        const uint32 exponent = __shfl_sync(ALL_LANES, common().value, 0);
#pragma unroll 1
        for (; left > 0; left -= Loads::STEP) {
            pipeline.wait_until_full();
            if (!__all_sync(ALL_LANES, common().fits)) break;
            multiply_stage<false>(sums, pipeline, warp, place, tile.end - tile.row, left, exponent);
        }
#pragma unroll
        for (float& sum : sums) sum *= common_factor(exponent);
    }
#pragma unroll 1
    for (; left > 0; left -= Loads::STEP) {
        pipeline.wait_until_full();
        multiply_stage<true>(sums, pipeline, warp, place, tile.end - tile.row, left, 0);
    }
}

inline void consume(const Gemm& problem, Ring pipeline, int warp) {
    // Through a shuffle, ptxas knows that a whole warp has the same value. It forgets that in the epilogue's branches.
    auto uniform = [](int value) { return __shfl_sync(ALL_LANES, value, 0); };
    for (Tile tile; receive_tile(pipeline, tile);) {
        pipeline.index = uniform(pipeline.index), pipeline.parity = uniform(pipeline.parity);
        SwappedSums sums = {};
        multiply_tile(sums, pipeline, tile, warp);
        store_swapped(problem, tile, sums, (*pipeline.staging()).results, warp);
        __syncwarp();
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
gemm_fp8_swapped(const __grid_constant__ Gemm problem, const __grid_constant__ TensorMap weights_map,
                 const int early_stages) {
    extern __shared__ __align__(SWIZZLE_ALIGNMENT) char shared[];
    const Ring pipeline{{__shfl_sync(ALL_LANES, shared_address(shared), 0)}};
    (*pipeline.staging()).magnitudes.fill();
    run_block<Loads, PANELS, 64>(problem, {weights_map, weights_map, early_stages}, pipeline,
                                 [&](int warp) { consume(problem, pipeline, warp); });
}
