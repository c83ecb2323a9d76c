// The softmax of each row's entries, and its gradient. A part of a line is PART_ROWS, 1 or 2, of its rows of elements.
//
// A thread holds HELD vectors of WIDTH elements. A row that fits its team's registers is read once, and a longer one
// again for each pass. If half as many registers will do, each half of a warp takes a row.
#include "common/math.cuh"
#include "sparse/teams.cuh"

constexpr int HELD = WIDTH == 1 ? 16 : 3, VECTORS_PER_ENTRY = BLOCK / WIDTH;

using Held = float[HELD][WIDTH];

inline int vectors_of(const Team& team) { return (team.end - team.begin) * VECTORS_PER_ENTRY; }

// A row as a list of vectors, which LANES threads of each of the team's warps take in turn. They use SLOTS of HELD.
template <int LANES, bool FITS, int SLOTS = HELD> struct Row {
    const Team& team;
    const int number, vectors = vectors_of(team), threads = LANES * team.warps;

    int vector_of(int first, int slot) const {
        return first + slot * threads + team.warp * LANES + threadIdx.x % LANES;
    }
    int entry_of(int vector) const { return team.begin + (uint32)vector / VECTORS_PER_ENTRY; }
    int column_of(int vector) const {
        return (VECTORS_PER_ENTRY <= LANES ? threadIdx.x : (uint32)vector) % VECTORS_PER_ENTRY * WIDTH;
    }
    char* address(const Stack& values, int vector) const {
        return values.at(team.batch, 0, number, column_of(vector)) +
               (uint32)entry_of(vector) * (uint64)values.strides[1];
    }

    float largest(float value) const {
        return team.reduce<LANES>(value, [](float left, float right) { return fmaxf(left, right); });
    }
    float sum(float value) const {
        return team.reduce<LANES>(value, [](float left, float right) { return left + right; });
    }

    // Calls `body(first vector)` for each filling of the registers.
    template <class Body> void for_each_round(Body body) const {
        if constexpr (FITS) body(0);
        else
            for (int first = 0; first < vectors; first += HELD * threads) body(first);
    }

    // Calls `body(slot, vector)` for this thread's vectors of a round.
    template <class Body> void for_each_vector(int first, Body body) const {
#pragma unroll
        for (int slot = 0; slot < SLOTS; ++slot) {
            if (vector_of(first, slot) < vectors) body(slot, vector_of(first, slot));
        }
    }

    // Calls `body(slot, offset)` for their elements.
    template <class Body> void for_each_element(int first, Body body) const {
        for_each_vector(first, [&](int slot, int) {
#pragma unroll
            for (int offset = 0; offset < WIDTH; ++offset) body(slot, offset);
        });
    }

    // Slots past the end repeat the last entry, so that no load waits behind a branch.
    template <DType DTYPE> void load(Held& held, const Stack& values, int first) const {
#pragma unroll
        for (int slot = 0; slot < SLOTS; ++slot) {
            const auto vector = Vector<DTYPE, WIDTH>::load(address(values, min(vector_of(first, slot), vectors - 1)));
#pragma unroll
            for (int offset = 0; offset < WIDTH; ++offset) held[slot][offset] = vector[offset];
        }
    }

    template <class Value> void store(const Stack& out, int first, Value value) const {
        for_each_vector(first, [&](int slot, int vector) {
            float values[WIDTH];
#pragma unroll
            for (int offset = 0; offset < WIDTH; ++offset) values[offset] = value(slot, offset);
            Vector<OUT, WIDTH>::store(address(out, vector), values);
        });
    }
};

// Calls `body(row, fits)` for this thread's rows.
template <class Body> void for_each_row(const Index& index, const Schedule& schedule, Body body) {
    for_each_part(index, schedule, [&](const Team& team) {
        const int top = BLOCK > 1 ? team.part * PART_ROWS : 0, vectors = vectors_of(team);
        if (vectors == 0) return;
#pragma unroll 1
        for (int row = top; row < top + PART_ROWS; ++row) {
            if (PART_ROWS > 1 && vectors <= HELD * 16 * team.warps)
                body(Row<16, true>{team, row++ + lane_index() / 16}, true);
            else if (BLOCK == 1 && vectors <= 2 * 32 * team.warps) body(Row<32, true, 2>{team, row}, true);
            else if (vectors <= HELD * 32 * team.warps) body(Row<32, true>{team, row}, true);
            else body(Row<32, false>{team, row}, false);
        }
    });
}

// A small CSR matrix is two waits for memory: the offsets, and then the values. Asking L2 for its first values makes
// them one.
inline void prefetch_first_values(const Stack& values, const Index& index) {
    constexpr int ASKING_BLOCKS = 512, ENTRIES_PER_LANE = 32;
    if (BLOCK > 1 || blockIdx.x >= ASKING_BLOCKS || threadIdx.x >= 32) return;
    const int entry = (blockIdx.x * 32 + threadIdx.x) * ENTRIES_PER_LANE;
    if (entry < index.entries) prefetch(values.at(0, entry, 0, 0));
}

// FIRST is the dtype of x.
extern "C" __global__ void __launch_bounds__(THREADS, 4)
softmax(const Stack out, const Stack x, const Index index, const Schedule schedule, const float scale,
        const int causal) {
    wait_for_earlier_kernels();
    prefetch_first_values(x, index);
    for_each_row(index, schedule, [&](const auto& row, bool fits) {
        Held held;
        auto load = [&](int first) {
            row.template load<FIRST>(held, x, first);
            if (!causal) return;
            const int number = (uint32)row.team.line % index.rows * BLOCK + row.number;
            row.for_each_vector(first, [&](int slot, int vector) {
                const int visible = number + 1 - (index.columns[row.entry_of(vector)] * BLOCK + row.column_of(vector));
#pragma unroll
                for (int offset = 0; offset < WIDTH; ++offset) {
                    held[slot][offset] = offset < visible ? held[slot][offset] : -infinity();
                }
            });
        };
        // Starting from a finite value makes a row of -inf come out as zeros.
        float largest = -3.40282347e38f, sum = 0;
        row.for_each_round([&](int first) {
            load(first);
            row.for_each_element(first, [&](int slot, int offset) { largest = fmaxf(largest, held[slot][offset]); });
        });
        largest = row.largest(largest);

        auto raise = [&](int slot, int offset) {
            return held[slot][offset] = fast_exp(held[slot][offset] - largest, scale);
        };
        row.for_each_round([&](int first) {
            if (!fits) load(first);
            row.for_each_element(first, [&](int slot, int offset) { sum += raise(slot, offset); });
        });
        sum = row.sum(sum);

        const float factor = sum == 0 ? 0.0f : 1.0f / sum;
        row.for_each_round([&](int first) {
            if (!fits) load(first), row.for_each_element(first, raise);
            row.store(out, first, [&](int slot, int offset) { return held[slot][offset] * factor; });
        });
    });
}

// FIRST is the dtype of the probabilities, and SECOND that of their gradient.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
softmax_backward(const Stack out, const Stack probabilities, const Stack gradient, const Index index,
                 const Schedule schedule, const float scale) {
    wait_for_earlier_kernels();
    prefetch_first_values(probabilities, index), prefetch_first_values(gradient, index);
    for_each_row(index, schedule, [&](const auto& row, bool fits) {
        Held shares, held;
        auto load = [&](int first) {
            row.template load<FIRST>(shares, probabilities, first), row.template load<SECOND>(held, gradient, first);
        };
        auto weigh = [](float share, float value) { return share == 0 ? 0.0f : share * value; };
        float mean = 0;
        row.for_each_round([&](int first) {
            load(first);
            row.for_each_element(
                first, [&](int slot, int offset) { mean += weigh(shares[slot][offset], held[slot][offset]); });
        });
        mean = row.sum(mean);

        row.for_each_round([&](int first) {
            if (!fits) load(first);
            row.store(out, first, [&](int slot, int offset) {
                return scale * weigh(shares[slot][offset], held[slot][offset] - mean);
            });
        });
    });
}
