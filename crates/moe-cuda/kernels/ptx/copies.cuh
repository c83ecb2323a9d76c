// Asynchronous copies to shared memory that need no tensor map, and the counters by which blocks hand data on.
#pragma once
#include "ptx/mbarrier.cuh"

// L2 gives up first the lines that are read only once, and so keeps what others will need.
inline uint64 cache_policy(bool is_read_once) {
    uint64 policy;
    if (is_read_once) asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    else asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

// Both addresses and the size are multiples of 16.
inline void copy_bulk(uint32 to, const char* from, int bytes, Barrier barrier, uint64 policy) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::
            "r"(to),
        "l"(from), "r"(bytes), "r"(barrier.address), "l"(policy)
        : "memory");
}

// Of 4, 8 or 16 BYTES. As with `store_if`, a predicate keeps the warp converged where a branch might not.
template <int BYTES> void copy_async_if(bool wanted, uint32 to, const void* from) {
#define COPY(KIND, SIZE)                                                                     \
    asm volatile("{\n.reg .pred wanted;\nsetp.ne.b32 wanted, %2, 0;\n@wanted cp.async." KIND \
                 ".shared.global [%0], [%1], " SIZE ";\n}" ::"r"(to),                        \
                 "l"(from), "r"((int)wanted)                                                 \
                 : "memory")
    if constexpr (BYTES == 16) COPY("cg", "16");
    else if constexpr (BYTES == 8) COPY("ca", "8");
    else COPY("ca", "4");
#undef COPY
}

// After a divergent branch, ptxas no longer keeps a loop's state in uniform registers.
inline void store_if(bool wanted, char* to, uint32 word) {
    asm volatile(
        "{\n.reg .pred wanted;\nsetp.ne.b32 wanted, %0, 0;\n@wanted st.global.b32 [%1], %2;\n}" ::"r"((int)wanted),
        "l"(to), "r"(word)
        : "memory");
}

inline void store_if(bool wanted, char* to, float first, float second) {
    asm volatile("{\n.reg .pred wanted;\nsetp.ne.b32 wanted, %0, 0;\n@wanted st.global.v2.f32 [%1], {%2, %3};\n}" ::"r"(
                     (int)wanted),
                 "l"(to), "f"(first), "f"(second)
                 : "memory");
}

inline uint32 load_acquiring(const uint32* from) {
    uint32 value;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
    return value;
}

inline void add_releasing(uint32* to, uint32 value) {
    asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(to), "r"(value) : "memory");
}

// Adds one to `counter`, whose value so far goes to `before`. The thread waits for that only when it is used.
// ptxas would share an `atom.add` among the warp's lanes, and so wait at once.
inline void count_if(bool wanted, uint32* counter, uint32& before) {
    asm volatile(
        "{\n.reg .pred wanted;\nsetp.ne.b32 wanted, %1, 0;\n@wanted atom.global.inc.u32 %0, [%2], 0x7fffffff;\n}"
        : "+r"(before)
        : "r"((int)wanted), "l"(counter)
        : "memory");
}
