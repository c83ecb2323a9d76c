// Barriers for some of a block's warps. Number 0 is that of `__syncthreads`.
#pragma once
#include "common/prelude.cuh"

// The warps may meet at different places in the code.
template <int THREADS> struct NamedBarrier {
    int number;

    void arrive() const { asm volatile("bar.arrive %0, %1;" ::"r"(number), "n"(THREADS) : "memory"); }
    void synchronize() const { asm volatile("bar.sync %0, %1;" ::"r"(number), "n"(THREADS) : "memory"); }

    // Synchronises, and says whether any thread's `condition` holds.
    bool any(bool condition) const {
        uint32 result;
        asm volatile("{\n.reg .pred flag;\nsetp.ne.b32 flag, %3, 0;\nbar.red.or.pred flag, %1, %2, flag;\n"
                     "selp.u32 %0, 1, 0, flag;\n}"
                     : "=r"(result)
                     : "r"(number), "n"(THREADS), "r"((int)condition)
                     : "memory");
        return result;
    }
};
