// The Hopper GEMM for quantised weights and 16-bit tokens.
//
// It computes the transposed product, since only wgmma's left operand can come from registers. A producer fills a ring
// of stages with tokens, which it can gather. Each consumer warpgroup decodes 128 rows of weights and multiplies them
// by all of the tile's tokens. The wgmma's width is chosen for each tile, so a short group costs only its own length.
//
// If FUSED, one launch does both projections. Blocks then claim tiles from a counter, all of the first projection's
// before any of the second's, and a tile of the second waits until its group's activations are stored. So a block waits
// only for tiles that running blocks have claimed, and it needs no other block to be resident. The counter decides only
// which block computes a tile, so results repeat bit for bit.
//
// Weights are repacked, and then come through the ring too, or they are `Packed` in any format: see main_loop.cuh.
//
// The host also sets:
//   ELEMENT, OUT   the dtypes of the tokens and of the results, which is the same or f32
//   SAVES          whether the pre-activation is stored too
//   LOW_RANK       whether an adapter's term is added
//   TOKENS         the most tokens in a tile
//   GRANULE        the distance between the widths that are compiled
//   CONSUMERS      consumer warpgroups in a block
//   BLOCKS         blocks on a multiprocessor
//   PAIR_TABLE     whether short tiles look their codes up in repacked/pair_table.cuh
//   STAGES, DEPTH  the stages in the ring, and the steps in a stage, which divide those of each projection
//
// Inputs and outputs are multiples of 64, and the rows of all matrices but the bias start on 16 bytes.
#define CODEBOOK_IN_SHARED
#include "gemm/quantized/consumer.cuh"
#include "gemm/quantized/producer.cuh"

// In a block that has the multiprocessor to itself, the producer hands most of its registers to the consumers.
constexpr bool MOVES_REGISTERS = BLOCKS == 1;
constexpr int PRODUCER_REGISTERS = CONSUMERS == 2 ? 40 : 56;
constexpr int CONSUMER_REGISTERS = (65536 / THREADS / 8 * 8 * (CONSUMERS + 1) - PRODUCER_REGISTERS) / CONSUMERS / 8 * 8;

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
gemm_quantized(const __grid_constant__ Projections projections) {
    extern __shared__ Shared dynamic_shared[];
    // Without the shuffle, ptxas works this address out again in every step, from a slow special register.
    Shared& shared = *(Shared*)__cvta_shared_to_generic((uint32)uniform(shared_address(dynamic_shared)));
    const int warp = uniform(threadIdx.x / 32);

    if (warp == 0 && is_elected()) {
#pragma unroll 1
        for (int stage = 0; stage < STAGES; ++stage) {
            shared.full(stage).initialize(CONSUMERS + PRODUCER_THREADS);
            shared.empty(stage).initialize(CONSUMER_THREADS);
        }
    }
    // Bulk copies use the barriers too.
    fence_async_proxy();
    WeightFormat::prepare_block(), ShortLoop<WeightFormat>::prepare_block();
    wait_for_earlier_kernels();
    if (FUSED && threadIdx.x == THREADS - 1) shared.claimed = atomicAdd(projections.counters, 1);
    const GroupTable& groups = projections.both[0].groups;
#pragma unroll 1
    for (int group = threadIdx.x; group < min(groups.count, CACHED_GROUPS); group += THREADS) {
        const int start = groups.starts[group], length = groups.lengths[group];
        shared.starts[group] = start, shared.lengths[group] = length;
    }
    __syncthreads();

    if (warp < 4 * CONSUMERS) {
        if constexpr (MOVES_REGISTERS) claim_registers<CONSUMER_REGISTERS>();
        consume(projections, shared, (uint32)warp / 4);
    } else {
        if constexpr (MOVES_REGISTERS) release_registers<PRODUCER_REGISTERS>();
        produce(projections, shared, PRODUCER_WARPS == 1 ? 0 : warp - 4 * CONSUMERS);
    }
}
