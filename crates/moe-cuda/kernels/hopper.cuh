// The instructions of sm_90a: barriers with byte counts, clusters, TMA and wgmma.
#pragma once
#include "ampere.cuh"

// Built by the driver on the host.
struct __align__(64) TensorMap {
    uint64 opaque[16];
};

inline int rank_in_cluster() {
    int rank;
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    return rank;
}

// True in one lane, always the same. Unlike a test of the lane's index, it lets TMA's operands stay in uniform registers.
inline bool is_elected() {
    uint32 elected;
    asm volatile("{\n.reg .pred elected;\nelect.sync _|elected, 0xffffffff;\nselp.u32 %0, 1, 0, elected;\n}" : "=r"(elected));
    return elected;
}

inline void synchronize_cluster() { asm volatile("barrier.cluster.arrive.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory"); }

template <int COUNT> void release_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }
template <int COUNT> void claim_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// Orders ordinary accesses to shared memory before those of TMA and wgmma.
inline void fence_for_async_units() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// An mbarrier in shared memory. A phase ends when all its arrivals and all its expected bytes are in.
struct Barrier {
    uint32 address;

    void initialize(int arrivals) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
    }
    static void publish_initialization() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

    void wait(int parity) const {
        asm volatile("{\n.reg .pred done;\nagain: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n@!done bra.uni again;\n}"
                     ::"r"(address), "r"(parity) : "memory");
    }
    bool has_passed(int parity) const {
        uint32 done;
        asm volatile("{\n.reg .pred done;\nmbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2;\nselp.u32 %0, 1, 0, done;\n}"
                     : "=r"(done) : "r"(address), "r"(parity) : "memory");
        return done;
    }
    void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }
    // Arrives at the same barrier of block `rank` of the cluster.
    void arrive_at(int rank) const {
        asm volatile("{\n.reg .b32 remote;\nmapa.shared::cluster.u32 remote, %0, %1;\nmbarrier.arrive.shared::cluster.b64 _, [remote];\n}"
                     ::"r"(address), "r"(rank) : "memory");
    }
    void arrive_expecting(int bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
    }
    // Arrives once this thread's asynchronous copies so far have landed.
    void arrive_after_copies() const {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
    }
};

// Every tensor map here has four axes: the column, the row, and two that choose a matrix.
// Boxes are clipped to the map, and loads fill with zeros.
struct Corner {
    int column, row, matrix = 0, extra = 0;
};
#define CORNER "r"(corner.column), "r"(corner.row), "r"(corner.matrix), "r"(corner.extra)

inline void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

inline void load_box(uint32 to, const TensorMap& map, Corner corner, Barrier barrier) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], [%6];"
                 ::"r"(to), "l"(&map), CORNER, "r"(barrier.address) : "memory");
}

// The same, to the same place and barrier in both blocks of a cluster.
inline void load_box_to_both(uint32 to, const TensorMap& map, Corner corner, Barrier barrier) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
                 "[%0], [%1, {%2, %3, %4, %5}], [%6], %7;"
                 ::"r"(to), "l"(&map), CORNER, "r"(barrier.address), "h"((uint16)3) : "memory");
}

inline void store_box(const TensorMap& map, Corner corner, uint32 from) {
    asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::"l"(&map), CORNER, "r"(from) : "memory");
}

inline void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but PENDING of this thread's committed stores have left shared memory.
template <int PENDING> void wait_for_store_sources() { asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory"); }

inline uint4 load_chunk(uint32 address) {
    uint4 chunk;
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];" : "=r"(chunk.x), "=r"(chunk.y), "=r"(chunk.z), "=r"(chunk.w) : "r"(address) : "memory");
    return chunk;
}

template <bool TRANSPOSED> void store_fragments(uint32 address, const uint32 (&fragments)[4]) {
#define STORE(SUFFIX)                                                                         \
    asm volatile("stmatrix.sync.aligned.m8n8.x4" SUFFIX ".shared.b16 [%0], {%1, %2, %3, %4};" \
                 ::"r"(address), "r"(fragments[0]), "r"(fragments[1]), "r"(fragments[2]), "r"(fragments[3]) : "memory")
    if constexpr (TRANSPOSED) STORE(".trans");
    else STORE("");
#undef STORE
}

// Describes a `swizzled` tile of 64 inputs to wgmma, with 1024 bytes from one 8 rows to the next. Its rows are lines;
// or if TRANSPOSED they are inputs, and each 64 lines are such a tile of their own.
template <bool TRANSPOSED = false> struct Operand {
    uint32 address;

    // The 16 inputs from 16 * `index` on.
    uint64 slice(int index) const {
        return ((address & 0x3ffff) >> 4) + index * (TRANSPOSED ? 128 : 2) | (TRANSPOSED ? 512ull : 1ull) << 16 | 64ull << 32 | 1ull << 62;
    }
};

inline void begin_wgmmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void commit_wgmmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> void wait_for_wgmmas() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// The compiler does not know that wgmma writes its registers late. This keeps their uses behind a wait.
template <int COUNT> void pin_registers(float (&sums)[COUNT]) {
#pragma unroll
    for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

#define NAMES_32 \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15" \
    ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_64 NAMES_32 \
    ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
    ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_128 NAMES_64 \
    ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
    ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95" \
    ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
    ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define SUMS_4(at) "+f"(sums[at]), "+f"(sums[at + 1]), "+f"(sums[at + 2]), "+f"(sums[at + 3])
#define SUMS_16(at) SUMS_4(at), SUMS_4(at + 4), SUMS_4(at + 8), SUMS_4(at + 12)
#define SUMS_32 SUMS_16(0), SUMS_16(16)
#define SUMS_64 SUMS_32, SUMS_16(32), SUMS_16(48)
#define SUMS_128 SUMS_64, SUMS_16(64), SUMS_16(80), SUMS_16(96), SUMS_16(112)
#define WGMMA_OF(TYPE, COUNT, SHAPE, OPERANDS, ADD, TRANSPOSES)                                                                \
    asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, " ADD ", 0;\nwgmma.mma_async.sync.aligned." SHAPE ".f32." TYPE "." TYPE \
                 " {" NAMES_##COUNT "}, " OPERANDS ", add, 1, 1, " TRANSPOSES ";\n}"                                           \
                 : SUMS_##COUNT : "l"(left.slice(slice)), "l"(right.slice(slice)), "r"((int)add), "n"((int)LEFT), "n"((int)RIGHT))
#define WGMMA(...) { if constexpr (DTYPE == BF16) WGMMA_OF("bf16", __VA_ARGS__); else WGMMA_OF("f16", __VA_ARGS__); }

// sums[64 x N] = left[64 x 16] * right[N x 16]^T, plus the old sums if `add`, by a whole warpgroup. N is 2 * COUNT.
// A warp has 16 rows; sums[4 * j + 2 * h + i] is row 8 * h + lane / 4 and column 8 * j + 2 * (lane % 4) + i.
template <int DTYPE, int COUNT, bool LEFT, bool RIGHT>
void wgmma(float (&sums)[COUNT], Operand<LEFT> left, Operand<RIGHT> right, int slice, bool add) {
    if constexpr (COUNT == 32) WGMMA(32, "m64n64k16", "%32, %33", "%34", "%35, %36")
    else if constexpr (COUNT == 64) WGMMA(64, "m64n128k16", "%64, %65", "%66", "%67, %68")
    else WGMMA(128, "m64n256k16", "%128, %129", "%130", "%131, %132")
}
