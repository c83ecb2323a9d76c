// The tensor cores' instructions for E4M3, which take 32 inputs at a time: mma.sync from sm_89 on, and wgmma.
#pragma once
#include "ptx/wgmma_registers.cuh"

// accumulators[16 x 8] += left[16 x 32] * right[8 x 32]^T
inline void mma_fp8(float (&accumulators)[4], const uint32 (&left)[4], uint32 right_low, uint32 right_high) {
    asm volatile("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
                 "{%0, %1, %2, %3};"
                 : ACCUMULATORS_4(0)
                 : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right_low), "r"(right_high));
}

// As `SharedOperand::slice`, but without the field that only transposed tiles use. A slice then costs one addition.
inline uint64 describe_fp8(SharedOperand<> tile, int slice) {
    return tile.address % 0x40000 / 16 + 2 * slice | 64ull << 32 | 1ull << 62;
}

#define WGMMA_FP8(N, OPERANDS, ...)                                                                             \
    if constexpr (2 * COUNT == N)                                                                               \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k32.f32.e4m3.e4m3 {" LIST_##N "}, " OPERANDS ", 1, 1;" \
                 : VALUES_##N                                                                                   \
                 : __VA_ARGS__, "l"(describe_fp8(right, SLICE)), "n"((int)(SLICE > 0)))

// One of the four wgmmas that make accumulators[64 x N] = left[64 x 128] * right[N x 128]^T, where N is 2 * COUNT.
// The first overwrites the accumulators.
template <int SLICE, int COUNT>
void wgmma_fp8(float (&accumulators)[COUNT], SharedOperand<> left, SharedOperand<> right) {
    static_assert(COUNT == 8 || COUNT == 16 || COUNT == 24 || COUNT == 32 || COUNT == 64);
    WGMMA_FP8(16, "%8, %9, %10", "l"(describe_fp8(left, SLICE)));
    WGMMA_FP8(32, "%16, %17, %18", "l"(describe_fp8(left, SLICE)));
    WGMMA_FP8(48, "%24, %25, %26", "l"(describe_fp8(left, SLICE)));
    WGMMA_FP8(64, "%32, %33, %34", "l"(describe_fp8(left, SLICE)));
    WGMMA_FP8(128, "%64, %65, %66", "l"(describe_fp8(left, SLICE)));
}

// The same with the left operand in registers.
template <int SLICE, int COUNT>
void wgmma_fp8(float (&accumulators)[COUNT], const uint32 (&left)[4][4], SharedOperand<> right) {
    static_assert(COUNT == 8 || COUNT == 16 || COUNT == 24 || COUNT == 32);
#define FRAGMENT "r"(left[SLICE][0]), "r"(left[SLICE][1]), "r"(left[SLICE][2]), "r"(left[SLICE][3])
    WGMMA_FP8(16, "{%8, %9, %10, %11}, %12, %13", FRAGMENT);
    WGMMA_FP8(32, "{%16, %17, %18, %19}, %20, %21", FRAGMENT);
    WGMMA_FP8(48, "{%24, %25, %26, %27}, %28, %29", FRAGMENT);
    WGMMA_FP8(64, "{%32, %33, %34, %35}, %36, %37", FRAGMENT);
#undef FRAGMENT
}
#undef WGMMA_FP8

// Starts all four, as one group.
template <int COUNT, class Left>
void start_fp8_product(float (&accumulators)[COUNT], const Left& left, SharedOperand<> right) {
    begin_wgmmas();
    wgmma_fp8<0>(accumulators, left, right), wgmma_fp8<1>(accumulators, left, right);
    wgmma_fp8<2>(accumulators, left, right), wgmma_fp8<3>(accumulators, left, right);
    commit_wgmmas();
}
