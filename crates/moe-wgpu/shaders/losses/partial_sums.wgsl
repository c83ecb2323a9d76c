// The first step of the router's losses. Each workgroup sums some tokens into its row of `parts`, and adds to `counts`.
// Both have an entry for each expert, and then one for the tokens and their z-loss.

fn run(part: u32) {
    let experts = arguments.expert_count;
    for (var index = thread; index <= experts; index += THREADS) { parts_put(parts_at(part, index), 0); }
    var tokens = 0u;
    for (token = part; token < arguments.tokens; token += arguments.items) {
        if !is_token_counted() { continue; }
        tokens++;
        let scores = token_scores();
        for (var index = thread; index <= experts; index += THREADS) {
            var term = log_sum_exp(scores.softmax) * log_sum_exp(scores.softmax);
            if index < experts { term = probability(scores, index); }
            let at = parts_at(part, index);
            parts_put(at, bitcast<u32>(bitcast<f32>(parts_fetch(at)) + term));
        }
        for (var choice = thread; choice < arguments.top_k; choice += THREADS) {
            let id = ids_integer(ids_at(token, choice));
            if is_below(id, experts) { counts_add(counts_at(0, id.x), 1); }
        }
    }
    if thread == 0 { counts_add(counts_at(0, experts), tokens); }
}
