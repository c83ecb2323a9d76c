// Barriers in shared memory that count both arrivals and bytes.
#pragma once
#include "common/prelude.cuh"

// An mbarrier in shared memory. A phase ends when all its arrivals and all its expected bytes are in.
struct Barrier {
    uint32 address;

    void initialize(int arrivals) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
    }
    static void publish_initialization() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

    void wait(int parity) const {
        asm volatile(
            "{\n.reg .pred done;\nagain: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n@!done bra.uni again;\n}" ::
                "r"(address),
            "r"(parity)
            : "memory");
    }
    bool has_passed(int parity) const {
        uint32 done;
        asm volatile(
            "{\n.reg .pred done;\nmbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2;\nselp.u32 %0, 1, 0, done;\n}"
            : "=r"(done)
            : "r"(address), "r"(parity)
            : "memory");
        return done;
    }
    void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }
    // A whole warp calls this, and one lane arrives. A predicate keeps the warp converged where a branch might not.
    void arrive_for_warp() const {
        asm volatile("{\n.reg .pred elected;\nelect.sync _|elected, 0xffffffff;\n"
                     "@elected mbarrier.arrive.shared::cta.b64 _, [%0];\n}" ::"r"(address)
                     : "memory");
    }
    // Arrives at the same barrier of block `rank` of the cluster.
    void arrive_at(int rank) const {
        asm volatile(
            "{\n.reg .b32 remote;\nmapa.shared::cluster.u32 remote, %0, %1;\nmbarrier.arrive.shared::cluster.b64 _, [remote];\n}" ::
                "r"(address),
            "r"(rank)
            : "memory");
    }
    void arrive_expecting(int bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
    }
    // Arrives once this thread's asynchronous copies so far have landed.
    void arrive_after_copies() const {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address) : "memory");
    }
    // The same, and it also publishes this thread's ordinary stores.
    void arrive_after_copies_and_stores() const {
        asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address) : "memory");
        arrive();
    }
};
