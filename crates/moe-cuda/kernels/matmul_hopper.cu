// The 16-bit matmul for Hopper: persistent, with TMA loads and wgmma.
//
// A block has one warpgroup that loads and two that multiply, each a slab of 64 rows by TILE_WEIGHTS weight rows.
// They meet in a ring of stages of 64 inputs. In a cluster of two, the blocks take different rows and share the
// weights, each loading half of them for both.
//
// The host defines ELEMENT (the dtype of both operands), TILE_WEIGHTS (64, 128 or 256), CLUSTER (1 or 2), STAGES, and
// EXIT, the way that results leave.
#include "epilogue.cuh"
#include "hopper_gather.cuh"
#include "hopper_strips.cuh"

// The order of `Exit` in hopper.rs. Strips need outputs of ELEMENT whose rows, or columns, are aligned.
enum Exit : int { DIRECT, STRIPS, TRANSPOSED_STRIPS };

constexpr int SLAB = 64, STEP = 64;
// A cluster's tile. Its slabs are dealt to the blocks in turn, so a short tile keeps both blocks equally busy.
constexpr int TILE_ROWS = 2 * SLAB * CLUSTER;
// With a gate, the first half of a tile's weights are gate rows and the second half the matching up rows.
constexpr int HALF_WEIGHTS = TILE_WEIGHTS / 2, TILE_OUTPUTS = TILE_WEIGHTS / OPERANDS;
constexpr int SLAB_BYTES = SLAB * 128, HALF_BYTES = HALF_WEIGHTS * 128, STAGE_BYTES = 2 * (SLAB_BYTES + HALF_BYTES);
constexpr int MULTIPLYING_WARPS = 8;

struct Ring {
    uint32 base;
    int stage = 0, parity = 0;

    uint32 slab(int index) const { return base + stage * STAGE_BYTES + index * SLAB_BYTES; }
    uint32 weights() const { return slab(2); }
    uint32 strips(int warp) const { return base + STAGES * STAGE_BYTES + warp * 2 * STRIP_BYTES; }
    Barrier filled() const { return {strips(MULTIPLYING_WARPS) + stage * 16}; }
    Barrier emptied() const { return {filled().address + 8}; }
    void advance() {
        if (++stage == STAGES) stage = 0, parity ^= 1;
    }
};

// An empty group takes one step too, whose boxes are all zeros.
inline int steps_end(const Tile& tile) { return RAGGED_INPUTS ? max(tile.input_end, tile.input + 1) : tile.input_end; }

inline int block_rank() { return CLUSTER == 1 ? 0 : rank_in_cluster(); }
inline int slab_row(const Tile& tile, int slab) { return tile.row + (slab * CLUSTER + block_rank()) * SLAB; }

// Calls `body(tile)` for this cluster's share of the tiles.
//
// A group's last rows may fill only half a tile, which takes half the time. Two such tiles, side by side, make one
// unit of work, so that all units cost the same and can be dealt out in turn with no counter in memory.
template <class Body> void for_each_cluster_tile(const Matmul& problem, Body body) {
    const int across = divide_up(problem.outputs, TILE_OUTPUTS);
    auto units_of = [&](int length) {
        const int halves = divide_up(problem.rows_of(length), TILE_ROWS / 2);
        return halves == 1 ? across : halves / 2 * across + halves % 2 * divide_up(across, 2);
    };
    GroupCursor cursor;
    Place place;
    for (int unit = blockIdx.x / CLUSTER; cursor.seek(problem.groups, unit, units_of, place); unit += gridDim.x / CLUSTER) {
        const int halves = divide_up(problem.rows_of(place.length), TILE_ROWS / 2), blocks = halves / 2;
        int block = 0, column = place.unit, count = 1;
        if (blocks > 0) {
            // Within a band, units go by pairs of columns: the half tiles if any, and then each column's whole tiles.
            const int top = min(place.unit / (BAND * across), (blocks - 1) / BAND) * BAND;
            const int height = min(BAND, blocks - top), extra = top + height == blocks ? halves % 2 : 0;
            const int within = place.unit - top * across, position = within % (2 * height + extra) - extra;
            column = within / (2 * height + extra) * 2;
            if (position < 0) block = blocks, count = min(2, across - column);
            else block = top + position % height, column += position / height;
        }
        for (; count > 0; --count, ++column) {
            body(Tile(problem, place, block * TILE_ROWS, column * TILE_OUTPUTS));
        }
    }
}

// Inputs past a group's end must read as zero, and one map has to serve every group. So its row axis is RAGGED_ROWS
// long and the group is put against that end. The other two axes, with strides of 2^34 - pitch and pitch, bring the
// address back to the group's own rows, modulo 2^64. The method is QuACK's.
constexpr int RAGGED_ROWS = 1 << 30;
inline Corner ragged_corner(const Tile& tile, int column, int input) {
    return {column, RAGGED_ROWS - (tile.input_end - input), RAGGED_ROWS, tile.input_end};
}

inline void load_weights(const Matmul& problem, const TensorMap& map, const Ring& ring, const Tile& tile, int input) {
    // A transposed box has only 64 lines, since those are then its 128 bytes.
    constexpr int BOX_LINES = WEIGHTS_TRANSPOSED ? 64 : HALF_WEIGHTS;
#pragma unroll
    for (int offset = 0; offset < TILE_WEIGHTS / CLUSTER; offset += BOX_LINES) {
        const int position = block_rank() * HALF_WEIGHTS + offset;
        const int line = tile.column + (GATED ? position / HALF_WEIGHTS * problem.outputs + position % HALF_WEIGHTS : position);
        const Corner corner = RAGGED_INPUTS        ? ragged_corner(tile, line, input)
                              : WEIGHTS_TRANSPOSED ? Corner{line, input, tile.group}
                                                   : Corner{input, line, tile.group};
        if constexpr (CLUSTER == 2) load_box_to_both(ring.weights() + position * 128, map, corner, ring.filled());
        else load_box(ring.weights() + position * 128, map, corner, ring.filled());
    }
}

inline void load(const Matmul& problem, const TensorMap& x_map, const TensorMap& weights_map, Ring ring) {
    if (!GATHERED && threadIdx.x >= 32) return;

    for_each_cluster_tile(problem, [&](const Tile& tile) {
        Gather gather(problem, tile, {slab_row(tile, 0), slab_row(tile, 1)});
        const int slabs = GATHERED ? 0 : (slab_row(tile, 0) < tile.end) + (slab_row(tile, 1) < tile.end);
        for (int input = tile.input; input < steps_end(tile); input += STEP, ring.advance()) {
            ring.emptied().wait(ring.parity ^ 1);
            if (threadIdx.x == 0) {
                ring.filled().arrive_expecting(2 * HALF_BYTES + slabs * SLAB_BYTES);
                load_weights(problem, weights_map, ring, tile, input);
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
    for (int stage = 0; stage < STAGES; ++stage, ring.advance()) ring.emptied().wait(ring.parity ^ 1);
}

using Sums = float[TILE_WEIGHTS / 2];

// The output, and what is kept before the activation, whose third axis is the gate and up halves.
struct OutputMaps {
    TensorMap out, kept;
};

// Finishes a warp's 16 rows, from `row` on.
inline void finish(const Matmul& problem, const OutputMaps& maps, Sums& sums, const Tile& tile, int row, Strips& strips) {
    auto output = [&](int index) { return Output{sums[index], sums[index + GATED * TILE_OUTPUTS / 2]}; };
    auto each = [&](auto body) {
#pragma unroll
        for (int index = 0; index < TILE_OUTPUTS / 2; index += 2) {
            body(row + index % 4 * 4 + lane_index() / 4, tile.column + index / 4 * 8 + lane_index() % 4 * 2, output(index), output(index + 1));
        }
    };
    add_extras(problem, tile, each);
    if constexpr (EXIT == DIRECT) store_directly<true>(problem, tile, each);
    else {
#pragma unroll
        for (int half = 0; half < OPERANDS; ++half) {
            if (CURVE == NO_CURVE || !problem.kept.data) break;
            Matrix kept = problem.kept;
            kept.data = kept.at(0, half * problem.outputs);
            strips.store<TILE_OUTPUTS, false>(kept, maps.kept, {tile.column, row, half}, tile.end, problem.outputs, [&](int index) { return output(index)[half]; });
        }
        auto result = [&](int index) { return problem.activation.apply<true>(output(index).gate, output(index).up).value; };
        const Corner corner{tile.column, row, RAGGED_INPUTS ? tile.group : 0};
        strips.store<TILE_OUTPUTS, EXIT == TRANSPOSED_STRIPS>(problem.out_of(tile.group), maps.out, corner, tile.end, problem.outputs, result);
    }
}

inline void multiply(const Matmul& problem, const OutputMaps& maps, Ring ring, int warp) {
    const int slab = warp / 4, lane = lane_index();
    auto release = [&](Barrier emptied) {
        if constexpr (CLUSTER == 1) {
            if (lane == 0) emptied.arrive();
        } else if (lane < CLUSTER) emptied.arrive_at(lane);
    };
    Strips strips{ring.strips(warp)};

    for_each_cluster_tile(problem, [&](const Tile& tile) {
        if (slab_row(tile, slab) >= tile.end) {
            for (int input = tile.input; input < steps_end(tile); input += STEP, ring.advance()) {
                ring.filled().wait(ring.parity);
                __syncwarp();
                release(ring.emptied());
            }
            return;
        }
        Sums sums;
        Barrier previous;
        for (int input = tile.input; input < steps_end(tile); input += STEP, ring.advance()) {
            ring.filled().wait(ring.parity);
            // Gathered rows arrive as ordinary writes.
            if (GATHERED) fence_for_async_units();
            const Operand<X_TRANSPOSED> left{ring.slab(slab)};
            const Operand<WEIGHTS_TRANSPOSED> right{ring.weights()};
            begin_wgmmas();
#pragma unroll
            for (int slice = 0; slice < STEP / 16; ++slice) wgmma<ELEMENT>(sums, left, right, slice, input > tile.input || slice > 0);
            commit_wgmmas();
            // One step stays in flight, so the tensor cores never wait for this loop.
            wait_for_wgmmas<1>();
            if (input > tile.input) release(previous);
            previous = ring.emptied();
        }
        wait_for_wgmmas<0>();
        pin_registers(sums);
        release(previous);

        finish(problem, maps, sums, tile, slab_row(tile, slab) + warp % 4 * 16, strips);
    });
    if (EXIT != DIRECT && lane == 0) wait_for_store_sources<0>();
}

extern "C" __global__ void __launch_bounds__(384, 1)
matmul_hopper(const Matmul problem, const __grid_constant__ OutputMaps maps, const __grid_constant__ TensorMap x_map,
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
        Barrier::publish_initialization();
    }
    __syncthreads();
    if (CLUSTER > 1) synchronize_cluster();
    wait_for_earlier_kernels();

    if (warp < 4) {
        release_registers<56>();
        load(problem, x_map, weights_map, ring);
    } else {
        claim_registers<224>();
        multiply(problem, maps, ring, warp - 4);
    }
}
