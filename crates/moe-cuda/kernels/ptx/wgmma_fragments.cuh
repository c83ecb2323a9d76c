// wgmma on bare descriptors, with its left operand in shared memory or in registers.
#pragma once
#include "ptx/wgmma.cuh"

#define FRAGMENT_WGMMA_OF(TYPE, COUNT, SHAPE, OPERANDS, ADD, TRANSPOSE)                                               \
    asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, " ADD ", 0;\nwgmma.mma_async.sync.aligned." SHAPE ".f32." TYPE \
                 "." TYPE " {" NAMES_##COUNT "}, " OPERANDS ", add, 1, 1, " TRANSPOSE ";\n}"                          \
                 : ACCUMULATORS_##COUNT                                                                               \
                 : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right), "r"((int)add),                 \
                   "n"((int)TRANSPOSED))
#define FRAGMENT_WGMMA(...)                                                  \
    do {                                                                     \
        if constexpr (DTYPE == BF16) FRAGMENT_WGMMA_OF("bf16", __VA_ARGS__); \
        else FRAGMENT_WGMMA_OF("f16", __VA_ARGS__);                          \
    } while (false)

// As `wgmma` in wgmma.cuh, for operands that are not transposed.
template <DType DTYPE, int COUNT>
void wgmma_of_descriptors(float (&accumulators)[COUNT], uint64 left_descriptor, uint64 right_descriptor, bool add) {
    static_assert((DTYPE == BF16 || DTYPE == F16) && (COUNT == 32 || COUNT == 64));
    struct Described {
        uint64 descriptor;
        uint64 slice(int) const { return descriptor; }
    } const left{left_descriptor}, right{right_descriptor};
    constexpr int slice = 0, LEFT = false, RIGHT = false;
    if constexpr (COUNT == 32) WGMMA(32, "m64n64k16", "%32, %33", "%34", "%35, %36");
    else WGMMA(64, "m64n128k16", "%64, %65", "%66", "%67, %68");
}

// The same with a warp's 16 rows of the left operand as an mma.sync fragment.
template <DType DTYPE, bool TRANSPOSED, int COUNT>
void wgmma_of_fragment(float (&accumulators)[COUNT], const uint32 (&left)[4], uint64 right, bool add) {
    static_assert((DTYPE == BF16 || DTYPE == F16) && (COUNT == 32 || COUNT == 64));
    if constexpr (COUNT == 32) FRAGMENT_WGMMA(32, "m64n64k16", "{%32, %33, %34, %35}, %36", "%37", "%38");
    else FRAGMENT_WGMMA(64, "m64n128k16", "{%64, %65, %66, %67}, %68", "%69", "%70");
}
