// The GEMM for Hopper: persistent and warp-specialised, with TMA loads and wgmma. This file puts its parts together.
//
// A block has one producer warpgroup and two consumers, each of which takes a slab of 64 rows by TILE_WEIGHTS weight
// rows. They meet in a pipeline of STAGES stages. In a cluster of two, the blocks take different rows and share the
// weights, each loading half of them for both.
//
// The host sets ELEMENT, TILE_WEIGHTS, CLUSTER, THIN, STAGES, RANK_SLICES and EPILOGUE, and for the backward epilogue
// BACKWARD_NONLINEARITY and BACKWARD_GATED. The parts get them as template arguments.
#include "gemm/sm90/backward_epilogue.cuh"
#include "gemm/sm90/consumer.cuh"
#include "gemm/sm90/main_loop_16.cuh"
#include "gemm/sm90/producer.cuh"

#include "gemm/variant.cuh"

using Config = TileConfig<Gemm, ELEMENT, TILE_WEIGHTS, CLUSTER, THIN>;
using Epilogue = Conditional<EPILOGUE == EpilogueKind::ActivationBackward, HandoverEpilogue<Config>,
                             StoreEpilogue<Config, EPILOGUE>>;
constexpr bool HAS_HELPER = Epilogue::HELPER_WARPGROUPS > 0;
// ptxas refuses a wgmma of the full width in a kernel that starts with 128 registers a thread.
using MainLoop = MainLoop16<Config, HAS_HELPER && TILE_WEIGHTS == 256 ? 2 : 1, RANK_SLICES>;
using Ring = Pipeline<MainLoop::Stage, STAGES, CLUSTER>;

constexpr int THREADS = WARPGROUP_THREADS * (1 + CONSUMERS + Epilogue::HELPER_WARPGROUPS);
constexpr int SHARED_BYTES = sizeof(Ring::Storage) + SWIZZLE_ALIGNMENT;

// For each thread of a warpgroup. The gather keeps its addresses in registers, and the decoder its next weights. A
// block starts with 4 * 128 or 3 * 168.
constexpr int PRODUCER_REGISTERS = MainLoop::DECODES ? 120 : GATHERED ? 56 : 40, HELPER_REGISTERS = 104;
constexpr int CONSUMER_REGISTERS = ((HAS_HELPER ? 512 - HELPER_REGISTERS : 504) - PRODUCER_REGISTERS) / CONSUMERS;
static_assert(CONSUMER_REGISTERS % 8 == 0 && !(HAS_HELPER && MainLoop::DECODES));

template <class Kind> Kind make_epilogue(const Gemm& problem, const EpilogueArguments& arguments, Staging staging) {
    if constexpr (Kind::HELPER_WARPGROUPS > 0) return {{staging}};
    else return {problem, arguments, staging};
}

template <class Kind>
void help(const Gemm& problem, const EpilogueArguments& arguments, const Ring& pipeline, int warp) {
    if constexpr (Kind::HELPER_WARPGROUPS > 0) {
        release_registers<HELPER_REGISTERS>();
        backpropagate<Config, Activation<BACKWARD_NONLINEARITY, BACKWARD_GATED>>(problem, arguments, pipeline.staging(),
                                                                                 warp);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
gemm_sm90(const __grid_constant__ Gemm problem, const __grid_constant__ EpilogueArguments arguments,
          const __grid_constant__ TensorMap x_map, const __grid_constant__ TensorMap weights_map,
          const __grid_constant__ LowRankMaps low_rank) {
    extern __shared__ char shared[];
    const Ring pipeline{{(shared_address(shared) + SWIZZLE_ALIGNMENT - 1) & ~(SWIZZLE_ALIGNMENT - 1u)}};
    const MainLoop::Maps maps{x_map, weights_map, low_rank};
    // Through a shuffle, the compiler knows that a whole warp has the same value.
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);

    if (threadIdx.x == 0) {
        maps.prefetch();
        pipeline.initialize(PRODUCER_ARRIVALS<MainLoop>, CONSUMER_WARPS);
        initialize_staging(pipeline.staging());
        Barrier::publish_initialization();
    }
    __syncthreads();
    if (CLUSTER > 1) synchronize_cluster();
    wait_for_earlier_kernels();

    if (warp < 4) {
        release_registers<PRODUCER_REGISTERS>();
        produce<MainLoop>(problem, maps, pipeline, warp);
    } else if (!HAS_HELPER || warp < 4 + CONSUMER_WARPS) {
        claim_registers<CONSUMER_REGISTERS>();
        consume<MainLoop>(make_epilogue<Epilogue>(problem, arguments, Staging(pipeline.staging(), warp - 4)), pipeline,
                          warp - 4);
    } else {
        help<Epilogue>(problem, arguments, pipeline, warp - 4 - CONSUMER_WARPS);
    }
}
