// The 16-bit matmul for Hopper: persistent, with TMA loads and wgmma.
//
// A block has one warpgroup that loads and two that multiply, each a slab of 64 rows by TILE_WEIGHTS weight rows.
// They meet in a ring of stages of 64 inputs. In a cluster of two, the blocks take different rows and share the
// weights, each loading half of them for both.
//
// The host defines ELEMENT (the dtype of both operands), TILE_WEIGHTS (64, 128 or 256), CLUSTER (1 or 2), STAGES, and
// EXIT, the way that results leave.
#include "hopper_backward.cuh"
#include "hopper_gather.cuh"

constexpr int SLAB_BYTES = SLAB * 128, HALF_BYTES = HALF_WEIGHTS * 128, STAGE_BYTES = 2 * (SLAB_BYTES + HALF_BYTES);
constexpr int MULTIPLYING_WARPS = 8;
constexpr int WARPGROUPS = EXIT == THROUGH_ACTIVATION ? 4 : 3;
// For each thread of a warpgroup. The gather keeps its addresses in registers.
constexpr int LOADER_REGISTERS = GATHERED ? 56 : 40, FINISHER_REGISTERS = 104;
constexpr int MULTIPLIER_REGISTERS = ((WARPGROUPS == 4 ? 512 - FINISHER_REGISTERS : 504) - LOADER_REGISTERS) / 2;
// ptxas refuses a wgmma of the full width in a kernel that starts with 128 registers a thread.
constexpr int PIECES = WARPGROUPS == 4 && TILE_WEIGHTS == 256 ? 2 : 1;

struct Ring {
    uint32 base;
    int stage = 0, parity = 0;

    uint32 slab(int index) const { return base + stage * STAGE_BYTES + index * SLAB_BYTES; }
    uint32 weights() const { return slab(2); }
    Strips strips(int warp) const {
        const uint32 first = base + STAGES * STAGE_BYTES;
        return {first + warp * 2 * STRIP_BYTES, first + MULTIPLYING_WARPS * 2 * STRIP_BYTES + warp * 32};
    }
    Barrier filled() const { return {strips(MULTIPLYING_WARPS).barriers + stage * 48}; }
    Barrier emptied() const { return {filled().address + 8}; }
    // A tile's first stage says which it is, so that only the loader spends time and registers on finding tiles.
    Tile& tile() const { return *(Tile*)__cvta_shared_to_generic(filled().address + 16); }
    void advance() {
        if (++stage == STAGES) stage = 0, parity ^= 1;
    }
};

// Inputs past a group's end must read as zero, and one map has to serve every group. So its row axis is RAGGED_ROWS
// long and the group is put against that end. The other two axes, with strides of 2^34 - pitch and pitch, bring the
// address back to the group's own rows, modulo 2^64. The method is QuACK's.
constexpr int RAGGED_ROWS = 1 << 30;
inline Corner ragged_corner(const Tile& tile, int column, int input) {
    return {column, RAGGED_ROWS - (tile.input_end - input), RAGGED_ROWS, tile.input_end};
}

inline void load_weights(const Matmul& problem, const TensorMap& map, const Ring& ring, const Tile& tile, int input, bool shares) {
    // A transposed box has only 64 lines, since those are then its 128 bytes.
    constexpr int BOX_LINES = WEIGHTS_TRANSPOSED ? 64 : HALF_WEIGHTS;
#pragma unroll
    for (int position = 0; position < TILE_WEIGHTS; position += BOX_LINES) {
        const int line = tile.column + (GATED ? position / HALF_WEIGHTS * problem.outputs + position % HALF_WEIGHTS : position);
        const Corner corner = RAGGED_INPUTS        ? ragged_corner(tile, line, input)
                              : WEIGHTS_TRANSPOSED ? Corner{line, input, tile.group}
                                                   : Corner{input, line, tile.group};
        if (!shares) load_box(ring.weights() + position * 128, map, corner, ring.filled());
        else if (position / HALF_WEIGHTS == block_rank()) load_box_to_both(ring.weights() + position * 128, map, corner, ring.filled());
    }
}

inline void load(const Matmul& problem, const TensorMap& x_map, const TensorMap& weights_map, Ring ring, int warp) {
    if (!GATHERED && warp > 0) return;

    for_each_block_tile(problem, [&](const Tile& tile, bool shares) {
        Gather gather(problem, tile);
        const int slabs = GATHERED ? 0 : (slab_row(tile, 0) < tile.end) + (slab_row(tile, 1) < tile.end);
        const bool has_weights = tile.row < tile.end;
        for (int steps = steps_of(tile), input = tile.input; steps > 0; --steps, input += STEP, ring.advance()) {
            if (GATHERED) gather.prepare(problem, tile, input);
            ring.emptied().wait(ring.parity ^ 1);
            if (warp == 0 && is_elected()) {
                if (input == tile.input) ring.tile() = tile;
                ring.filled().arrive_expecting(has_weights * 2 * HALF_BYTES + slabs * SLAB_BYTES);
                if (has_weights) load_weights(problem, weights_map, ring, tile, input, shares);
                // Rows past the group's end come along, and their results are never stored.
                for (int slab = 0; slab < slabs; ++slab) {
                    const int row = slab_row(tile, slab);
                    load_box(ring.slab(slab), x_map, RAGGED_INPUTS ? ragged_corner(tile, row, input) : Corner{input, row}, ring.filled());
                }
            }
            if (GATHERED) gather.copy(problem, tile, ring.slab(0), input), ring.filled().arrive_after_copies();
            __syncwarp();
        }
    });
    // Stay until every stage is consumed: our copies, and the other block's arrivals, still need this block.
    Ring last = ring;
    for (int stage = 0; stage < STAGES; ++stage, last.advance()) last.emptied().wait(last.parity ^ 1);
    // A negative group says that there are no more tiles.
    if (threadIdx.x == 0) ring.tile().group = -1;
    if (GATHERED || threadIdx.x == 0) ring.filled().arrive();
    if (GATHERED && threadIdx.x == 0) ring.filled().arrive();
}

// Waits for the next tile's first stage. Through shuffles, the compiler knows that a whole warp has the same values.
inline bool receive(const Ring& ring, Tile& tile) {
    ring.filled().wait(ring.parity);
    const int word = ((const int*)&ring.tile())[min(lane_index(), (int)sizeof(Tile) / 4 - 1)];
#pragma unroll
    for (int index = 0; index < sizeof(Tile) / 4; ++index) ((int*)&tile)[index] = __shfl_sync(ALL_LANES, word, index);
    return tile.group >= 0;
}

template <class Outbox> void multiply(Outbox outbox, Ring ring, int warp) {
    const int slab = warp / 4, lane = lane_index();
    auto release = [&](Barrier emptied) {
        if constexpr (CLUSTER == 1) {
            if (lane == 0) emptied.arrive();
        } else if (lane < CLUSTER) emptied.arrive_at(lane);
    };

    for (Tile tile; receive(ring, tile);) {
        const int steps = steps_of(tile);
        auto send_due = [&](int step) {
#pragma unroll 1
            while (outbox.pending > 0 && (step + 1 == steps || outbox.is_due(step, steps))) outbox.send();
        };
        // A slab with no rows only keeps the ring, and the finishing warps, going.
        if (slab_row(tile, slab) >= tile.end) {
            for (int step = 0; step < steps; ++step, ring.advance()) {
                ring.filled().wait(ring.parity);
                __syncwarp();
                release(ring.emptied());
                if (WARPGROUPS == 4) send_due(step);
            }
            continue;
        }
        Sums sums;
        Barrier previous;
        for (int step = 0; step < steps; ++step, ring.advance()) {
            ring.filled().wait(ring.parity);
            // Gathered rows arrive as ordinary writes.
            if (GATHERED) fence_for_async_units();
            const Operand<X_TRANSPOSED> left{ring.slab(slab)};
            begin_wgmmas();
#pragma unroll
            for (int index = 0; index < STEP / 16 * PIECES; ++index) {
                const Operand<WEIGHTS_TRANSPOSED> right{ring.weights() + index % PIECES * HALF_BYTES};
                wgmma<ELEMENT>(((float(*)[TILE_WEIGHTS / 2 / PIECES])sums)[index % PIECES], left, right, index / PIECES, step > 0 || index >= PIECES);
            }
            commit_wgmmas();
            // One step stays in flight, so the tensor cores never wait for this loop.
            wait_for_wgmmas<1>();
            if (step > 0) release(previous);
            previous = ring.emptied();
            send_due(step);
        }
        wait_for_wgmmas<0>();
        pin_registers(sums);
        release(previous);
        outbox.take(sums, tile, slab_row(tile, slab) + warp % 4 * 16);
    }
#pragma unroll 1
    while (outbox.pending > 0) outbox.send();
    outbox.close();
}

extern "C" __global__ void __launch_bounds__(128 * WARPGROUPS, 1)
matmul_hopper(const __grid_constant__ Matmul problem, const __grid_constant__ Outputs outputs, const __grid_constant__ TensorMap x_map,
              const __grid_constant__ TensorMap weights_map) {
    extern __shared__ char shared[];
    // The swizzle repeats every 1024 bytes, and tiles must start where it does.
    const Ring ring{(shared_address(shared) + 1023) & ~1023u};
    // Through a shuffle, the compiler knows that a whole warp has the same value.
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);

    if (threadIdx.x == 0) {
        prefetch_map(weights_map);
        if (!GATHERED) prefetch_map(x_map);
        for (Ring each = ring; each.parity == 0; each.advance()) {
            each.filled().initialize(GATHERED ? 1 + 128 : 1);
            each.emptied().initialize(MULTIPLYING_WARPS * CLUSTER);
        }
        for (int index = 0; index < 4 * MULTIPLYING_WARPS; ++index) Barrier{ring.strips(0).barriers + 8 * index}.initialize(1);
        Barrier::publish_initialization();
    }
    __syncthreads();
    if (CLUSTER > 1) synchronize_cluster();
    wait_for_earlier_kernels();

    if (warp < 4) {
        release_registers<LOADER_REGISTERS>();
        load(problem, x_map, weights_map, ring, warp);
    } else if (WARPGROUPS == 3 || warp < 12) {
        claim_registers<MULTIPLIER_REGISTERS>();
        if constexpr (EXIT == THROUGH_ACTIVATION) multiply(HandingOutbox{{ring.strips(warp - 4)}}, ring, warp - 4);
        else multiply(Outbox{problem, outputs, ring.strips(warp - 4)}, ring, warp - 4);
    } else {
        release_registers<FINISHER_REGISTERS>();
        finish(problem, outputs, warp - 12, [&](int owner) { return ring.strips(owner); });
    }
}
