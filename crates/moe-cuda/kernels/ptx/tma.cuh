// The tensor memory accelerator (TMA), which copies boxes of a tensor between global and shared memory.
#pragma once
#include "ptx/mbarrier.cuh"

// Built by the driver on the host.
struct __align__(64) TensorMap {
    uint64 opaque[16];
};

// Every tensor map here has four axes: the column, the row, and two that choose a matrix.
// Boxes are clipped to the map, and loads fill with zeros.
struct Corner {
    int column, row, matrix = 0, extra = 0;
};
#define CORNER "r"(corner.column), "r"(corner.row), "r"(corner.matrix), "r"(corner.extra)

inline void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

inline void load_box(uint32 to, const TensorMap& map, Corner corner, Barrier barrier) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], [%6];" ::
            "r"(to),
        "l"(&map), CORNER, "r"(barrier.address)
        : "memory");
}

// The same, to the same place and barrier in both blocks of a cluster.
inline void multicast_box(uint32 to, const TensorMap& map, Corner corner, Barrier barrier) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
                 "[%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
                 "l"(&map), CORNER, "r"(barrier.address), "h"((uint16)3)
                 : "memory");
}

// Brings a box to L2.
inline void prefetch_box(const TensorMap& map, Corner corner) {
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map), CORNER : "memory");
}

inline void store_box(const TensorMap& map, Corner corner, uint32 from) {
    asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::"l"(&map),
                 CORNER, "r"(from)
                 : "memory");
}

inline void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but PENDING of this thread's committed stores have left shared memory.
template <int PENDING> void wait_for_store_sources() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

#undef CORNER
