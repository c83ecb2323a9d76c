// The instructions of sm_80 that the tensor-core kernels use: cp.async, ldmatrix and mma.sync.
#pragma once
#include "common/dtypes.cuh"

inline uint32 shared_address(const void* pointer) { return (uint32)__cvta_generic_to_shared(pointer); }

// Operand tiles have rows of 128 bytes, whose 16-byte chunks are permuted so that columns avoid bank conflicts.
// This is the layout that TMA and wgmma call the 128-byte swizzle.
inline uint32 swizzled(int row, int chunk) { return row * 128 + (chunk ^ (row & 7)) * 16; }

inline void store_word(uint32 to, uint32 word) {
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(to), "r"(word) : "memory");
}

// To 16 bytes of shared memory.
inline void store_chunk(uint32 to, const uint32 (&words)[4]) {
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]),
                 "r"(words[3])
                 : "memory");
}

// The same for `word(0)` to `word(3)`.
template <class Word> void store_words(uint32 to, Word word) { store_chunk(to, {word(0), word(1), word(2), word(3)}); }

// Starts a copy of 16 bytes to shared memory, or if not `copy` clears them.
inline void copy_or_clear_async(uint32 to, const void* from, bool copy) {
    asm volatile(
        "{\n.reg .pred clear;\nsetp.eq.b32 clear, %2, 0;\ncp.async.cg.shared.global.L2::128B [%0], [%1], 16, clear;\n}" ::
            "r"(to),
        "l"(from), "r"((int)copy)
        : "memory");
}

inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING> void wait_for_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

template <bool TRANSPOSED> void load_fragments(uint32 (&fragments)[4], uint32 address) {
#define LOAD(SUFFIX)                                                                              \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" SUFFIX ".shared.b16 {%0, %1, %2, %3}, [%4];"     \
                 : "=r"(fragments[0]), "=r"(fragments[1]), "=r"(fragments[2]), "=r"(fragments[3]) \
                 : "r"(address)                                                                   \
                 : "memory")
    if constexpr (TRANSPOSED) LOAD(".trans");
    else LOAD("");
#undef LOAD
}

// accumulators[16 x 8] += left[16 x 16] * right[8 x 16]^T
template <DType DTYPE>
void mma(float (&accumulators)[4], const uint32 (&left)[4], uint32 right_low, uint32 right_high) {
    static_assert(DTYPE == BF16 || DTYPE == F16);
#define MMA(TYPE)                                                                                             \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE                                       \
                 ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "                                        \
                 "{%0, %1, %2, %3};"                                                                          \
                 : "+f"(accumulators[0]), "+f"(accumulators[1]), "+f"(accumulators[2]), "+f"(accumulators[3]) \
                 : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right_low), "r"(right_high))
    if constexpr (DTYPE == BF16) MMA("bf16");
    else MMA("f16");
#undef MMA
}
