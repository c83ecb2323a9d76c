// The balance loss and the z-loss. Each block sums some tokens into a part of its own, and one block adds the parts.
#include "routing/scores.cuh"

constexpr int THREADS = 256, WARPS = THREADS / 32;
// The tokens that a block scores before it adds them up.
constexpr int ROUND = 32;

struct Tokens {
    Matrix logits, mask;
    int count, experts;
    ScoreKind score;

    bool counts(int64 token) const { return token < count && (!mask.data || *(const uint8*)mask.at(0, token)); }
    float logit(int64 token, int expert) const { return load_wide(logits.at(token, expert), logits.dtype); }
};

// What turns a token's logits into probabilities. A whole warp makes it.
struct Scores {
    Softmax<> softmax;
    float divisor = 1;

    void measure(const Tokens& tokens, int64 token) {
        softmax.measure(tokens.experts, [&](int expert) { return tokens.logit(token, expert); });
        if (tokens.score == ScoreKind::Softmax) return;
        float partial = 0;
#pragma unroll 1
        for (int expert = lane_index(); expert < tokens.experts; expert += 32) {
            partial += pointwise_score(tokens.score, tokens.logit(token, expert));
        }
        divisor = warp_sum(partial) + 1e-20f;
    }
    float probability(const Tokens& tokens, float logit) const {
        return tokens.score == ScoreKind::Softmax ? softmax(logit) : pointwise_score(tokens.score, logit) / divisor;
    }
};

// A part is a row of each array: an entry for each expert, and then one for the tokens and their z-loss.
extern "C" __global__ void __launch_bounds__(THREADS)
sum_loss_parts(int* part_counts, float* part_sums, const Tokens tokens, const Matrix ids, const int top_k) {
    __shared__ float saved[ROUND][3];
    const int experts = tokens.experts;
    int* const counts = part_counts + (int64)blockIdx.x * (experts + 1);
    float* const sums = part_sums + (int64)blockIdx.x * (experts + 1);
    wait_for_earlier_kernels();
    for (int index = threadIdx.x; index <= experts; index += THREADS) counts[index] = 0, sums[index] = 0;

    for (int64 first = blockIdx.x * ROUND; first < tokens.count; first += gridDim.x * ROUND) {
        __syncthreads();
        for (int slot = threadIdx.x / 32; slot < ROUND; slot += WARPS) {
            if (!tokens.counts(first + slot)) continue;
            Scores scores;
            scores.measure(tokens, first + slot);
            if (lane_index() == 0) {
                saved[slot][0] = scores.softmax.largest, saved[slot][1] = scores.softmax.sum,
                saved[slot][2] = scores.divisor;
            }
            for (int choice = lane_index(); choice <= top_k; choice += 32) {
                const int64 id = choice < top_k ? load_integer(ids, first + slot, choice) : experts;
                if (choice == top_k || (uint64)id < experts) atomicAdd(&counts[id], 1);
            }
        }
        __syncthreads();
        for (int index = threadIdx.x; index <= experts; index += THREADS) {
            float sum = 0;
            for (int slot = 0; slot < ROUND; ++slot) {
                if (!tokens.counts(first + slot)) continue;
                const Scores scores{{saved[slot][0], saved[slot][1]}, saved[slot][2]};
                if (index < experts) sum += scores.probability(tokens, tokens.logit(first + slot, index));
                else sum += scores.softmax.log_sum() * scores.softmax.log_sum();
            }
            sums[index] += sum;
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS)
finish_losses(float* losses, int64* counts, float* sums, const int* part_counts, const float* part_sums,
              const int parts, const int experts, const int add) {
    wait_for_earlier_kernels();
    for (int index = threadIdx.x; index <= experts; index += THREADS) {
        int64 count = 0;
        float sum = 0;
#pragma unroll 16
        for (int64 part = 0; part < parts; ++part) {
            count += part_counts[part * (experts + 1) + index], sum += part_sums[part * (experts + 1) + index];
        }
        counts[index] = count + (add ? counts[index] : 0), sums[index] = sum + (add ? sums[index] : 0);
    }
    __syncthreads();
    if (threadIdx.x >= 32) return;
    const float total = max(counts[experts], 1ll);
    float product = 0;
    for (int expert = threadIdx.x; expert < experts; expert += 32) {
        product += counts[expert] / total * (sums[expert] / total);
    }
    product = warp_sum(product);
    if (threadIdx.x == 0) losses[0] = experts * product, losses[1] = sums[experts] / total;
}

extern "C" __global__ void __launch_bounds__(THREADS)
losses_backward(const Matrix out, const Tokens tokens, const int64* counts, const float balance, const float z) {
    wait_for_earlier_kernels();
    const float total = counts[tokens.experts];
    auto pull = [&](int expert) { return balance * tokens.experts / total * (counts[expert] / total); };

    for (int64 token = warp_in_grid(); token < tokens.count; token += warps_in_grid()) {
        if (total == 0 || !tokens.counts(token)) {
#pragma unroll 1
            for (int expert = lane_index(); expert < tokens.experts; expert += 32) {
                store_float(out.at(token, expert), out.dtype, 0);
            }
            continue;
        }
        Scores scores;
        scores.measure(tokens, token);
        float mean = 0;
#pragma unroll 1
        for (int expert = lane_index(); expert < tokens.experts; expert += 32) {
            mean += scores.probability(tokens, tokens.logit(token, expert)) * pull(expert);
        }
        mean = warp_sum(mean);
#pragma unroll 1
        for (int expert = lane_index(); expert < tokens.experts; expert += 32) {
            const float logit = tokens.logit(token, expert), share = scores.softmax(logit);
            float derivative = scores.probability(tokens, logit);
            if (tokens.score != ScoreKind::Softmax)
                derivative *= log_derivative(tokens.score, pointwise_score(tokens.score, logit));
            // A logit of -inf has no part in the z-loss, even if that is infinite.
            const float grad_z = share == 0 ? 0 : 2 * z / total * scores.softmax.log_sum() * share;
            store_float(out.at(token, expert), out.dtype, derivative * (pull(expert) - mean) + grad_z);
        }
    }
}
