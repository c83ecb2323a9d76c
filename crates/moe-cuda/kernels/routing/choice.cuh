// From a token's logits to its experts and their weights, by a team of lanes: scores, the group mask, and top-k.
//
// The host sets GROUPED, and TEAM, which is a whole warp if there are groups or more choices than that.
#pragma once
#include "routing/scores.cuh"
#include "settings.cuh"

// Groups need the keys of other lanes. Those past these counts are computed again whenever they are needed.
constexpr int CACHED_EXPERTS = 512, CACHED_GROUPS = 64;
// One for each warp, in shared memory.
struct KeyCache {
    uint32 experts[CACHED_EXPERTS], groups[CACHED_GROUPS];
};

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

// Writes row `token` of `ids` and `weights`, from `logit(expert)`. Before the weights are computed, lane k of the team
// calls `announce` with the k-th choice.
template <class Logit, class Announce>
void choose(const Matrix& ids, const Matrix& weights, int64 token, Logit logit, const Matrix& bias, const Gate& gate,
            KeyCache& cache, Announce announce) {
    const int lane = threadIdx.x % TEAM;
    Softmax<TEAM> softmax;
    if (!gate.is_pointwise() && !(gate.renormalize && gate.ranks_by_logit)) softmax.measure(gate.experts, logit);
    auto score = [&](float value) { return gate.is_pointwise() ? pointwise_score(gate.score, value) : softmax(value); };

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
            cache.experts[expert] = compute_key(expert);
        }
        __syncwarp();
        auto expert_key = [&](int expert) {
            return expert < CACHED_EXPERTS ? cache.experts[expert] : compute_key(expert);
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
            cache.groups[group] = compute_group_key(group);
        }
        __syncwarp();
        auto group_key = [&](int group) {
            return group < CACHED_GROUPS ? cache.groups[group] : compute_group_key(group);
        };
        const uint64 cut = select(gate.group_count, gate.kept_groups, group_key, [](int, int) {});
        auto masked_key = [&](int expert) {
            return rank_of(group_key(expert / size), expert / size) >= cut ? expert_key(expert) : 0;
        };
        select(gate.experts, gate.top_k, masked_key, record);
    } else if (gate.ranks_by_logit) select(gate.experts, gate.top_k, logit_key, record);
    else select(gate.experts, gate.top_k, score_key, record);
    announce(first_choice);
    if (lane < gate.top_k) *(int*)ids.at(token, lane) = first_choice;

    const float first_logit = logit(first_choice);
    auto chosen_logit = [&](int place) { return place < 32 ? first_logit : logit(*(const int*)ids.at(token, place)); };
    float divisor = 1;
    if (gate.renormalize && gate.is_pointwise()) {
        float partial = 0;
        for (int place = lane; place < gate.top_k; place += 32) partial += score(chosen_logit(place));
        divisor = warp_sum<TEAM>(partial) + 1e-20f;
    } else if (gate.renormalize) {
        softmax.measure(gate.top_k, chosen_logit);
    }
    for (int place = lane; place < gate.top_k; place += 32) {
        *(float*)weights.at(token, place) = score(chosen_logit(place)) / divisor * gate.scale;
    }
}
