// The instructions that the kernels use, apart from wgmma. No header is included, so that NVRTC can compile them.
#pragma once

#define DEVICE __device__ __forceinline__

using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned;
using int64 = long long;
using uint64 = unsigned long long;

constexpr uint32 ALL_LANES = 0xffffffff;

__host__ __device__ constexpr int divide_up(int count, int divisor) { return (count + divisor - 1) / divisor; }

DEVICE int lane_index() { return threadIdx.x % 32; }
// Through a shuffle, the compiler knows that a whole warp has the same value.
DEVICE int uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }
DEVICE uint32 shared_address(const void* pointer) { return (uint32)__cvta_generic_to_shared(pointer); }
DEVICE uint32 rotate_left(uint32 word, int bits) { return __funnelshift_l(word, word, bits); }

// (word & MASK) | others, in one instruction even if `others` is a constant too.
template <uint32 MASK> DEVICE uint32 mask_and_set(uint32 word, uint32 others) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "n"(MASK), "r"(others));
    return word;
}

DEVICE float from_f16(uint32 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((uint16)bits));
    return value;
}

DEVICE float from_bf16(uint32 bits) { return __uint_as_float(bits << 16); }

// A pair is two bf16 values in a word, the first in its low half.
DEVICE uint32 to_pair(float first, float second) {
    uint32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
    return pair;
}

// One half of a pair, twice. This is free: ptxas makes it an operand modifier of the instruction that uses it.
DEVICE uint32 broadcast(uint32 pair, int half) {
    if (half == 0) asm("{\n.reg .b16 low, high;\nmov.b32 {low, high}, %0;\nmov.b32 %0, {low, low};\n}" : "+r"(pair));
    else asm("{\n.reg .b16 low, high;\nmov.b32 {low, high}, %0;\nmov.b32 %0, {high, high};\n}" : "+r"(pair));
    return pair;
}

DEVICE uint32 multiply_pairs(uint32 left, uint32 right) {
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(left) : "r"(right));
    return left;
}

DEVICE uint32 multiply_add_pairs(uint32 left, uint32 right, uint32 addend) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(left) : "r"(right), "r"(addend));
    return left;
}

// x * sigmoid(x) is h * tanh(h) + h, where h is x / 2.
DEVICE float swiglu(float gate, float up) {
    const float half = 0.5f * gate;
    float tangent;
    asm("tanh.approx.f32 %0, %1;" : "=f"(tangent) : "f"(half));
    return fmaf(half, tangent, half) * up;
}

// True in one lane. Unlike a test of the lane's index, it lets a bulk copy's operands stay in uniform registers.
DEVICE bool is_elected() {
    uint32 elected;
    asm volatile("{\n.reg .pred elected;\nelect.sync _|elected, 0xffffffff;\nselp.u32 %0, 1, 0, elected;\n}" : "=r"(elected));
    return elected;
}

template <int COUNT> DEVICE void release_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> DEVICE void claim_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// Programmatic dependent launch.
DEVICE void wait_for_earlier_kernels() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEVICE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

// Orders ordinary accesses to shared memory before those of wgmma.
DEVICE void fence_for_async_units() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// An mbarrier in shared memory. A phase ends when all its arrivals and all its expected bytes are in.
struct Barrier {
    uint64 state;

    DEVICE void initialize(int arrivals) { asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory"); }

    DEVICE void wait(int parity) {
        asm volatile("{\n.reg .pred done;\nagain: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n@!done bra.uni again;\n}"
                     ::"r"(shared_address(this)), "r"(parity) : "memory");
    }
    DEVICE void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }
    DEVICE void arrive_expecting(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
    }
    // Arrives once this thread's `copy_chunk`s so far have landed.
    DEVICE void arrive_after_copies() { asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory"); }
};

// L2 gives up first the lines that are read only once, and so keeps what others will need.
DEVICE uint64 cache_policy(bool read_once) {
    uint64 policy;
    if (read_once) asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    else asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

// Addresses and sizes of bulk copies are multiples of 16.
DEVICE void copy_bulk(void* to, const char* from, int bytes, Barrier& barrier, uint64 policy) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
                 ::"r"(shared_address(to)), "l"(from), "r"(bytes), "r"(shared_address(&barrier)), "l"(policy) : "memory");
}

// Copies 16 bytes to shared memory, if `wanted`.
DEVICE void copy_chunk(uint32 to, const void* from, bool wanted) {
    asm volatile("{\n.reg .pred wanted;\nsetp.ne.b32 wanted, %2, 0;\n@wanted cp.async.cg.shared.global [%0], [%1], 16;\n}"
                 ::"r"(to), "l"(from), "r"((int)wanted) : "memory");
}

// Stores without a branch, after which the compiler could no longer keep the ring's state in uniform registers.
DEVICE void store_if(bool wanted, char* to, uint32 word) {
    asm volatile("{\n.reg .pred wanted;\nsetp.ne.b32 wanted, %0, 0;\n@wanted st.global.b32 [%1], %2;\n}" ::"r"((int)wanted), "l"(to), "r"(word) : "memory");
}
DEVICE void store_if(bool wanted, char* to, uint2 words) {
    asm volatile("{\n.reg .pred wanted;\nsetp.ne.b32 wanted, %0, 0;\n@wanted st.global.v2.b32 [%1], {%2, %3};\n}"
                 ::"r"((int)wanted), "l"(to), "r"(words.x), "r"(words.y) : "memory");
}

DEVICE uint32 load_acquiring(const uint32* from) {
    uint32 value;
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
    return value;
}

DEVICE void add_releasing(uint32* to, uint32 value) { asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(to), "r"(value) : "memory"); }

template <int COUNT> DEVICE void synchronize_threads(int barrier) { asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(COUNT) : "memory"); }
