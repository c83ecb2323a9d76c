// The grouped matmul of quantised weights and bf16 tokens, for Hopper.
//
// It computes the transposed product, since only wgmma's left operand can come from registers. A producer fills a ring
// of stages, each DEPTH steps deep: weights as they are stored, by bulk copies, and tokens by cp.async, which can gather.
// Each consumer warpgroup decodes one panel and multiplies it by all of the tile's tokens. The wgmma's width is chosen
// for each tile, so a short group costs only its own length.
//
// One launch can do both projections. Blocks then claim tiles from a counter, all of the first projection's before any of
// the second's, and a tile of the second waits until its group's activations are stored. So a block waits only for tiles
// that running blocks have claimed, and it needs no other block to be resident.
//
// The host defines:
//   FORMAT       one of formats.cuh
//   PROJECTIONS  FIRST, SECOND or BOTH
//   TOKENS       the most tokens in a tile
//   GRANULE      the distance between the widths that are compiled
//   PANELS       consumer warpgroups in a block
//   BLOCKS       blocks on a multiprocessor
//   DEPTH        steps in a stage, which divides the steps of each projection
#include "formats.cuh"
#include "scheduler.cuh"
#include "wgmma.cuh"

using Weights = FORMAT;
enum Projections : int { FIRST, SECOND, BOTH };
static_assert(TOKENS % GRANULE == 0 && GRANULE % 8 == 0);
static_assert(DEPTH % Weights::HEADER_STEPS == 0 || Weights::HEADER_STEPS % DEPTH == 0, "a header never falls inside a stage at a varying place");

// Blocks that share a multiprocessor have short tiles, whose tokens one warp can copy.
constexpr int PRODUCER_WARPS = BLOCKS == 1 ? 4 : 1;
constexpr int PRODUCERS = 32 * PRODUCER_WARPS, CONSUMERS = 128 * PANELS, THREADS = CONSUMERS + PRODUCERS;
// With long tiles, the producer hands most of its registers to the consumers, which need about TOKENS + 64.
constexpr bool MOVES_REGISTERS = BLOCKS == 1 && TOKENS + 64 > 65536 / THREADS;
constexpr int PRODUCER_REGISTERS = 40;
constexpr int CONSUMER_REGISTERS = (65536 / THREADS / 8 * 8 * (PANELS + 1) - PRODUCER_REGISTERS) / PANELS / 8 * 8;

// A panel's part of a stage. If the stage starts without a header, the room for that is left empty.
constexpr int SLOT_BYTES = Weights::offset_of(DEPTH);
// A multiprocessor has 228 KiB, of which the driver takes one for each block.
constexpr int RING_BYTES = 228 * 1024 / BLOCKS - 1024 - sizeof(GroupTable) - 16;
constexpr int STAGES = RING_BYTES / (DEPTH * TOKENS * 128 + PANELS * SLOT_BYTES + sizeof(Tile) + 2 * sizeof(Barrier));
static_assert(STAGES >= 2 && STAGES <= THREADS);

struct __align__(1024) Shared {
    // In the 128-byte swizzle, which repeats every 1024 bytes.
    char tokens[STAGES][DEPTH][TOKENS * 128];
    char weights[STAGES][PANELS][SLOT_BYTES];
    // A tile's first stage says which it is, so that only the producer spends time and registers on finding tiles.
    Tile tiles[STAGES];
    Barrier full[STAGES], empty[STAGES];
    GroupTable table;
    uint32 claimed;
};

struct Position {
    int stage = 0, parity = 0;

    DEVICE void advance() {
        if (++stage == STAGES) stage = 0, parity ^= 1;
    }
};

DEVICE int projection_of(const Tile& tile) { return PROJECTIONS == BOTH ? tile.projection : PROJECTIONS; }
DEVICE int panels_of(const Projection& projection) { return (projection.weight_rows + PANEL_ROWS - 1u) / PANEL_ROWS; }
DEVICE int steps_of(const Projection& projection) { return (uint32)projection.inputs / STEP; }

// A producer thread's share of a tile's tokens. Eight threads cover a row of a step.
// Rows past the tile's end keep what they held: each is a column of the product, and those are never stored.
struct TokenCopies {
    static constexpr int PASS_ROWS = PRODUCERS / 8, PASSES = divide_up(TOKENS, PASS_ROWS);
    // In chunks of 16 bytes, which takes half the registers of a pointer.
    uint32 sources[PASSES];
    int thread, rows_left;
    const uint4* columns;

    DEVICE TokenCopies(const Problem& problem, const Tile& tile, int thread) : thread(thread), rows_left(tile.tokens - thread / 8) {
        const Projection& projection = problem.projections[projection_of(tile)];
        columns = (const uint4*)projection.x + thread % 8;
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
            const int row = tile.row + min(pass * PASS_ROWS + thread / 8, tile.tokens - 1);
            sources[pass] = (projection_of(tile) == FIRST ? problem.token_of_row[row] : row) * ((uint32)projection.inputs / 8);
        }
    }

    DEVICE void copy_stage(char (&to)[DEPTH][TOKENS * 128]) {
#pragma unroll
        for (int index = 0; index < PASSES * DEPTH; ++index) {
            const int pass = index / DEPTH, step = index % DEPTH, row = pass * PASS_ROWS % 8 + thread / 8;
            const uint32 chunk = shared_address(to[step]) + pass * PASS_ROWS / 8 * 1024 + row * 128 + (thread ^ row) % 8 * 16;
            copy_chunk(chunk, columns + sources[pass] + 8 * step, pass * PASS_ROWS < rows_left);
        }
        columns += 8 * DEPTH;
        // Otherwise the compiler keeps a pointer for each pass.
        asm volatile("" : "+l"(columns));
    }
};

DEVICE void load_tile(const Problem& problem, Shared& shared, const Tile& tile, int warp, Position& at) {
    const Projection& projection = problem.projections[projection_of(tile)];
    const int steps = steps_of(projection), panels = panels_of(projection), panel_bytes = Weights::offset_of(steps);
    const int present = min(PANELS, panels - tile.panel), length = shared.table.lengths[tile.group];
    const char* weights = projection.weights + (int64)(tile.group * panels + tile.panel) * panel_bytes;

    if (PROJECTIONS == SECOND) wait_for_earlier_kernels();
    if (PROJECTIONS == BOTH && tile.projection == SECOND) {
        const uint32 all_stored = length * 4 * panels_of(problem.projections[FIRST]);
        while (__any_sync(ALL_LANES, load_acquiring(problem.counters->stored + tile.group) != all_stored)) __nanosleep(100);
    }

    const uint64 policy = cache_policy(length <= TOKENS);
    TokenCopies tokens(problem, tile, threadIdx.x % PRODUCERS);
#pragma unroll 1
    for (int step = 0; step < steps; step += DEPTH, at.advance()) {
        const int skipped = DEPTH % Weights::HEADER_STEPS == 0 || Weights::has_header(step) ? 0 : Weights::HEADER_BYTES, bytes = SLOT_BYTES - skipped;
        shared.empty[at.stage].wait(at.parity ^ 1);
        if (warp == 0 && is_elected()) {
            if (step == 0) shared.tiles[at.stage] = tile;
            shared.full[at.stage].arrive_expecting(present * bytes);
#pragma unroll
            for (int panel = 0; panel < PANELS; ++panel) {
                if (panel < present) copy_bulk(shared.weights[at.stage][panel] + skipped, weights + (int64)panel * panel_bytes, bytes, shared.full[at.stage], policy);
            }
        }
        weights += bytes;
        tokens.copy_stage(shared.tokens[at.stage]);
        shared.full[at.stage].arrive_after_copies();
    }
}

// The number of the block's next tile, in all the producer's threads.
DEVICE uint32 claim_tile(const Problem& problem, Shared& shared, int warp) {
    if (PRODUCER_WARPS == 1) return uniform(lane_index() == 0 ? atomicAdd(&problem.counters->claimed_tiles, 1) : 0);
    synchronize_threads<PRODUCERS>(1);
    if (warp == 0 && lane_index() == 0) shared.claimed = atomicAdd(&problem.counters->claimed_tiles, 1);
    synchronize_threads<PRODUCERS>(1);
    return shared.claimed;
}

DEVICE void produce(const Problem& problem, Shared& shared, int warp) {
    Scheduler<TOKENS, GRANULE, PANELS> scheduler;
    Position at;
    Tile tile;
    tile.projection = FIRST;
    uint32 number = PROJECTIONS == BOTH ? shared.claimed : blockIdx.x, tiles_before = 0;
    while (true) {
        const int panels = panels_of(problem.projections[projection_of(tile)]);
        if (scheduler.find(shared.table, problem.groups, panels, number - tiles_before, tile)) {
            load_tile(problem, shared, tile, warp, at);
            number = PROJECTIONS == BOTH ? claim_tile(problem, shared, warp) : number + gridDim.x;
            continue;
        }
        tiles_before += scheduler.count(panels);
        if (PROJECTIONS != BOTH || tile.projection == SECOND) break;
        scheduler = {}, tile.projection = SECOND;
    }
    shared.empty[at.stage].wait(at.parity ^ 1);
    if (warp == 0 && is_elected()) shared.tiles[at.stage].tokens = 0, shared.full[at.stage].arrive();
    shared.full[at.stage].arrive();

    // Every block makes one claim past the last tile. After the last such claim, no block looks at the counters.
    if (PROJECTIONS == BOTH && number == tiles_before + gridDim.x - 1) {
        for (int group = threadIdx.x % PRODUCERS; group < problem.groups; group += PRODUCERS) problem.counters->stored[group] = 0;
        problem.counters->claimed_tiles = 0;
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
}

// A thread has four adjacent weight rows, so it stores straight from its registers, and a warp fills whole sectors.
template <int WIDTH, bool GATED> DEVICE void store(const Projection& projection, const Tile& tile, const float (&accumulators)[2][WIDTH / 2]) {
    const int weight_row = tile.panel * PANEL_ROWS + threadIdx.x / 4 * 4, first_token = threadIdx.x % 4 * 2;
    const bool inside = weight_row < projection.weight_rows;
    const uint2 stored = projection.bias && inside ? *(const uint2*)(projection.bias + tile.group * projection.weight_rows + weight_row) : uint2{0, 0};
    const float bias[4] = {from_bf16(stored.x), from_bf16(stored.x >> 16), from_bf16(stored.y), from_bf16(stored.y >> 16)};
    const uint32 pitch = 2 * projection.weight_rows >> GATED;
    char* out = (char*)projection.out + (uint64)pitch * (tile.row + first_token) + (2 * weight_row >> GATED);
    // Otherwise the compiler works it out again for each store.
    asm volatile("" : "+l"(out));
    const int tokens_left = inside ? tile.tokens - first_token : 0;
#pragma unroll
    for (int index = 0; index < WIDTH / 4; ++index) {
        const int token = index / 2 * 8 + index % 2;
        auto sum = [&](int row) { return fmaf(accumulators[row / 2][index / 2 * 4 + row % 2 * 2 + index % 2], RESTORE, bias[row]); };
        const bool wanted = token < WIDTH - GRANULE ? inside : token < tokens_left;
        if (GATED) store_if(wanted, out + (uint64)pitch * token, to_pair(swiglu(sum(0), sum(1)), swiglu(sum(2), sum(3))));
        else store_if(wanted, out + (uint64)pitch * token, uint2{to_pair(sum(0), sum(1)), to_pair(sum(2), sum(3))});
    }
}

template <int WIDTH> DEVICE void multiply(const Problem& problem, Shared& shared, const Tile& tile, int panel, Position& at) {
    // Left undefined for the first wgmma to overwrite, the accumulators of all widths would count as live at once.
    float accumulators[2][WIDTH / 2] = {};
    // Of two slices: one is in flight while the next is decoded.
    uint32 fragments[2][2][4] = {};
    Weights weights = {};
    const int steps = steps_of(problem.projections[projection_of(tile)]);
    __builtin_assume(steps > 0);
    // Through a shuffle, this stays in a register instead of being read from a special one in every stage.
    const int thread = __shfl_sync(ALL_LANES, threadIdx.x % 128, lane_index());
    int previous = 0;
#pragma unroll 1
    for (int first_step = 0; first_step < steps; first_step += DEPTH, previous = at.stage, at.advance()) {
        shared.full[at.stage].wait(at.parity);
        // cp.async's writes count as ordinary ones.
        fence_for_async_units();
#pragma unroll
        for (int index = 0; index < DEPTH * SLICES; ++index) {
            const int step = index / SLICES, slice = index % SLICES;
            if (slice == 0) {
                const bool has_header = Weights::has_header(step) && (DEPTH >= Weights::HEADER_STEPS || Weights::has_header(first_step));
                const char* codes = shared.weights[at.stage][panel] + Weights::offset_of(step + 1) - Weights::STEP_BYTES;
                weights.load(codes - Weights::HEADER_BYTES, codes, thread, has_header);
                weights.scales.prepare(has_header);
            }
            auto& left = fragments[index % 2];
            const uint64 right = describe_tile(shared.tokens[at.stage], step * TOKENS * 128 + slice * 32);
            weights.decode(left[0], 0, slice), weights.decode(left[1], 1, slice);
            begin_wgmmas();
            wgmma<WIDTH>(accumulators[0], left[0], right), wgmma<WIDTH>(accumulators[1], left[1], right);
            commit_wgmmas();
            wait_for_wgmmas<1>();
            if (index > 0) continue;
            // That wait ended the last wgmmas of the stage before.
            if (first_step > 0) shared.empty[previous].arrive();
#pragma unroll
            for (const auto& fragment : fragments[1]) mention_fragment(fragment, problem.groups < 0);
        }
    }
    wait_for_wgmmas<0>();
    pin_registers(accumulators[0]), pin_registers(accumulators[1]);
    shared.empty[previous].arrive();
    if (projection_of(tile) == FIRST) store<WIDTH, true>(problem.projections[FIRST], tile, accumulators);
    else store<WIDTH, false>(problem.projections[SECOND], tile, accumulators);
}

// Multiplies at the least width that holds the tile.
template <int WIDTH = TOKENS> DEVICE void dispatch(const Problem& problem, Shared& shared, const Tile& tile, int panel, Position& at) {
    if (WIDTH == GRANULE || tile.tokens > WIDTH - GRANULE) multiply<WIDTH>(problem, shared, tile, panel, at);
    else if constexpr (WIDTH > GRANULE) dispatch<WIDTH - GRANULE>(problem, shared, tile, panel, at);
}

DEVICE void consume(const Problem& problem, Shared& shared, int panel) {
    for (Position at;;) {
        shared.full[at.stage].wait(at.parity);
        const Tile tile = shared.tiles[at.stage];
        if (tile.tokens == 0) return;
        const Projection& projection = problem.projections[projection_of(tile)];
        const bool present = tile.panel + panel < panels_of(projection);
        if (present) dispatch(problem, shared, tile, panel, at);
        else {
            // A warpgroup past the last panel only keeps the ring going.
#pragma unroll 1
            for (int step = 0; step < steps_of(projection); step += DEPTH, at.advance()) {
                shared.full[at.stage].wait(at.parity);
                shared.empty[at.stage].arrive();
            }
        }
        if (PROJECTIONS == BOTH && tile.projection == FIRST && present) {
            __syncwarp();
            if (is_elected()) add_releasing(problem.counters->stored + tile.group, tile.tokens);
        }
    }
}

extern "C" {
__device__ LaunchShape launch_shape = {THREADS, sizeof(Shared), BLOCKS};

__global__ void __launch_bounds__(THREADS, BLOCKS) matmul(const __grid_constant__ Problem problem) {
    extern __shared__ Shared dynamic_shared[];
    // Without the shuffle, ptxas works this address out again in every step, from a slow special register.
    Shared& shared = *(Shared*)__cvta_shared_to_generic((uint32)uniform(shared_address(dynamic_shared)));
    const int warp = uniform(threadIdx.x / 32);

    if (threadIdx.x < STAGES) shared.full[threadIdx.x].initialize(1 + PRODUCERS), shared.empty[threadIdx.x].initialize(CONSUMERS);
    // Bulk copies use the barriers too.
    fence_for_async_units();
    // The first projection lets the second start only once the groups are written. So the second may read them at once.
    if (PROJECTIONS != SECOND) wait_for_earlier_kernels();
    let_next_kernel_start();
    if (PROJECTIONS == BOTH && threadIdx.x == CONSUMERS) shared.claimed = atomicAdd(&problem.counters->claimed_tiles, 1);
#pragma unroll 1
    for (int group = threadIdx.x; group < problem.groups; group += THREADS) {
        const int start = problem.starts[group], length = problem.lengths[group];
        shared.table.starts[group] = start, shared.table.lengths[group] = length;
    }
    __syncthreads();

    if (warp < 4 * PANELS) {
        if constexpr (MOVES_REGISTERS) claim_registers<CONSUMER_REGISTERS>();
        consume(problem, shared, (uint32)warp / 4);
    } else {
        if constexpr (MOVES_REGISTERS) release_registers<PRODUCER_REGISTERS>();
        produce(problem, shared, warp - 4 * PANELS);
    }
}
}
