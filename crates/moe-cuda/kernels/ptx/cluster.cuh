// Clusters of blocks, from sm_90 on.
#pragma once
#include "ptx/mbarrier.cuh"
#include "ptx/sm80.cuh"

inline int rank_in_cluster() {
    int rank;
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    return rank;
}

inline void synchronize_cluster() {
    asm volatile("barrier.cluster.arrive.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
}

// The two halves of a barrier that orders no ordinary stores, and so has no fence to wait for.
inline void arrive_in_cluster() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
inline void wait_for_cluster() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

// The same place in the shared memory of block `rank`.
inline uint32 address_in_block(int rank, uint32 address) {
    uint32 remote;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(address), "r"(rank));
    return remote;
}

// Stores to block `rank`, whose `barrier` counts the bytes. That block waits on it, and neither needs a fence.
inline void send(int rank, int& to, int value, Barrier barrier) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
                     address_in_block(rank, shared_address(&to))),
                 "r"(value), "r"(address_in_block(rank, barrier.address))
                 : "memory");
}

inline void send(int rank, float4& to, float4 values, Barrier barrier) {
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
            address_in_block(rank, shared_address(&to))),
        "f"(values.x), "f"(values.y), "f"(values.z), "f"(values.w), "r"(address_in_block(rank, barrier.address))
        : "memory");
}
