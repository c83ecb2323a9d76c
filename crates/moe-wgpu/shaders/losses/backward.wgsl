// The gradient of the router's losses, a workgroup for each token.

// The derivative of the balance loss by an expert's probability.
fn grad_probability(expert: u32, tokens: f32) -> f32 { return arguments.balance * f32(arguments.expert_count) / tokens * (count_of(expert) / tokens); }

fn run(item: u32) {
    token = item;
    let tokens = count_of(arguments.expert_count);
    let scores = token_scores();
    var partial = 0.0;
    for (var expert = thread; expert < arguments.expert_count; expert += THREADS) { partial += probability(scores, expert) * grad_probability(expert, tokens); }
    let mean = workgroup_sum(partial);

    for (var expert = thread; expert < arguments.expert_count; expert += THREADS) {
        let own = softmax_of(scores.softmax, logit(expert));
        let derivative = probability(scores, expert) * log_derivative(logit(expert));
        // A logit of -inf has no part in the z-loss, even if that is infinite.
        let grad_z = select(2.0 * arguments.z / tokens * log_sum_exp(scores.softmax) * own, 0.0, bitcast<u32>(own) == 0);
        out_set_float(out_at(token, expert), select(0.0, derivative * (grad_probability(expert, tokens) - mean) + grad_z, tokens > 0.0 && is_token_counted()));
    }
}
