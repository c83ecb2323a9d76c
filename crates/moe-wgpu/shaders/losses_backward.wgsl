// The gradient of the router's losses, a workgroup for each token.

// The slope of the balance loss along an expert's probability.
fn pull(expert: u32, tokens: f32) -> f32 { return given.balance * f32(given.expert_count) / tokens * (count_of(expert) / tokens); }

fn run(item: u32) {
    token = item;
    let tokens = count_of(given.expert_count);
    let scores = measure_scores();
    var partial = 0.0;
    for (var expert = thread; expert < given.expert_count; expert += THREADS) { partial += probability(scores, expert) * pull(expert, tokens); }
    let mean = total(partial);

    for (var expert = thread; expert < given.expert_count; expert += THREADS) {
        let own = share(scores.softmax, logit(expert));
        let slope = probability(scores, expert) * select(1.0, 1.0 - sigmoid(logit(expert)), bool(given.is_sigmoid));
        // A logit of -inf has no part in the z-loss, even if that is infinite.
        let of_z = select(2.0 * given.z / tokens * log_sum(scores.softmax) * own, 0.0, bitcast<u32>(own) == 0);
        out_set_float(out_at(token, expert), select(0.0, slope * (pull(expert, tokens) - mean) + of_z, tokens > 0.0 && token_counts()));
    }
}
