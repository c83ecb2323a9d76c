// One block of threads multiplies TILE_ROWS lines of one operand by TILE_COLUMNS lines of another, STEP inputs at a
// time.
//
// LEFT_TRANSPOSED and RIGHT_TRANSPOSED say that an operand's lines are adjacent in memory, rather than its inputs.
// TENSOR_CORES needs one 16-bit dtype. With ALIGNED, both operands are made of aligned vectors of 16 bytes.
#pragma once
#include "ptx/sm80.cuh"
#include "sparse/sparse.cuh"

constexpr int TILE_ROWS = BLOCK < 64 ? BLOCK : 64, STEP = SAMPLED || BLOCK > 16 ? 32 : 16;
constexpr int WARP_ROWS = TILE_ROWS < 32 ? TILE_ROWS : 32,
              WARP_COLUMNS = TILE_COLUMNS < WARP_WIDTH ? TILE_COLUMNS : WARP_WIDTH;
constexpr int WARPS_ACROSS = TILE_COLUMNS / WARP_COLUMNS, THREADS = 32 * TILE_ROWS / WARP_ROWS * WARPS_ACROSS;

// Padded against bank conflicts.
using Results = float[TILE_ROWS][TILE_COLUMNS + 8];

inline int warp_row() { return threadIdx.x / 32 / WARPS_ACROSS * WARP_ROWS; }
inline int warp_column() { return threadIdx.x / 32 % WARPS_ACROSS * WARP_COLUMNS; }

// One step of an operand, whose last two axes are lines and inputs. Past `lines` and `inputs` it counts as zero.
struct Piece {
    const Stack& stack;
    const char* corner;
    int lines, inputs;

    bool has(int line, int input) const { return line < lines && input < inputs; }
    const char* at(int line, int input) const { return corner + line * stack.strides[2] + input * stack.strides[3]; }
};

struct Pieces {
    Piece left, right;
};

namespace tensor_cores {

constexpr int STAGES = 3;

// A piece in shared memory, the way round that it is stored.
template <int LINES, bool TRANSPOSED> struct Staged {
    static constexpr int ROWS = TRANSPOSED ? STEP : LINES, CHUNKS = (TRANSPOSED ? LINES : STEP) / 8;
    // The spare chunk keeps columns out of each other's banks.
    uint4 chunks[ROWS][CHUNKS + 1];

    void load(const Piece& piece) {
#pragma unroll(ALIGNED ? 8 : 1)
        for (int first = 0; first < ROWS * CHUNKS; first += THREADS) {
            const int row = first / CHUNKS + threadIdx.x / CHUNKS, chunk = threadIdx.x % CHUNKS;
            if (ROWS * CHUNKS % THREADS != 0 && row >= ROWS) break;
            const int line = TRANSPOSED ? chunk * 8 : row, input = TRANSPOSED ? row : chunk * 8;
            if constexpr (ALIGNED) {
                const int64 stride = piece.stack.strides[TRANSPOSED ? 3 : 2];
                const char* from =
                    piece.corner + (threadIdx.x / CHUNKS * stride + chunk * 16) + first / CHUNKS * stride;
                copy_or_clear_async(shared_address(&chunks[row][chunk]), from, piece.has(line, input));
            } else {
                auto element = [&](int offset) -> uint32 {
                    const int own_line = line + TRANSPOSED * offset, own_input = input + !TRANSPOSED * offset;
                    return piece.has(own_line, own_input) ? *(const uint16*)piece.at(own_line, own_input) : 0;
                };
                auto word = [&](int index) { return element(2 * index) | element(2 * index + 1) << 16; };
                chunks[row][chunk] = {word(0), word(1), word(2), word(3)};
            }
        }
    }

    // The fragments of 16 lines by 16 inputs. Each lane gives the corner of the 8 x 8 square of its quarter of the
    // warp.
    void load_square(uint32 (&fragments)[4], int line, int input) const {
        const int offset = lane_index() % 8;
        load_fragments<TRANSPOSED>(fragments, shared_address(TRANSPOSED ? &chunks[input + offset][line / 8]
                                                                        : &chunks[line + offset][input / 8]));
    }
};

union Shared {
    struct {
        Staged<TILE_ROWS, LEFT_TRANSPOSED> left;
        Staged<TILE_COLUMNS, RIGHT_TRANSPOSED> right;
    } stages[STAGES];
    Results results;
};

// Sums the products of `pieces_of(step)`, which all threads call for each step in turn, into `shared.results`.
// All threads may then read those.
template <class PiecesOf> void multiply(Shared& shared, int steps, PiecesOf pieces_of) {
    const int lane = lane_index();
    float accumulators[WARP_ROWS / 16][WARP_COLUMNS / 8][4] = {};
    // The steps before 0 only fill the ring.
    for (int step = 1 - STAGES, filling = 0; step < steps; ++step) {
        wait_for_copies<STAGES - 2>();
        __syncthreads();
        if (const int ahead = step + STAGES - 1; ahead < steps) {
            const Pieces pieces = pieces_of(ahead);
            shared.stages[filling].left.load(pieces.left);
            shared.stages[filling].right.load(pieces.right);
        }
        commit_copies();
        filling = filling + 1 == STAGES ? 0 : filling + 1;
        if (step < 0) continue;
        const auto& stage = shared.stages[filling];
#pragma unroll
        for (int input = 0; input < STEP; input += 16) {
            uint32 right[WARP_COLUMNS / 16][4];
#pragma unroll
            for (int across = 0; across < WARP_COLUMNS / 16; ++across) {
                stage.right.load_square(right[across], warp_column() + across * 16 + lane / 16 * 8,
                                        input + lane / 8 % 2 * 8);
            }
#pragma unroll
            for (int down = 0; down < WARP_ROWS / 16; ++down) {
                uint32 left[4];
                stage.left.load_square(left, warp_row() + down * 16 + lane / 8 % 2 * 8, input + lane / 16 * 8);
#pragma unroll
                for (int across = 0; across < WARP_COLUMNS / 8; ++across) {
                    mma<FIRST>(accumulators[down][across], left, right[across / 2][across % 2 * 2],
                               right[across / 2][across % 2 * 2 + 1]);
                }
            }
        }
    }
    __syncthreads();
#pragma unroll
    for (int line = 0; line < WARP_ROWS / 8; ++line) {
#pragma unroll
        for (int across = 0; across < WARP_COLUMNS / 8; ++across) {
            const float* pair = &accumulators[line / 2][across][line % 2 * 2];
            *(float2*)&shared.results[warp_row() + line * 8 + lane / 4][warp_column() + across * 8 + lane % 4 * 2] = {
                pair[0], pair[1]};
        }
    }
    __syncthreads();
}

} // namespace tensor_cores

namespace simt {

// A piece in shared memory, as f32.
template <DType DTYPE, int LINES, bool TRANSPOSED> struct Staged {
    float values[STEP][LINES + 4];

    void load(const Piece& piece) {
#pragma unroll 8
        for (int first = 0; first < LINES * STEP; first += THREADS) {
            const int position = first + threadIdx.x;
            const int line = TRANSPOSED ? position % LINES : position / STEP,
                      input = TRANSPOSED ? position / LINES : position % STEP;
            // The corner always exists. Reading it in place of what does not keeps the loads free of branches.
            const float value = Vector<DTYPE>::load(piece.has(line, input) ? piece.at(line, input) : piece.corner)[0];
            values[input][line] = piece.has(line, input) ? value : 0.0f;
        }
    }
};

union Shared {
    struct {
        Staged<FIRST, TILE_ROWS, LEFT_TRANSPOSED> left;
        Staged<SECOND, TILE_COLUMNS, RIGHT_TRANSPOSED> right;
    } stage;
    Results results;
    float4 alignment;
};

// As above. A thread has adjacent rows, and four adjacent columns in each 16.
template <class PiecesOf> void multiply(Shared& shared, int steps, PiecesOf pieces_of) {
    constexpr int ROWS = WARP_ROWS / 8, COLUMNS = WARP_COLUMNS / 4;
    const int own_row = warp_row() + lane_index() / 4 * ROWS, own_column = warp_column() + lane_index() % 4 * 4;
    float accumulators[ROWS][COLUMNS] = {};
    for (int step = 0; step < steps; ++step) {
        const Pieces pieces = pieces_of(step);
        __syncthreads();
        shared.stage.left.load(pieces.left);
        shared.stage.right.load(pieces.right);
        __syncthreads();
#pragma unroll 8
        for (int input = 0; input < STEP; ++input) {
            const auto left = Vector<F32, ROWS>::load((const char*)&shared.stage.left.values[input][own_row]);
#pragma unroll
            for (int quad = 0; quad < COLUMNS / 4; ++quad) {
                const auto right =
                    Vector<F32, 4>::load((const char*)&shared.stage.right.values[input][own_column + quad * 16]);
#pragma unroll
                for (int index = 0; index < ROWS * 4; ++index) {
                    accumulators[index / 4][quad * 4 + index % 4] += left[index / 4] * right[index % 4];
                }
            }
        }
    }
    __syncthreads();
#pragma unroll
    for (int row = 0; row < ROWS; ++row) {
#pragma unroll
        for (int quad = 0; quad < COLUMNS / 4; ++quad) {
            Vector<F32, 4>::store((char*)&shared.results[own_row + row][own_column + quad * 16],
                                  &accumulators[row][quad * 4]);
        }
    }
    __syncthreads();
}

} // namespace simt

// Its namespace chooses `multiply` too.
using Shared = Conditional<TENSOR_CORES, tensor_cores::Shared, simt::Shared>;
