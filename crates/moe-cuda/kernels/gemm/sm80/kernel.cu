// The 16-bit GEMM for sm_80 and later, on mma.sync, at any strides.
//
// It is persistent, with one block on each multiprocessor. A block computes 128 x TILE_WEIGHTS products, 64 inputs a
// step. Its warps all load and multiply. While they multiply a slice of 16 inputs they read the fragments of the next,
// so a step's one barrier comes before its last slice, and frees the stage for the loader at once.
//
// The host also sets:
//   ELEMENT          the dtype of both operands, unless the weights are quantised
//   STAGES           the steps in shared memory
//   WHOLE_CHUNKS     whether stored rows start and end on 16 bytes, less than 4 GiB apart, and any quantised weights
//   are in whole boxes STORES_SECTORS   whether results are of ELEMENT, in rows that start on 16 bytes and end on 8
#include "gemm/sm80/epilogue.cuh"
#include "gemm/sm80/loader.cuh"

// Reads an operand's fragments, 16 lines by 16 inputs at a time. Each quarter of a warp gives the addresses of an 8 x 8
// square, which lies `line` and `input` from the corner of the warp's first fragments.
template <bool TRANSPOSED> struct FragmentReader {
    uint32 first;

    FragmentReader(int boxes, int line, int input) {
        const int offset = lane_index() % 8;
        first = (boxes + (TRANSPOSED ? swizzled(line / 64 * 64 + input + offset, line % 64 / 8)
                                     : swizzled(line + offset, input / 8)));
        // Otherwise the main loop works it out again in each step.
        first = __shfl_sync(ALL_LANES, first, lane_index());
    }

    // The swizzle makes a move along a stored row an exclusive or.
    void load(uint32 (&fragments)[4], uint32 stage, int line, int slice) const {
        const uint32 along = TRANSPOSED ? line % 64 * 2 : slice * 32;
        const uint32 down = TRANSPOSED ? line / 64 * 64 + slice * 16 : line;
        load_fragments<TRANSPOSED>(fragments, (stage + first ^ along) + down * 128);
    }
};

struct MainLoop {
    Loader loader;
    uint32 first_stage, stage;
    FragmentReader<Gemm::X_TRANSPOSED> x_reader{0, warp_row() + lane_index() / 8 % 2 * 8, lane_index() / 16 * 8};
    FragmentReader<Gemm::WEIGHTS_TRANSPOSED> weights_reader{X_BYTES, warp_line() + lane_index() / 16 * 8,
                                                            lane_index() / 8 % 2 * 8};
    uint32 left[ROW_SQUARES][4], right[2][WEIGHT_SQUARES][4];

    void fill_stages() {
#pragma unroll 1
        for (int index = 0; index < STAGES; ++index) {
            if (index > 0) loader.advance(), loader.decode(0), loader.decode(1);
            loader.load(first_stage + index * STAGE_BYTES);
        }
        wait_for_copies<STAGES - 1>();
        synchronize();
    }

    // Warps with and without rows arrive from different places in the code, which `__syncthreads` does not allow.
    static void synchronize() { asm volatile("barrier.sync 0;" ::: "memory"); }

    // Returns the stage that is now free.
    uint32 next_stage() {
        wait_for_copies<STAGES - 2>();
        synchronize();
        const uint32 freed = stage;
        stage = stage + STAGE_BYTES == first_stage + SHARED_BYTES ? first_stage : stage + STAGE_BYTES;
        return freed;
    }

    void load_left(int square, int slice) { x_reader.load(left[square], stage, square * 16, slice); }

    void load_right(int slice) {
#pragma unroll
        for (int square = 0; square < WEIGHT_SQUARES; ++square)
            weights_reader.load(right[slice % 2][square], stage, line_of(square), slice);
    }

    void multiply(Accumulators& accumulators, int steps) {
        load_right(0);
#pragma unroll
        for (int square = 0; square < ROW_SQUARES; ++square) load_left(square, 0);
#pragma unroll 1
        for (; steps > 0; --steps) {
            loader.advance();
#pragma unroll
            for (int slice = 0; slice < SLICES; ++slice) {
                const bool is_last = slice == SLICES - 1;
                const uint32 freed = is_last ? next_stage() : 0;
                load_right((slice + 1) % SLICES);
                if (slice > 0 && !is_last) loader.decode(slice - 1);
#pragma unroll
                for (int square = 0; square < ROW_SQUARES; ++square) {
#pragma unroll
                    for (int eighth = 0; eighth < 2 * WEIGHT_SQUARES; ++eighth) {
                        const uint32* pairs = right[slice % 2][eighth / 2] + eighth % 2 * 2;
                        mma<ELEMENT>(accumulators[square][eighth], left[square], pairs[0], pairs[1]);
                    }
                    load_left(square, (slice + 1) % SLICES);
                    if (is_last && square == 0) loader.load(freed);
                }
            }
        }
    }

    // For a warp whose rows all lie past the group's end.
    void only_load(int steps) {
#pragma unroll 1
        for (; steps > 0; --steps) loader.advance(), loader.decode(0), loader.decode(1), loader.load(next_stage());
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) gemm_sm80(const __grid_constant__ Gemm problem) {
    extern __shared__ __align__(1024) char shared[];
    MainLoop loop{{problem}, shared_address(shared), shared_address(shared)};
    wait_for_earlier_kernels();
    if (!loop.loader.next_tile()) return;
    loop.fill_stages();
    for_each_tile<TILE_ROWS, TILE_OUTPUTS>(problem, [&](const Tile& found) {
        const Tile tile = found.uniform<Gemm>();
        // Loading by elements takes much code, which should not be there twice.
        if (WHOLE_CHUNKS && __all_sync(ALL_LANES, tile.row + warp_row() >= tile.end))
            return loop.only_load(steps_of(tile));
        Accumulators accumulators = {};
        loop.multiply(accumulators, steps_of(tile));
        store_results(problem, tile, accumulators);
    });
    wait_for_copies<0>();
}
