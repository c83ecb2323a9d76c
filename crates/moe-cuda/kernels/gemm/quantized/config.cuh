// The settings of the Hopper GEMM for quantised weights, and what its warps share. See kernel.cu.
#pragma once
#include "gemm/quantized/low_rank.cuh"
#include "ptx/copies.cuh"
#include "ptx/sm90.cuh"

constexpr bool REPACKED = WeightFormat::INTERLEAVED_ROWS > 1;

// Blocks that share a multiprocessor have short tiles, whose tokens one warp can copy.
constexpr int PRODUCER_WARPS = BLOCKS == 1 ? 4 : 1, PRODUCER_THREADS = 32 * PRODUCER_WARPS;
constexpr int CONSUMER_THREADS = 128 * CONSUMERS, THREADS = CONSUMER_THREADS + PRODUCER_THREADS;

struct Projections {
    // The second is used only if FUSED. It reads the first's results, and has no gather and no activation.
    Gemm both[2];
    // If FUSED, zeros at the launch. The first counts the tiles that blocks have claimed. The one at 1 + a group's
    // first row adds up the tokens that each warp of the first projection has stored.
    uint32* counters;
    // Used only with LOW_RANK, which is never FUSED.
    LowRankTerm term;
};

// Some tokens of one group, by CONSUMERS units of its weights.
struct __align__(16) TokenTile {
    // A tile without tokens says that there are no more.
    int row, tokens, unit, group, group_start, projection;

    bool is_second() const { return FUSED && projection != 0; }
    bool is_gated() const { return GATED && !is_second(); }
    const Gemm& problem(const Projections& projections) const { return projections.both[is_second()]; }
};

// Through a shuffle, the compiler knows that a whole warp has the same value.
inline int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }

// The producer scans the groups for each tile, so it keeps the first of them in shared memory.
constexpr int CACHED_GROUPS = 512 / BLOCKS;

// `Packed` weights are copied a span of steps at a time, which is a whole number of blocks in every format.
constexpr int SPAN_STEPS = 4, SPAN_INPUTS = SPAN_STEPS * PANEL_STEP, SPAN_BYTES = WeightFormat::bytes_of(SPAN_INPUTS);
// Eight rows are read at once, and the padding puts them on different banks.
constexpr int SPAN_PITCH = SPAN_BYTES + (SPAN_BYTES % 32 == 0 ? 16 : 0);

// The room for weights in shared memory.
template <class Format, bool = REPACKED> struct WeightSlots {
    // As they are stored. If a stage starts without a header, the room for that stays empty.
    char stages[STAGES][CONSUMERS][2][Format::Layout::bytes_of(DEPTH)];
};
template <class Format> struct WeightSlots<Format, false> {
    // A warp reads one span of its 32 rows while the next arrives.
    char spans[4 * CONSUMERS][2][32][SPAN_PITCH];
};

struct __align__(1024) Shared {
    // In the 128-byte swizzle, which repeats every 1024 bytes.
    char tokens[STAGES][DEPTH][TOKENS * 128];
    WeightSlots<WeightFormat> weights;
    // A tile's first stage says which it is, so that only the producer spends time and registers on finding tiles.
    TokenTile tiles[STAGES];
    uint64 full_barriers[STAGES], empty_barriers[STAGES];
    int starts[CACHED_GROUPS], lengths[CACHED_GROUPS];
    uint32 claimed;

    Barrier full(int stage) const { return {shared_address(full_barriers + stage)}; }
    Barrier empty(int stage) const { return {shared_address(empty_barriers + stage)}; }
};
constexpr int SHARED_BYTES = sizeof(Shared);
static_assert(STAGES >= 2);

// One thread's position in the ring of stages.
struct Position {
    int stage = 0, parity = 0;

    void advance() {
        if (++stage == STAGES) stage = 0, parity ^= 1;
    }
};
