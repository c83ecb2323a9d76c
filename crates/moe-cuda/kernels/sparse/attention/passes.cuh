// The passes on blocks. They are written once, for an *engine* that brings the tiles and multiplies them:
//
//   task(), next_task()            the current task, and the move to the next one of the same item
//   unit_row(), warp_row()         the first row in the block of the thread's unit, and of its warp
//   wait_for_own(), release_own()  around the uses of an item's own rows
//   wait_for<SIDE>(), release<>()  around the uses of a step's tile; `statistics<SIDE>()` comes with it
//   start_scoring<SIDE>()          scores = own rows * transpose(tile)
//   start_accumulating()           sums += weights * tile
//   finish<PENDING>()              waits for all products but the last PENDING
//   take_turn(), pass_turn()       around the start of products, if units take turns at the tensor cores
//   is_known_finite()              whether a whole product may take a tile that has hidden rows
//   accumulate_visible()           sums += weights * tile, without the hidden rows
//   store_half()                   writes one of a lane's two rows of sums
#pragma once
#include "sparse/attention/backward.cuh"
#include "sparse/attention/forward.cuh"

template <class Engine> void run_item(Engine& engine, const Attention& problem) {
    if constexpr (IS_FORWARD) run_forward(engine, problem);
    else if constexpr (IS_TRANSPOSED) run_for_keys(engine, problem);
    else run_for_queries(engine, problem);
}
