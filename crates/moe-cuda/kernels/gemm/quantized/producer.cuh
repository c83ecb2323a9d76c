// The producer: it finds the block's tiles, and fills the ring with their tokens and their repacked weights.
#pragma once
#include "gemm/quantized/scheduler.cuh"

// The start of a tile's token in x. It is in chunks of 16 bytes, which takes half the registers of a pointer.
inline uint32 source_of(const Gemm& problem, const TokenTile& tile, int token) {
    const int row = tile.row + min(token, tile.tokens - 1);
    return (tile.is_second() ? row : problem.source_row(row)) * (uint32)(problem.x.row_stride >> 4);
}

// Keeps a value in a register. Otherwise the compiler works it out again, or a part of it, at each use.
inline uint32 pinned(uint32 value) {
    asm volatile("" : "+r"(value));
    return value;
}
inline const char* pinned(const char* pointer) {
    asm volatile("" : "+l"(pointer));
    return pointer;
}

// A thread's share of a tile's tokens. Eight threads cover a row of a step, and each fills one chunk of 16 bytes.
// Rows past the tile's end keep what they held: each is a column of the product, and those are never stored.
struct TokenCopies {
    static constexpr int PASS_ROWS = PRODUCER_THREADS / 8, PASSES = divide_up(TOKENS, PASS_ROWS);
    uint32 sources[PASSES], own_chunk;
    int tokens, rows_left;
    const char* columns;

    TokenCopies(const Gemm& problem, const TokenTile& tile, int thread)
        : own_chunk(pinned(swizzled(thread / 8, thread % 8))), tokens(tile.tokens), rows_left(tile.tokens - thread / 8),
          columns(problem.x.data + thread % 8 * 16) {
        // The eight threads of a row each find the source of another pass.
        uint32 found;
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
            if (pass % 8 == 0) found = source_of(problem, tile, (pass + thread % 8) * PASS_ROWS + thread / 8);
            sources[pass] = __shfl_sync(ALL_LANES, found, pass % 8, 8);
        }
    }

    void copy_stage(char (&to)[DEPTH][TOKENS * 128]) {
        // A pass that starts in the middle of eight rows has the other half of the swizzle.
        const uint32 starts[2] = {pinned(shared_address(to) + own_chunk),
                                  pinned(shared_address(to) + (own_chunk ^ 64))};
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
            const int row = pass * PASS_ROWS;
            // Most short tiles are far from full.
            if (PRODUCER_WARPS == 1 && row > 0 && row % 8 == 0 && row >= tokens) break;
            const char* from = columns + 16ull * sources[pass];
#pragma unroll
            for (int step = 0; step < DEPTH; ++step)
                copy_async_if<16>(row < rows_left, starts[row % 8 / 4] + (step * TOKENS + row) * 128,
                                  from + 128 * step);
        }
        columns = pinned(columns + 128 * DEPTH);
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

// The bulk copies of one unit's repacked weights, which one thread starts. Each consumer has a producer warp for this.
template <class Format, bool = REPACKED> struct WeightCopies {
    using Layout = typename Format::Layout;
    static_assert(DEPTH % Layout::HEADER_STEPS == 0 || Layout::HEADER_STEPS % DEPTH == 0,
                  "a header has a fixed place in a stage");
    static_assert(CONSUMERS <= PRODUCER_WARPS);
    const char* panels[2];
    uint64 policy;

    WeightCopies(const Gemm& problem, const TokenTile& tile, int warp, bool is_read_once)
        : policy(cache_policy(is_read_once)) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const uint32 panel = panel_of(problem, tile.is_gated(), tile.unit + warp, half);
            panels[half] = pinned(problem.weights_of(tile.group) + (uint64)panel * Layout::bytes_of(steps_of(problem)));
        }
    }

    void copy_stage(Shared& shared, int stage, int warp, int step) const {
        const int skipped = DEPTH % Layout::HEADER_STEPS == 0 || Layout::has_header(step) ? 0 : Layout::HEADER_BYTES;
        const int bytes = Layout::bytes_of(DEPTH) - skipped;
        const WeightSlots<Format>& slots = shared.weights;
        shared.full(stage).arrive_expecting(2 * bytes);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            copy_bulk(shared_address(slots.stages[stage][warp][half]) + skipped, panels[half] + Layout::bytes_of(step),
                      bytes, shared.full(stage), policy);
        }
    }
};

// Consumers copy `Packed` weights for themselves. The producer is some steps ahead of them, so it asks L2 for a tile's
// start.
template <class Format> struct WeightCopies<Format, false> {
    WeightCopies(const Gemm& problem, const TokenTile& tile, int, bool) {
        const int thread = threadIdx.x % PRODUCER_THREADS;
        const int end = min(tile.unit + CONSUMERS, units_of(problem, tile.is_gated()));
#pragma unroll 1
        for (int unit = tile.unit; unit < end; ++unit) {
            const int row =
                panel_of(problem, tile.is_gated(), unit, thread / PANEL_ROWS) * PANEL_ROWS + thread % PANEL_ROWS;
            prefetch(problem.weights_row(tile.group, row)), prefetch(problem.scales_row(tile.group, row));
        }
    }

    void copy_stage(Shared& shared, int stage, int, int) const { shared.full(stage).arrive(); }
};

// The next tile is claimed this many stages before the end of the current one, which hides the counter's latency.
constexpr int CLAIM_STAGES = 2;

// If FUSED, it returns the number of the block's next tile, in the producer's first thread.
inline uint32 load_tile(const Projections& projections, Shared& shared, const TokenTile& tile, int group_length,
                        int warp, Position& at, LandingStage& landing) {
    const Gemm& problem = tile.problem(projections);
    const int steps = steps_of(problem), claiming_step = max(steps - CLAIM_STAGES * DEPTH, 0);
    const bool is_present = tile.unit + warp < units_of(problem, tile.is_gated());
    const WeightCopies<WeightFormat> weights(problem, tile, warp, group_length <= TOKENS);
    if (tile.is_second()) {
        const uint32 all_stored = (uint32)group_length * 4 * units_of(projections.both[0], GATED);
        while (__any_sync(ALL_LANES, load_acquiring(projections.counters + 1 + tile.group_start) != all_stored))
            __nanosleep(100);
    }
    TokenCopies tokens(problem, tile, threadIdx.x % PRODUCER_THREADS);
    uint32 claimed = 0;
#pragma unroll 1
    for (int step = 0; step < steps; step += DEPTH, at.advance()) {
        shared.empty(at.stage).wait(at.parity ^ 1);
        if (warp < CONSUMERS && is_elected()) {
            if (warp == 0 && step == 0) shared.tiles[at.stage] = tile;
            if (is_present) weights.copy_stage(shared, at.stage, warp, step);
            else shared.full(at.stage).arrive();
        }
        tokens.copy_stage(shared.tokens[at.stage]);
        if constexpr (REPACKED) shared.full(at.stage).arrive_after_copies();
        else landing.pass_on(shared, warp, {at.stage, tile.tokens});
        if (FUSED && step == claiming_step) count_if(threadIdx.x == CONSUMER_THREADS, projections.counters, claimed);
    }
    return claimed;
}

// Gives all the producer's threads the number that its first has `claimed`.
inline uint32 share_claim(Shared& shared, uint32 claimed) {
    if constexpr (PRODUCER_WARPS == 1) return uniform(claimed);
    synchronize_producer();
    if (threadIdx.x == CONSUMER_THREADS) shared.claimed = claimed;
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
            const uint32 claimed = load_tile(projections, shared, tile, group_length, warp, at, landing);
            number = FUSED ? share_claim(shared, claimed) : number + gridDim.x;
        } else if (FUSED && !tile.is_second())
            tiles_before = scheduler.count(units), scheduler = {}, tile.projection = 1;
        else break;
    }
    if constexpr (!REPACKED) landing.pass_on(shared, warp, {});
    shared.empty(at.stage).wait(at.parity ^ 1);
    if (warp < CONSUMERS && is_elected()) {
        if (warp == 0) shared.tiles[at.stage].tokens = 0;
        shared.full(at.stage).arrive();
    }
    shared.full(at.stage).arrive();
    asm volatile("cp.async.wait_all;" ::: "memory");
}
