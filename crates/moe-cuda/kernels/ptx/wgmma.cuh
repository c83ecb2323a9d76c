// wgmma, the asynchronous matrix multiply of a whole warpgroup on sm_90a.
#pragma once
#include "common/dtypes.cuh"

// Describes a `swizzled` tile of 64 inputs to wgmma, with 1024 bytes from one 8 rows to the next. Its rows are lines;
// or if TRANSPOSED they are inputs, and each 64 lines are such a tile of their own.
template <bool TRANSPOSED = false> struct SharedOperand {
    uint32 address;

    // The 16 inputs from 16 * `index` on.
    uint64 slice(int index) const {
        return ((address & 0x3ffff) >> 4) + index * (TRANSPOSED ? 128 : 2) | (TRANSPOSED ? 512ull : 1ull) << 16 |
               64ull << 32 | 1ull << 62;
    }
};

inline void begin_wgmmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void commit_wgmmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> void wait_for_wgmmas() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// The compiler does not know that wgmma writes its registers late. This keeps their uses behind a wait.
template <int COUNT> void pin_registers(float (&accumulators)[COUNT]) {
#pragma unroll
    for (float& accumulator : accumulators) asm volatile("" : "+f"(accumulator)::"memory");
}

#define NAMES_32                                                           \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15" \
    ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_64                                                                       \
    NAMES_32                                                                           \
    ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
    ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_128                                                                                  \
    NAMES_64                                                                                       \
    ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"             \
    ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"             \
    ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
    ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define ACCUMULATORS_4(at) \
    "+f"(accumulators[at]), "+f"(accumulators[at + 1]), "+f"(accumulators[at + 2]), "+f"(accumulators[at + 3])
#define ACCUMULATORS_16(at) ACCUMULATORS_4(at), ACCUMULATORS_4(at + 4), ACCUMULATORS_4(at + 8), ACCUMULATORS_4(at + 12)
#define ACCUMULATORS_32 ACCUMULATORS_16(0), ACCUMULATORS_16(16)
#define ACCUMULATORS_64 ACCUMULATORS_32, ACCUMULATORS_16(32), ACCUMULATORS_16(48)
#define ACCUMULATORS_128 \
    ACCUMULATORS_64, ACCUMULATORS_16(64), ACCUMULATORS_16(80), ACCUMULATORS_16(96), ACCUMULATORS_16(112)
#define WGMMA_OF(TYPE, COUNT, SHAPE, OPERANDS, ADD, TRANSPOSES)                                                       \
    asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, " ADD ", 0;\nwgmma.mma_async.sync.aligned." SHAPE ".f32." TYPE \
                 "." TYPE " {" NAMES_##COUNT "}, " OPERANDS ", add, 1, 1, " TRANSPOSES ";\n}"                         \
                 : ACCUMULATORS_##COUNT                                                                               \
                 : "l"(left.slice(slice)), "l"(right.slice(slice)), "r"((int)add), "n"((int)LEFT), "n"((int)RIGHT))
#define WGMMA(...)                                                  \
    do {                                                            \
        if constexpr (DTYPE == BF16) WGMMA_OF("bf16", __VA_ARGS__); \
        else WGMMA_OF("f16", __VA_ARGS__);                          \
    } while (false)

// accumulators[64 x N] = left[64 x 16] * right[N x 16]^T, plus their old values if `add`, by a whole warpgroup.
// N is 2 * COUNT, and a warp has 16 rows.
// accumulators[4 * j + 2 * h + i] is row 8 * h + lane / 4 and column 8 * j + 2 * (lane % 4) + i.
template <DType DTYPE, int COUNT, bool LEFT, bool RIGHT>
void wgmma(float (&accumulators)[COUNT], SharedOperand<LEFT> left, SharedOperand<RIGHT> right, int slice, bool add) {
    static_assert((DTYPE == BF16 || DTYPE == F16) && (COUNT == 32 || COUNT == 64 || COUNT == 128));
    if constexpr (COUNT == 32) WGMMA(32, "m64n64k16", "%32, %33", "%34", "%35, %36");
    else if constexpr (COUNT == 64) WGMMA(64, "m64n128k16", "%64, %65", "%66", "%67, %68");
    else WGMMA(128, "m64n256k16", "%128, %129", "%130", "%131, %132");
}
