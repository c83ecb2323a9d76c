// The whole router, a team of lanes for each token: scores, the group mask, the choice and the weights.
// The host sets LOGITS, their dtype; GROUPED; and TEAM, which is a whole warp if there are groups or more choices than
// that.
#include "routing/scores.cuh"
#include "settings.cuh"

constexpr int THREADS = 256, ROUTE_THREADS = 512;
// Groups need the keys of other lanes. Those past these counts are computed again whenever they are needed.
constexpr int CACHED_EXPERTS = 512, CACHED_GROUPS = 64;

// A key with its index, so that no two are equal and the lower index wins a tie.
inline uint64 rank_of(uint32 key, int index) { return (uint64)key << 32 | (uint32)~index; }

// Calls `visit(place, index)` for the best `wanted` of `count` keys, best first. Returns the last one's rank.
template <class Key, class Visit> uint64 select(int count, int wanted, Key key, Visit visit) {
    // Each lane queues the best few of its keys, and scans them again only when those have all won.
    // A batch of keys is loaded together.
    constexpr int QUEUED = 4, BATCH = GROUPED ? 1 : TEAM == 32 ? 4 : 8;
    uint64 queue[QUEUED] = {}, last = ~0ull;
    bool has_more = true;
    for (int place = 0; place < wanted; ++place) {
        if (has_more && queue[0] == 0) {
#pragma unroll 1
            for (int first = threadIdx.x % TEAM; first < count; first += TEAM * BATCH) {
                uint32 keys[BATCH];
#pragma unroll
                for (int slot = 0; slot < BATCH; ++slot) keys[slot] = key(min(first + slot * TEAM, count - 1));
#pragma unroll
                for (int slot = 0; slot < BATCH; ++slot) {
                    uint64 rank = rank_of(keys[slot], first + slot * TEAM);
                    if (rank >= last || first + slot * TEAM >= count) rank = 0;
#pragma unroll
                    for (uint64& queued : queue) {
                        const bool wins = rank > queued;
                        const uint64 lower = wins ? queued : rank;
                        queued = wins ? rank : queued, rank = lower;
                    }
                }
            }
            has_more = count > TEAM * QUEUED && queue[QUEUED - 1] != 0;
        }
        const uint32 high = warp_max<TEAM>(queue[0] >> 32),
                     low = warp_max<TEAM>(queue[0] >> 32 == high ? (uint32)queue[0] : 0);
        last = (uint64)high << 32 | low;
        if (queue[0] == last) {
#pragma unroll
            for (int slot = 0; slot < QUEUED; ++slot) queue[slot] = slot + 1 < QUEUED ? queue[slot + 1] : 0;
        }
        visit(place, (int)~low);
    }
    return last;
}

template <int WARPS>
void choose(const Matrix& ids, const Matrix& weights, const Matrix& logits, const Matrix& bias, const Gate& gate,
            int tokens) {
    __shared__ uint32 caches[WARPS][CACHED_EXPERTS + CACHED_GROUPS];
    uint32* const expert_keys = caches[threadIdx.x / 32];
    uint32* const group_keys = expert_keys + CACHED_EXPERTS;
    const int lane = threadIdx.x % TEAM;
    wait_for_earlier_kernels();

    for_each_token<TEAM>(tokens, [&](int64 token) {
        auto logit = [&](int expert) { return load_float(logits.at(token, expert), LOGITS); };
        Softmax<TEAM> softmax;
        if (!gate.is_sigmoid && !(gate.renormalize && gate.ranks_by_logit)) softmax.measure(gate.experts, logit);
        auto score = [&](float value) { return gate.is_sigmoid ? sigmoid(value) : softmax(value); };

        auto logit_key = [&](int expert) { return key_of(logit(expert)); };
        auto score_key = [&](int expert) {
            return key_of(__fadd_rn(score(logit(expert)), bias.data ? *(const float*)bias.at(0, expert) : 0.0f));
        };
        auto compute_key = [&](int expert) { return gate.ranks_by_logit ? logit_key(expert) : score_key(expert); };
        // A lane keeps its first choice in a register, and any later ones in the output.
        int first_choice = 0;
        auto record = [&](int place, int expert) {
            if (place == lane) first_choice = expert;
            if (place >= 32 && place % 32 == lane) *(int*)ids.at(token, place) = expert;
        };
        if (GROUPED) {
            __syncwarp();
            for (int expert = lane; expert < min(gate.experts, CACHED_EXPERTS); expert += 32) {
                expert_keys[expert] = compute_key(expert);
            }
            __syncwarp();
            auto expert_key = [&](int expert) {
                return expert < CACHED_EXPERTS ? expert_keys[expert] : compute_key(expert);
            };
            const int size = gate.experts / gate.group_count;
            auto compute_group_key = [&](int group) {
                uint32 first = 0, second = 0;
                for (int expert = group * size; expert < (group + 1) * size; ++expert) {
                    uint32 key = expert_key(expert);
                    second = max(second, min(first, key));
                    first = max(first, key);
                }
                return gate.best_two ? key_of(value_of(first) + value_of(second)) : first;
            };
            for (int group = lane; group < min(gate.group_count, CACHED_GROUPS); group += 32) {
                group_keys[group] = compute_group_key(group);
            }
            __syncwarp();
            auto group_key = [&](int group) {
                return group < CACHED_GROUPS ? group_keys[group] : compute_group_key(group);
            };
            const uint64 cut = select(gate.group_count, gate.kept_groups, group_key, [](int, int) {});
            auto masked_key = [&](int expert) {
                return rank_of(group_key(expert / size), expert / size) >= cut ? expert_key(expert) : 0;
            };
            select(gate.experts, gate.top_k, masked_key, record);
        } else if (gate.ranks_by_logit) select(gate.experts, gate.top_k, logit_key, record);
        else select(gate.experts, gate.top_k, score_key, record);
        if (lane < gate.top_k) *(int*)ids.at(token, lane) = first_choice;

        const float first_logit = logit(first_choice);
        auto chosen_logit = [&](int place) {
            return place < 32 ? first_logit : logit(*(const int*)ids.at(token, place));
        };
        float divisor = 1;
        if (gate.renormalize && gate.is_sigmoid) {
            float partial = 0;
            for (int place = lane; place < gate.top_k; place += 32) partial += sigmoid(chosen_logit(place));
            divisor = warp_sum<TEAM>(partial) + 1e-20f;
        } else if (gate.renormalize) {
            softmax.measure(gate.top_k, chosen_logit);
        }
        for (int place = lane; place < gate.top_k; place += 32) {
            *(float*)weights.at(token, place) = score(chosen_logit(place)) / divisor * gate.scale;
        }
    });
}

extern "C" __global__ void __launch_bounds__(THREADS, 4)
top_k(const Matrix ids, const Matrix weights, const Matrix logits, const Matrix bias, const Gate gate,
      const int tokens) {
    choose<THREADS / 32>(ids, weights, logits, bias, gate, tokens);
}

struct RouteOutputs {
    int *row_of_pair, *pair_of_row, *starts, *lengths, *counts;
};

constexpr int MAX_ROUTED_PAIRS = 128;

// The router and a plan without padding, in one block. So few pairs need no sort: each counts those that come before
// it.
extern "C" __global__ void __launch_bounds__(ROUTE_THREADS)
route(const Matrix ids, const Matrix weights, const Matrix logits, const Matrix bias, const Gate gate, const int tokens,
      const RouteOutputs out) {
    __shared__ int chosen[MAX_ROUTED_PAIRS];
    choose<ROUTE_THREADS / 32>(ids, weights, logits, bias, gate, tokens);
    __syncthreads();
    const int pairs = tokens * gate.top_k;
    if (threadIdx.x < pairs) {
        chosen[threadIdx.x] = *(const int*)ids.at(threadIdx.x / gate.top_k, threadIdx.x % gate.top_k);
    }
    __syncthreads();
    // An item is a pair, or after those an expert.
    for (int item = threadIdx.x; item < pairs + gate.experts; item += blockDim.x) {
        const int expert = item < pairs ? chosen[item] : item - pairs;
        int lower = 0, equal = 0;
#pragma unroll 8
        for (int other = 0; other < pairs; ++other) {
            lower += chosen[other] < expert, equal += chosen[other] == expert && other < item;
        }
        if (item < pairs) out.row_of_pair[item] = lower + equal, out.pair_of_row[lower + equal] = item;
        else out.starts[expert] = lower, out.lengths[expert] = out.counts[expert] = equal;
    }
}
