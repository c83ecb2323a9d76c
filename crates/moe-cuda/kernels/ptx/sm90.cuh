// The instructions of sm_90a: register budgets, fences and stmatrix.
#pragma once
#include "ptx/cluster.cuh"
#include "ptx/sm80.cuh"

// True in one lane, always the same. Unlike a test of the lane's index, it lets TMA's operands stay in uniform
// registers.
inline bool is_elected() {
    uint32 elected;
    asm volatile("{\n.reg .pred elected;\nelect.sync _|elected, 0xffffffff;\nselp.u32 %0, 1, 0, elected;\n}"
                 : "=r"(elected));
    return elected;
}

template <int COUNT> void release_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> void claim_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// Orders ordinary accesses to shared memory before those of TMA and wgmma.
inline void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

inline uint4 load_shared_chunk(uint32 address) {
    uint4 chunk;
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(chunk.x), "=r"(chunk.y), "=r"(chunk.z), "=r"(chunk.w)
                 : "r"(address)
                 : "memory");
    return chunk;
}

template <bool TRANSPOSED> void store_fragments(uint32 address, const uint32 (&fragments)[4]) {
#define STORE(SUFFIX)                                                                                         \
    asm volatile("stmatrix.sync.aligned.m8n8.x4" SUFFIX ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), \
                 "r"(fragments[0]), "r"(fragments[1]), "r"(fragments[2]), "r"(fragments[3])                   \
                 : "memory")
    if constexpr (TRANSPOSED) STORE(".trans");
    else STORE("");
#undef STORE
}
