// Fused attention for Hopper, on blocks of 64 and 128: persistent and warp-specialised, with TMA loads and wgmma.
//
// A thread block has one producer warpgroup, and a consumer for each 64 rows of a block. The host sets
// BLOCKS_PER_MULTIPROCESSOR, which may be 2 if there is one consumer.
#include "sparse/attention/passes.cuh"
#include "sparse/attention/sm90/engine.cuh"
#include "sparse/attention/sm90/producer.cuh"

static_assert(ALIGNED && STEP % 64 == 0 && WIDTH <= 256);

constexpr int THREADS = 128 * (1 + CONSUMERS), SHARED_BYTES = sizeof(Storage);

// For each thread of a warpgroup. A block starts with 3 * 168 or 2 * 128, or alone with one consumer, with all it
// needs.
constexpr bool MOVES_REGISTERS = CONSUMERS * BLOCKS_PER_MULTIPROCESSOR == 2;
constexpr int PRODUCER_REGISTERS = 24, CONSUMER_REGISTERS = CONSUMERS == 2 ? 240 : 232;

// A first task takes three dependent loads. This brings the last two into L2 while the first is under way.
inline void prefetch_pattern(const Index& index) {
    const int64 first = 32 * ((int64)(threadIdx.x - 128) * gridDim.x + blockIdx.x);
    if (first <= index.heads * index.rows) prefetch((const char*)&index.offsets[first]);
    if (first < index.entries) prefetch((const char*)&index.columns[first]);
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_MULTIPROCESSOR)
attention_sm90(const __grid_constant__ Attention problem, const __grid_constant__ Index index,
               const __grid_constant__ AttentionSchedule schedule, const __grid_constant__ AttentionMaps maps) {
    // Swizzled tiles must start where the swizzle does.
    extern __shared__ __align__(1024) char shared[];
    const Pipeline pipeline{{shared_address(shared)}};
    // Through a shuffle, the compiler knows that a whole warp has the same value.
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);

    if (threadIdx.x == 0) {
        pipeline.initialize();
        Barrier::publish_initialization();
    } else if (threadIdx.x == 32) {
        for (int side = 0; side < OWN_SIDES; ++side) prefetch_map(maps.own[side]);
        for (const TensorMap& map : maps.streamed) prefetch_map(map);
    }
    __syncthreads();
    wait_for_earlier_kernels();

    if (warp < 4) {
        if constexpr (MOVES_REGISTERS) release_registers<PRODUCER_REGISTERS>();
        if (warp == 0) find_tasks(problem, index, schedule, pipeline);
        else if (warp == 1) load_own(problem, maps, pipeline);
        else if (warp == 2) load_streamed<KEY_SIDE>(problem, index, maps.streamed[KEY_SIDE], pipeline);
        else load_streamed<VALUE_SIDE>(problem, index, maps.streamed[VALUE_SIDE], pipeline);
    } else {
        prefetch_pattern(index);
        if constexpr (MOVES_REGISTERS) claim_registers<CONSUMER_REGISTERS>();
        WgmmaEngine engine{pipeline, warp - 4};
        if (engine.unit() == 1) engine.pass_turn();
        for (; engine.pipeline.has_task(); engine.pipeline.tasks.release()) run_item(engine, problem);
    }
}
