// The shared memory of attention on Hopper, and the four rings in it that join the producers to the consumers.
//
// The host sets OWN_STAGES, KEY_STAGES and VALUE_STAGES.
#pragma once
#include "ptx/shared_pointer.cuh"
#include "ptx/sm90.cuh"
#include "ptx/tma.cuh"
#include "sparse/attention/fragments.cuh"

constexpr int CONSUMERS = BLOCK / 64, CONSUMER_WARPS = 4 * CONSUMERS, LOADER_WARPS = 3, TASK_STAGES = 4;
using OwnTile = Tile<BLOCK>;
using StreamedTile = Tile<STEP>;

constexpr int stages_of(int side) { return side == KEY_SIDE ? KEY_STAGES : VALUE_STAGES; }

template <int STAGES> struct RingBarriers {
    uint64 full[STAGES], empty[STAGES];
};

// One thread's position in a ring. A stage is full when its contents have landed, and empty when each reading warp has
// released it.
template <int STAGES> struct Ring {
    SharedPointer<RingBarriers<STAGES>> barriers;
    int stage = 0, parity = 0;

    Barrier full() const { return {barriers.field(&RingBarriers<STAGES>::full)[stage].address}; }
    Barrier empty() const { return {barriers.field(&RingBarriers<STAGES>::empty)[stage].address}; }

    // One thread calls this, before the block synchronises.
    void initialize(int reading_warps) const {
        for (Ring each = *this; each.parity == 0; each.advance()) {
            each.full().initialize(1);
            each.empty().initialize(reading_warps);
        }
    }

    void advance() {
        if (++stage == STAGES) stage = 0, parity ^= 1;
    }
    void wait_until_full() const { full().wait(parity); }
    // On the first lap, this passes at once.
    void wait_until_empty() const { empty().wait(parity ^ 1); }

    // A whole warp calls this.
    void release() { empty().arrive_for_warp(), advance(); }
};

// The streamed stages of the key side come before those of the value side.
struct Storage {
    char own[OWN_STAGES * OWN_SIDES][OwnTile::BYTES];
    char streamed[KEY_STAGES + VALUE_STAGES][StreamedTile::BYTES];
    float statistics[KEY_STAGES + VALUE_STAGES][IS_TRANSPOSED ? STEP : 4];
    // A negative batch says that there are no more.
    Task tasks[TASK_STAGES];
    RingBarriers<TASK_STAGES> task_barriers;
    RingBarriers<OWN_STAGES> own_barriers;
    RingBarriers<KEY_STAGES> key_barriers;
    RingBarriers<VALUE_STAGES> value_barriers;
    // A phase ends when the loader of the key side starts on the last task of an item.
    uint64 item_started;
};

// Each warp walks the rings that it uses with a copy of its own.
struct Pipeline {
    SharedPointer<Storage> storage;
    Ring<TASK_STAGES> tasks{storage.field(&Storage::task_barriers)};
    Ring<OWN_STAGES> own{storage.field(&Storage::own_barriers)};
    Ring<KEY_STAGES> key_side{storage.field(&Storage::key_barriers)};
    Ring<VALUE_STAGES> value_side{storage.field(&Storage::value_barriers)};

    void initialize() const {
        tasks.initialize(CONSUMER_WARPS + LOADER_WARPS);
        own.initialize(CONSUMER_WARPS), key_side.initialize(CONSUMER_WARPS), value_side.initialize(CONSUMER_WARPS);
        item_started().initialize(1);
    }

    template <int SIDE> Ring<stages_of(SIDE)>& streamed() {
        if constexpr (SIDE == KEY_SIDE) return key_side;
        else return value_side;
    }
    int streamed_stage(int side) const { return side == KEY_SIDE ? key_side.stage : KEY_STAGES + value_side.stage; }

    Barrier item_started() const { return {storage.field(&Storage::item_started).address}; }
    Task& task() const { return *storage.field(&Storage::tasks)[tasks.stage]; }
    OwnTile own_tile(int side) const { return {storage.field(&Storage::own)[own.stage * OWN_SIDES + side].address}; }
    StreamedTile tile(int side) const { return {storage.field(&Storage::streamed)[streamed_stage(side)].address}; }
    SharedPointer<float> statistics(int side) const {
        return storage.field(&Storage::statistics)[streamed_stage(side)][0];
    }

    // Waits for the next task, and says whether there is one.
    bool has_task() const {
        tasks.wait_until_full();
        return __shfl_sync(ALL_LANES, task().place.batch, 0) >= 0;
    }
};
