// The producer: it finds the block's tiles, and fills the ring with their tokens and their repacked weights.
#pragma once
#include "gemm/quantized/scheduler.cuh"

// The start of a tile's token in x. It is in chunks of 16 bytes, which takes half the registers of a pointer.
inline uint32 source_of(const Gemm& problem, const TokenTile& tile, int token) {
    const int row = tile.row + min(token, tile.tokens - 1);
    return (tile.is_second() ? row : problem.source_row(row)) * (uint32)(problem.x.row_stride >> 4);
}

// A thread's share of a tile's tokens. Eight threads cover a row of a step, and each fills one chunk of 16 bytes.
// Rows past the tile's end keep what they held: each is a column of the product, and those are never stored.
struct TokenCopies {
    static constexpr int PASS_ROWS = PRODUCER_THREADS / 8, PASSES = divide_up(TOKENS, PASS_ROWS);
    uint32 sources[PASSES];
    int thread, rows_left;
    const uint4* columns;

    TokenCopies(const Gemm& problem, const TokenTile& tile, int thread)
        : thread(thread), rows_left(tile.tokens - thread / 8), columns((const uint4*)problem.x.data + thread % 8) {
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass)
            sources[pass] = source_of(problem, tile, pass * PASS_ROWS + thread / 8);
    }

    void copy_stage(char (&to)[DEPTH][TOKENS * 128]) {
#pragma unroll
        for (int index = 0; index < PASSES * DEPTH; ++index) {
            const int pass = index / DEPTH, step = index % DEPTH, row = pass * PASS_ROWS % 8 + thread / 8;
            const uint32 chunk = shared_address(to[step]) + pass * PASS_ROWS / 8 * 1024 + swizzled(row, thread % 8);
            copy_async_if<16>(pass * PASS_ROWS < rows_left, chunk, columns + sources[pass] + 8 * step);
        }
        columns += 8 * DEPTH;
        // Otherwise the compiler keeps a pointer for each pass.
        asm volatile("" : "+l"(columns));
    }
};

inline void synchronize_producer() { asm volatile("bar.sync 1, %0;" ::"n"(PRODUCER_THREADS) : "memory"); }

// With `Packed` weights, lane q of a quad has the 16 inputs from 16 * q on, and the tensor cores match its pair j with
// word q of chunk j. So a stage's tokens are put into that order once they have landed, while the next stage's arrive.
struct LandingStage {
    int stage = -1, tokens;

    // Follows the start of the copies into `next`.
    void pass_on(Shared& shared, int warp, LandingStage next) {
        static_assert(REPACKED || STAGES >= 3, "consumers release a stage only after they have started the next");
        commit_copies();
        if (stage >= 0) {
            wait_for_copies<1>();
            synchronize_producer();
            permute(shared_address(shared.tokens[stage]), warp);
            shared.full(stage).arrive();
        }
        *this = next;
    }

    // ldmatrix gives a lane the same word of four chunks, which is one chunk of the result.
    void permute(uint32 start, int warp) const {
        // Adjacent quads take rows that are four apart, so that they store to different banks.
        auto row_of = [](uint32 quad) { return quad / 2 + quad % 2 * 4; };
        const uint32 lane = lane_index(), from = swizzled(row_of(lane % 8), lane / 8 * 2);
        const uint32 to = swizzled(row_of(lane / 4), lane % 4);
#pragma unroll 1
        for (int row = 8 * warp; row < tokens; row += 8 * PRODUCER_WARPS) {
            uint32 chunks[2][4];
            load_fragments<false>(chunks[0], start + 128 * row + from);
            load_fragments<false>(chunks[1], start + 128 * row + (from ^ 16));
            __syncwarp();
            store_chunk(start + 128 * row + to, chunks[0]), store_chunk(start + 128 * row + (to ^ 64), chunks[1]);
        }
    }
};

// One thread starts the bulk copies of a stage's repacked weights, for the tile's `present` units.
template <class Format>
void copy_weights(const Gemm& problem, Shared& shared, const TokenTile& tile, int present, int step, int stage,
                  uint64 policy) {
    using Layout = typename Format::Layout;
    static_assert(DEPTH % Layout::HEADER_STEPS == 0 || Layout::HEADER_STEPS % DEPTH == 0,
                  "a header has a fixed place in a stage");
    const int skipped = DEPTH % Layout::HEADER_STEPS == 0 || Layout::has_header(step) ? 0 : Layout::HEADER_BYTES;
    const int bytes = Layout::bytes_of(DEPTH) - skipped;
    const uint32 panel_bytes = Layout::bytes_of(steps_of(problem));
    const char* first = problem.weights_of(tile.group) + Layout::bytes_of(step);
    const WeightSlots<Format>& slots = shared.weights;
    shared.full(stage).arrive_expecting(2 * present * bytes);
#pragma unroll
    for (int index = 0; index < 2 * CONSUMERS; ++index) {
        if (index / 2 >= present) break;
        const uint32 panel = panel_of(problem, tile.is_gated(), tile.unit + index / 2, index % 2);
        copy_bulk(shared_address(slots.stages[stage][index / 2][index % 2]) + skipped,
                  first + (uint64)panel * panel_bytes, bytes, shared.full(stage), policy);
    }
}

// Consumers copy `Packed` weights for themselves. The producer is some steps ahead of them, so it asks L2 for a tile's
// start.
inline void prefetch_weights(const Gemm& problem, const TokenTile& tile, int present) {
    const int thread = threadIdx.x % PRODUCER_THREADS;
#pragma unroll 1
    for (int unit = tile.unit; unit < tile.unit + present; ++unit) {
        const int row =
            panel_of(problem, tile.is_gated(), unit, thread / PANEL_ROWS) * PANEL_ROWS + thread % PANEL_ROWS;
        prefetch(problem.weights_row(tile.group, row)), prefetch(problem.scales_row(tile.group, row));
    }
}

inline void load_tile(const Projections& projections, Shared& shared, const TokenTile& tile, int group_length, int warp,
                      Position& at, LandingStage& landing) {
    const Gemm& problem = tile.problem(projections);
    const int steps = steps_of(problem), present = min(CONSUMERS, units_of(problem, tile.is_gated()) - tile.unit);
    if (tile.is_second()) {
        const uint32 all_stored = (uint32)group_length * 4 * units_of(projections.both[0], GATED);
        while (__any_sync(ALL_LANES, load_acquiring(projections.counters + 1 + tile.group_start) != all_stored))
            __nanosleep(100);
    }
    const uint64 policy = cache_policy(group_length <= TOKENS);
    if constexpr (!REPACKED) prefetch_weights(problem, tile, present);
    TokenCopies tokens(problem, tile, threadIdx.x % PRODUCER_THREADS);
#pragma unroll 1
    for (int step = 0; step < steps; step += DEPTH, at.advance()) {
        shared.empty(at.stage).wait(at.parity ^ 1);
        if (warp == 0 && is_elected()) {
            if (step == 0) shared.tiles[at.stage] = tile;
            if constexpr (REPACKED) copy_weights<WeightFormat>(problem, shared, tile, present, step, at.stage, policy);
            else shared.full(at.stage).arrive();
        }
        tokens.copy_stage(shared.tokens[at.stage]);
        if constexpr (REPACKED) shared.full(at.stage).arrive_after_copies();
        else landing.pass_on(shared, warp, {at.stage, tile.tokens});
    }
}

// The number of the block's next tile, in all the producer's threads.
inline uint32 claim_tile(const Projections& projections, Shared& shared, int warp) {
    if constexpr (PRODUCER_WARPS == 1) return uniform(lane_index() == 0 ? atomicAdd(projections.counters, 1) : 0);
    synchronize_producer();
    if (warp == 0 && lane_index() == 0) shared.claimed = atomicAdd(projections.counters, 1);
    synchronize_producer();
    return shared.claimed;
}

inline void produce(const Projections& projections, Shared& shared, int warp) {
    const CachedGroups groups = {projections.both[0].groups, shared, projections.both[0].groups.count};
    TokenTileScheduler scheduler;
    Position at;
    LandingStage landing;
    TokenTile tile;
    tile.projection = 0;
    uint32 number = FUSED ? shared.claimed : blockIdx.x, tiles_before = 0;
    while (true) {
        const int units = units_of(tile.problem(projections), tile.is_gated());
        if (int group_length; scheduler.find(groups, units, number - tiles_before, tile, group_length)) {
            load_tile(projections, shared, tile, group_length, warp, at, landing);
            number = FUSED ? claim_tile(projections, shared, warp) : number + gridDim.x;
        } else if (FUSED && !tile.is_second())
            tiles_before = scheduler.count(units), scheduler = {}, tile.projection = 1;
        else break;
    }
    if constexpr (!REPACKED) landing.pass_on(shared, warp, {});
    shared.empty(at.stage).wait(at.parity ^ 1);
    if (warp == 0 && is_elected()) shared.tiles[at.stage].tokens = 0, shared.full(at.stage).arrive();
    shared.full(at.stage).arrive();
    asm volatile("cp.async.wait_all;" ::: "memory");
}
