// What a workgroup needs to choose a token's experts: their ranks, the group mask, and the weights of the choices.

// Keys past these counts are computed again whenever they are needed.
const CACHED_EXPERTS = 512u;
const CACHED_GROUPS = 64u;

var<workgroup> expert_keys: array<u32, CACHED_EXPERTS>;
var<workgroup> group_keys: array<u32, CACHED_GROUPS>;
var<private> full_softmax: Softmax;
// The last group that is kept.
var<private> cut: Rank;

// A key with the complement of its index, so that no two are equal and the lower index wins a tie.
alias Rank = vec2<u32>;

fn is_worse(left: Rank, right: Rank) -> bool { return left.x < right.x || (left.x == right.x && left.y < right.y); }

fn compute_expert_key(expert: u32) -> u32 {
    if bool(arguments.ranks_by_logit) { return sort_key(logit(expert)); }
    var value = score(full_softmax, logit(expert));
    if bias_exists() { value += bias_float(bias_at(0, expert)); }
    return sort_key(value);
}

fn expert_key(expert: u32) -> u32 {
    if expert < CACHED_EXPERTS { return expert_keys[expert]; }
    return compute_expert_key(expert);
}

fn compute_group_key(group: u32) -> u32 {
    var first = 0u;
    var second = 0u;
    for (var expert = group * arguments.group_size; expert < (group + 1) * arguments.group_size; expert++) {
        let key = expert_key(expert);
        second = max(second, min(first, key));
        first = max(first, key);
    }
    return select(first, sort_key(key_value(first) + key_value(second)), bool(arguments.best_two));
}

fn group_rank(group: u32) -> Rank {
    if group < CACHED_GROUPS { return Rank(group_keys[group], ~group); }
    return Rank(compute_group_key(group), ~group);
}

fn rank_of(is_group: bool, index: u32) -> Rank {
    if is_group { return group_rank(index); }
    if GROUPED && is_worse(group_rank(index / arguments.group_size), cut) { return Rank(); }
    return Rank(expert_key(index), ~index);
}

// The best of `count` groups or experts that is worse than `last`.
fn next_best(are_groups: bool, count: u32, last: Rank) -> Rank {
    var best = Rank();
    for (var index = thread; index < count; index += THREADS) {
        let rank = rank_of(are_groups, index);
        if is_worse(rank, last) && is_worse(best, rank) { best = rank; }
    }
    let key = workgroup_max(best.x);
    return Rank(key, workgroup_max(select(0u, best.y, best.x == key)));
}

// Comes before any `rank_of`.
fn rank_experts() {
    if !is_pointwise() && !(bool(arguments.renormalize) && bool(arguments.ranks_by_logit)) { full_softmax = softmax_statistics(false, arguments.expert_count); }
    for (var expert = thread; expert < min(arguments.expert_count, CACHED_EXPERTS); expert += THREADS) {
        expert_keys[expert] = compute_expert_key(expert);
    }
    workgroupBarrier();
    if GROUPED {
        let groups = arguments.expert_count / arguments.group_size;
        for (var group = thread; group < min(groups, CACHED_GROUPS); group += THREADS) { group_keys[group] = compute_group_key(group); }
        workgroupBarrier();
        cut = ~Rank();
        for (var kept = 0u; kept < arguments.kept_groups; kept++) { cut = next_best(true, groups, cut); }
    }
}

fn write_weights() {
    let renormalize = bool(arguments.renormalize);
    var softmax = full_softmax;
    var divisor = 1.0;
    if renormalize && is_pointwise() {
        var partial = 0.0;
        for (var place = thread; place < arguments.top_k; place += THREADS) { partial += pointwise_score(chosen_logit(place)); }
        divisor = workgroup_sum(partial) + 1e-20;
    } else if renormalize {
        softmax = softmax_statistics(true, arguments.top_k);
    }
    for (var place = thread; place < arguments.top_k; place += THREADS) {
        weights_put(weights_at(token, place), bitcast<u32>(score(softmax, chosen_logit(place)) / divisor * arguments.scale));
    }
}
