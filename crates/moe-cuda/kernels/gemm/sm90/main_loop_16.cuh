// The main loop for two 16-bit operands, which wgmma reads from shared memory, and the loads that feed it.
//
// A main loop decides what a stage holds. The producer, the consumer and the pipeline use only its members Config,
// STEP, COPIES, DECODES, Stage, Maps, Loader and `run`. gemm/fp8/loads.cuh gives the same producer another.
#pragma once
#include "gemm/sm90/decoded_weights.cuh"
#include "gemm/sm90/gather.cuh"
#include "gemm/sm90/pipeline.cuh"
#include "gemm/sm90/scheduler.cuh"
#include "ptx/wgmma.cuh"

// Inputs past a group's end must read as zero, and one map has to serve every group. So its row axis is RAGGED_ROWS
// long and the group is put against that end. The other two axes, with strides of 2^34 - pitch and pitch, bring the
// address back to the group's own rows, modulo 2^64. The method is QuACK's.
constexpr int RAGGED_ROWS = 1 << 30;
inline Corner ragged_corner(const Tile& tile, int column, int input) {
    return {column, RAGGED_ROWS - (tile.input_end - input), RAGGED_ROWS, tile.input_end};
}

// A LoRA adapter's term is more steps of the same sum, on these operands. The problem's `inputs` then count x's
// columns, which are its `height`, in whole steps, and the rank after them.
struct LowRankMaps {
    TensorMap reduced, expand;
};

// A slice is 16 inputs, and takes PIECES wgmmas, side by side along the weights. RANK_SLICES counts those of an
// adapter's last step, and is 0 without one.
template <class TileShape, int PIECES, int RANK_SLICES> struct MainLoop16 {
    using Config = TileShape;
    using Problem = typename Config::Problem;
    static constexpr int STEP = 64, TILE_WEIGHTS = Config::TILE_WEIGHTS, HALF_WEIGHTS = Config::HALF_WEIGHTS;
    // Whether all the producer's threads copy something, besides what TMA loads.
    static constexpr bool DECODES = Problem::Format::QUANTIZED, COPIES = Problem::GATHERED || DECODES;
    static constexpr bool HAS_LOW_RANK = RANK_SLICES > 0;
    static_assert(PIECES == 1 || PIECES == 2);

    // A swizzled line: the step's inputs of one row. In a transposed operand it is one input of 64 rows instead.
    using Line = uint16[STEP];
    static_assert(sizeof(Line) == 128 && STEP == GATHER_STEP);

    struct Stage {
        Line x[CONSUMERS][SLAB];
        Line weights[TILE_WEIGHTS];
    };

    // A gather does not use the map of x, nor do quantised weights use theirs.
    struct Maps {
        const TensorMap &x, &weights;
        const LowRankMaps& low_rank;

        void prefetch() const {
            if (!DECODES) prefetch_map(weights);
            if (!Problem::GATHERED) prefetch_map(x);
            if (HAS_LOW_RANK) prefetch_map(low_rank.reduced), prefetch_map(low_rank.expand);
        }
    };

    // The producer's loads for one tile. Each step calls `prepare`, waits for its stage, and then calls `load_boxes`
    // and `copy`.
    struct Loader {
        const Problem& problem;
        const Tile& tile;
        DecodedWeights<Config> decoded;
        Gather<Problem> gather;
        // The slabs that have rows. With TMA, rows past the group's end come along, and their results are never stored.
        const int tile_slabs;

        Loader(const Problem& problem, const Tile& tile)
            : problem(problem), tile(tile), decoded(problem, tile), gather(problem, tile),
              tile_slabs((slab_row(tile, 0) < tile.end) + (slab_row(tile, 1) < tile.end)) {}

        // Before the block's first tile.
        void open(const Maps&) const {}

        void prepare(int input) {
            if (Problem::GATHERED) gather.prepare(problem, tile, input);
            if constexpr (DECODES) decoded.prepare(problem, tile, input);
        }

        // By one thread, which arrives at `full`.
        void load_boxes(const Maps& maps, SharedPointer<Stage> stage, Barrier full, int input, bool multicasts) const {
            const bool is_low_rank = HAS_LOW_RANK && input >= problem.height;
            if (is_low_rank) input -= divide_up(problem.height, STEP) * STEP;
            const int slabs = Problem::GATHERED && !is_low_rank ? 0 : tile_slabs;
            const bool has_weights = tile_slabs > 0 && (!DECODES || is_low_rank);
            full.arrive_expecting(has_weights * (int)sizeof(Stage::weights) + slabs * (int)sizeof(Line[SLAB]));
            if (has_weights)
                load_weights(is_low_rank ? maps.low_rank.expand : maps.weights, stage, full, input, multicasts);
            for (int slab = 0; slab < slabs; ++slab) {
                const int row = slab_row(tile, slab);
                load_box(stage.field(&Stage::x)[slab].address, is_low_rank ? maps.low_rank.reduced : maps.x,
                         Problem::RAGGED_INPUTS ? ragged_corner(tile, row, input) : Corner{input, row}, full);
            }
        }

        // By every thread of the producer, which arrives at the full barrier.
        template <class Pipeline> void copy(const Pipeline& pipeline, int input) {
            const SharedPointer<Stage> stage = pipeline.stage();
            if (!HAS_LOW_RANK || input < problem.height) {
                const uint32 slabs = stage.field(&Stage::x).address;
                if constexpr (Problem::RAGGED_INPUTS) gather.copy(tile, slabs, input);
                else if constexpr (Problem::GATHERED) gather.copy(slabs, input, problem.height);
                if constexpr (DECODES)
                    __syncwarp(), decoded.store(problem, tile, stage.field(&Stage::weights).address, input);
            }
            if (DECODES) pipeline.full().arrive_after_copies_and_stores();
            else pipeline.full().arrive_after_copies();
        }

        // With multicast, each block of the cluster loads one half for both.
        void
        load_weights(const TensorMap& map, SharedPointer<Stage> stage, Barrier full, int input, bool multicasts) const {
            // A transposed box has only 64 weight rows, since those are then its 128 bytes.
            constexpr int BOX_ROWS = Problem::WEIGHTS_TRANSPOSED ? 64 : HALF_WEIGHTS;
#pragma unroll
            for (int position = 0; position < TILE_WEIGHTS; position += BOX_ROWS) {
                const int row =
                    tile.column +
                    (Problem::GATED ? position / HALF_WEIGHTS * problem.outputs + position % HALF_WEIGHTS : position);
                const Corner corner = Problem::RAGGED_INPUTS        ? ragged_corner(tile, row, input)
                                      : Problem::WEIGHTS_TRANSPOSED ? Corner{row, input, tile.group}
                                                                    : Corner{input, row, tile.group};
                const uint32 to = stage.field(&Stage::weights)[position].address;
                if (!multicasts) load_box(to, map, corner, full);
                else if (position / HALF_WEIGHTS == block_rank<Config::CLUSTER>()) multicast_box(to, map, corner, full);
            }
        }
    };

    // A consumer warpgroup multiplies its `slab` over a tile's `steps`, and releases their stages. It calls
    // `between_steps(step)` while the tensor cores are busy.
    template <class Pipeline, class BetweenSteps>
    static void run(typename Config::Accumulators& accumulators, Pipeline& pipeline, int slab, int steps,
                    BetweenSteps between_steps) {
        using Piece = float[TILE_WEIGHTS / 2 / PIECES];
        Barrier previous;
        auto multiply = [&](int step, int slices) {
            pipeline.wait_until_full();
            // Gathered rows and decoded weights arrive as ordinary writes.
            if (COPIES) fence_async_proxy();
            const SharedOperand<Problem::X_TRANSPOSED> left{pipeline.stage().field(&Stage::x)[slab].address};
            begin_wgmmas();
#pragma unroll
            for (int index = 0; index < slices * PIECES; ++index) {
                const SharedOperand<Problem::WEIGHTS_TRANSPOSED> right{
                    pipeline.stage().field(&Stage::weights)[index % PIECES * HALF_WEIGHTS].address};
                wgmma<Config::ELEMENT>(((Piece*)accumulators)[index % PIECES], left, right, index / PIECES,
                                       step > 0 || index >= PIECES);
            }
            commit_wgmmas();
            // One step stays in flight, so the tensor cores never wait for this loop.
            wait_for_wgmmas<1>();
            if (step > 0) Pipeline::release(previous);
            previous = pipeline.empty();
            pipeline.advance();
        };
        // An adapter's last step is short, so the step before it counts as the last for `between_steps`.
        for (int step = 0; step < steps - HAS_LOW_RANK; ++step) {
            multiply(step, STEP / 16);
            between_steps(step + HAS_LOW_RANK);
        }
        if constexpr (HAS_LOW_RANK) multiply(1, RANK_SLICES);
        wait_for_wgmmas<0>();
        pin_registers(accumulators);
        Pipeline::release(previous);
    }
};
