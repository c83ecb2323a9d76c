// The Hopper GEMM's shared memory, and the ring of stages in it that joins the producer to the consumers.
#pragma once
#include "gemm/sm90/staging.cuh"

// A stage's full barrier completes when its operands have landed, and its empty barrier when every consumer warp of the
// cluster has read them.
struct __align__(16) StageHeader {
    BarrierPair barriers;
    // A tile's first stage says which tile it is, so that only the producer spends time and registers on scheduling.
    // A negative group says that there are no more.
    Tile tile;
};

struct NoScales {};

// `Stage` is the main loop's: the operands of one step. Their `Scales` lie apart, because a stage's size is rounded up.
template <class Stage, int STAGES, class Scales, class EpilogueStorage> struct SharedStorage {
    Stage stages[STAGES];
    EpilogueStorage staging;
    StageHeader headers[STAGES];
    Scales scales[STAGES];
};

// The 128-byte swizzle repeats after this many bytes, and swizzled tiles must start where it does.
constexpr int SWIZZLE_ALIGNMENT = 1024;

// One thread's position in the ring. The producer and the consumers each walk it with a copy of their own.
template <class Stage, int STAGES, int CLUSTER, class Scales = NoScales, class EpilogueStorage = StagingStorage>
struct Pipeline {
    using Storage = SharedStorage<Stage, STAGES, Scales, EpilogueStorage>;
    static_assert(STAGES >= 2, "a consumer keeps one step in flight while it starts the next");
    static_assert(sizeof(Stage) % SWIZZLE_ALIGNMENT == 0);

    SharedPointer<Storage> storage;
    int index = 0, parity = 0;

    SharedPointer<Stage> stage() const { return storage.field(&Storage::stages)[index]; }
    SharedPointer<Scales> scales() const { return storage.field(&Storage::scales)[index]; }
    SharedPointer<EpilogueStorage> staging() const { return storage.field(&Storage::staging); }
    SharedPointer<StageHeader> header() const { return storage.field(&Storage::headers)[index]; }
    Barrier full() const { return full_barrier(header().field(&StageHeader::barriers)); }
    Barrier empty() const { return empty_barrier(header().field(&StageHeader::barriers)); }
    Tile& tile() const { return *header().field(&StageHeader::tile); }

    // One thread calls this, before the block synchronises.
    void initialize(int producer_arrivals, int consumer_warps) const {
        for (Pipeline each = *this; each.parity == 0; each.advance()) {
            each.full().initialize(producer_arrivals);
            each.empty().initialize(consumer_warps * CLUSTER);
        }
    }

    void advance() {
        if (++index == STAGES) index = 0, parity ^= 1;
    }
    void wait_until_full() const { full().wait(parity); }
    // On the first lap, this passes at once.
    void wait_until_empty() const { empty().wait(parity ^ 1); }

    // For the producer: waits until the consumers have released every stage.
    void drain() const {
        Pipeline each = *this;
        for (int stage = 0; stage < STAGES; ++stage, each.advance()) each.wait_until_empty();
    }

    // A whole consumer warp gives a stage back, by its `empty` barrier, to the producers of all the cluster's blocks.
    static void release(Barrier empty) {
        const int lane = lane_index();
        if constexpr (CLUSTER == 1) {
            if (lane == 0) empty.arrive();
        } else if (lane < CLUSTER) empty.arrive_at(lane);
    }
};

// An empty group takes one step too, whose boxes are all zeros.
template <int STEP> int steps_of(const Tile& tile) { return max(divide_up(tile.input_end - tile.input, STEP), 1); }
