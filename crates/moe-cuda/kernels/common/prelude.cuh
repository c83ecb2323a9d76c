// What every kernel uses: integer types, a thread's place in the grid, and warp reductions. NVRTC has no standard
// headers.
//
// The host defines the macros ARCH, the newest architecture whose instructions may be used (750, 800, ...), and
// HAS_WGMMA. It also writes two headers for each kernel: enums.cuh has the enums that Rust declares, and settings.cuh
// has the constants that a file says "the host sets".
#pragma once
#include "enums.cuh"

using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned;
using uint64 = unsigned long long;
using int64 = long long;

template <bool CONDITION, class Then, class Else> struct ConditionalOf {
    using Type = Then;
};
template <class Then, class Else> struct ConditionalOf<false, Then, Else> {
    using Type = Else;
};
template <bool CONDITION, class Then, class Else>
using Conditional = typename ConditionalOf<CONDITION, Then, Else>::Type;

constexpr uint32 ALL_LANES = 0xffffffffu;

inline int lane_index() { return threadIdx.x % 32; }
inline int64 thread_in_grid() { return (int64)blockIdx.x * blockDim.x + threadIdx.x; }
inline int64 threads_in_grid() { return (int64)gridDim.x * blockDim.x; }
inline int64 warp_in_grid() { return (int64)blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32; }
inline int64 warps_in_grid() { return (int64)gridDim.x * (blockDim.x / 32); }
constexpr int divide_up(int value, int divisor) { return (value + divisor - 1) / divisor; }
inline float infinity() { return __int_as_float(0x7f800000); }

// With programmatic dependent launch, a kernel may start while the one before it drains. So each must call this before
// it touches global memory.
inline void wait_for_earlier_kernels() {
#if ARCH >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// As `__byte_perm`, which would mask the selectors first. If a selector's top bit is set, its byte is eight copies of
// the selected byte's top bit.
inline uint32 permute_bytes(uint32 low, uint32 high, uint32 selectors) {
    asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selectors));
    return low;
}

// A constant that stays in a register. Otherwise ptxas may fill one again for each instruction that has two constants.
// Blocks have one dimension, so this adds zero.
inline uint32 in_register(uint32 constant) { return constant + threadIdx.y; }

inline void prefetch(const char* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Over each LANES adjacent lanes. The whole warp calls them together.
template <int LANES = 32, class T> T warp_sum(T value) {
    for (int offset = LANES / 2; offset > 0; offset /= 2) value += __shfl_xor_sync(ALL_LANES, value, offset);
    return value;
}

template <int LANES = 32> uint32 warp_max(uint32 value) {
#if ARCH >= 800
    if constexpr (LANES == 32) return __reduce_max_sync(ALL_LANES, value);
#endif
    for (int offset = LANES / 2; offset > 0; offset /= 2) value = max(value, __shfl_xor_sync(ALL_LANES, value, offset));
    return value;
}

template <class T> T warp_inclusive_sum(T value) {
    for (int offset = 1; offset < 32; offset *= 2) {
        T below = __shfl_up_sync(ALL_LANES, value, offset);
        if (lane_index() >= offset) value += below;
    }
    return value;
}
