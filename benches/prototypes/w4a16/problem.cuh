// What the host passes to a projection.
#pragma once
#include "ptx.cuh"

constexpr int MAX_GROUPS = 512;

// out[r] = weights[g] * x[r] + bias[g] for each row r of each group g. All but the weights are bf16.
struct Projection {
    uint16* out;
    const uint16* x;
    const char* weights;
    // Null, or [groups][weight_rows].
    const uint16* bias;
    // `inputs` is a multiple of 64, and `weight_rows` of 4. Rows have no gaps between them, and `x` is below 64 GiB.
    int inputs, weight_rows;
};

// Zero before a launch, and again after it.
struct Counters {
    uint32 claimed_tiles;
    // For each group, the tokens that each warp of the first projection has stored, added up.
    uint32 stored[MAX_GROUPS];
};

// The first projection reads x[token_of_row[r]]. Its weight rows are gate and up in turn, and it stores their SwiGLU.
struct Problem {
    Projection projections[2];
    const int *starts, *lengths, *token_of_row;
    Counters* counters;
    int groups;
};

// A whole layer on one token, without biases. The weights of the chosen experts are the softmax of their logits.
struct OneToken {
    uint16* out;
    const uint16 *x, *router;
    const char *gate_up, *down;
    // Scratch: [experts] and [top_k][width].
    float* logits;
    uint16* activations;
    // Multiples of 64.
    int hidden, width;
};

// Each compiled kernel tells the host how to launch it.
struct LaunchShape {
    int threads, shared_bytes, blocks_per_multiprocessor;
};
