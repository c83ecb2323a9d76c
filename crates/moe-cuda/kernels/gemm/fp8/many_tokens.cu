// The FP8 GEMM on Hopper for long groups.
//
// It has the producer, the scheduler and the pipeline of gemm/sm90. Each consumer warpgroup takes 64 tokens, in two
// passes of two panels, because registers have room for the partial sums of only one. While a warpgroup promotes those,
// the other has the tensor cores.
//
// A pass's accumulators rest while the other pass is multiplied, so the epilogue runs then: for the first pass in a
// tile's last step, and for the second in the next tile's first.
//
// The host also sets ELEMENT, the 16-bit dtype of the results or of the pre-activation; STAGES; and SCALES_BY, which
// weights share a scale.
#include "gemm/fp8/staged_epilogue.cuh"
#include "gemm/sm90/consumer.cuh"
#include "ptx/fp8.cuh"

static_assert(ROWS == BLOCK_ROWS && STAGE_STEPS == 1 && !IS_MXFP4 && !X_INTERLEAVED && !OUT_INTERLEAVED);

constexpr bool ROW_SCALES = SCALES_BY == ScalesBy::StepOfRow;
using Loads = Fp8Loads<ROW_SCALES ? FP8_TILE_WEIGHTS : PANELS, !GATHERED>;
using Ring = Pipeline<Fp8Stage, STAGES, CLUSTER, Loads::Scales>;
constexpr int THREADS = WARPGROUP_THREADS * (1 + CONSUMERS), SHARED_BYTES = sizeof(Ring::Storage);

// One step of a consumer warp. It calls `while_busy(pass)` while the tensor cores work on that pass.
template <bool IS_FIRST, class WhileBusy>
void multiply_step(PanelSums (&accumulators)[PANELS], Ring& pipeline, int warp, WhileBusy while_busy) {
    const auto stage = pipeline.stage();
    const auto& scales = (*pipeline.scales()).steps[0];
    const SharedOperand<> tokens{stage.field(&Fp8Stage::x).address + warp / 4 * SLAB * FP8_STEP};
    auto release = [&] { __syncwarp(), Ring::release(pipeline.empty()); };
    pipeline.wait_until_full();
    // Gathered rows arrive as ordinary writes.
    if (GATHERED) fence_async_proxy();
#pragma unroll
    for (int pass = 0; pass < 2; ++pass) {
        float partial[2 * PANEL_SUMS];
        start_fp8_product(partial, tokens, {stage.address + 2 * pass * PANEL * FP8_STEP});
        while_busy(pass);
        // For the lane's two tokens in each of the pass's panels.
        float factors[4];
#pragma unroll
        for (int index = 0; index < 4; ++index) {
            factors[index] = scales.x[16 * warp + lane_index() / 4 + index % 2 * 8];
            if (SCALES_BY == ScalesBy::Block) factors[index] *= decode<F32>(scales.weights[2 * pass + index / 2]);
        }
        pin_registers(factors);
        wait_for_wgmmas<0>();
        pin_registers(partial);
        if (pass == 1 && !ROW_SCALES) release();
#pragma unroll
        for (int index = 0; index < 2 * PANEL_SUMS; ++index) {
            if constexpr (ROW_SCALES) {
                // Otherwise ptxas loads all these scales at once, and spills.
                if (index % 16 == 0) __syncwarp();
                const float2 pair = ((const float2*)scales.weights)[pass * PANEL + index / 4 * 4 + lane_index() % 4];
                partial[index] *= index % 2 == 0 ? pair.x : pair.y;
            }
            float& sum = accumulators[2 * pass + index / PANEL_SUMS][index % PANEL_SUMS];
            const float factor = factors[index / PANEL_SUMS * 2 + index / 2 % 2];
            sum = IS_FIRST ? partial[index] * factor : fmaf(partial[index], factor, sum);
        }
        pin_registers(accumulators[2 * pass]), pin_registers(accumulators[2 * pass + 1]);
    }
    if (ROW_SCALES) release();
    pipeline.advance();
}

// Waits for the next tile in which the warp's slab has rows. Until then it only keeps the pipeline going.
inline bool receive_own_tile(Ring& pipeline, Tile& tile, int warp) {
    while (receive_tile(pipeline, tile)) {
        if (slab_row(tile, warp / 4) < tile.end) return true;
#pragma unroll 1
        for (int left = steps_of<FP8_STEP>(tile); left > 0; --left, pipeline.advance()) {
            pipeline.wait_until_full();
            __syncwarp();
            Ring::release(pipeline.empty());
        }
    }
    return false;
}

// A tile has at least two steps. The first and the last have code of their own: if a branch in the loop changed the
// accumulators, ptxas would copy them all in every step.
inline void consume(StagedEpilogue epilogue, Ring pipeline, int warp) {
    PanelSums accumulators[PANELS] = {};
    for (Tile tile; receive_own_tile(pipeline, tile, warp);) {
        multiply_step<true>(accumulators, pipeline, warp, [&](int pass) {
            if (pass == StagedEpilogue::LAST_CHANCE) epilogue.finish<1>(accumulators);
        });
        epilogue.take(tile, warp);
#pragma unroll 1
        for (int left = steps_of<FP8_STEP>(tile) - 2; left > 0; --left) {
            multiply_step<false>(accumulators, pipeline, warp, [](int) {});
        }
        multiply_step<false>(accumulators, pipeline, warp, [&](int pass) {
            if (pass == 1) epilogue.finish<0>(accumulators);
        });
    }
    epilogue.finish<1>(accumulators);
    wait_for_store_sources<0>();
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
gemm_fp8_many_tokens(const __grid_constant__ Gemm problem, const __grid_constant__ TensorMap x_map,
                     const __grid_constant__ TensorMap weights_map, const __grid_constant__ TensorMap out_map,
                     const __grid_constant__ TensorMap pre_activation_map, const int early_stages) {
    extern __shared__ __align__(SWIZZLE_ALIGNMENT) char shared[];
    const Ring pipeline{{__shfl_sync(ALL_LANES, shared_address(shared), 0)}};
    run_block<Loads, CONSUMERS, GATHERED ? 56 : 40>(
        problem, {x_map, weights_map, early_stages}, pipeline, [&](int warp) {
            consume({problem, out_map, pre_activation_map, Staging(pipeline.staging(), warp)}, pipeline, warp);
        });
}
