// A token's probabilities, as the router's losses count them.

struct Scores {
    softmax: Softmax,
    divisor: f32,
}

// scores.wgsl asks for this, but the losses take no softmax over choices.
fn chosen_logit(place: u32) -> f32 { return 0.0; }

fn is_token_counted() -> bool { return !mask_exists() || mask_bits(mask_at(0, token)) != 0; }

fn token_scores() -> Scores {
    let softmax = softmax_statistics(false, arguments.expert_count);
    if !is_pointwise() { return Scores(softmax, 1.0); }
    var partial = 0.0;
    for (var expert = thread; expert < arguments.expert_count; expert += THREADS) { partial += pointwise_score(logit(expert)); }
    return Scores(softmax, workgroup_sum(partial) + 1e-20);
}

fn probability(scores: Scores, expert: u32) -> f32 { return score(scores.softmax, logit(expert)) / scores.divisor; }

// The series carries a NaN through, which the built-in logarithm need not.
fn log_sum_exp(softmax: Softmax) -> f32 {
    return softmax.largest + select(log(softmax.sum), log_of_one_plus(softmax.sum - 1.0), softmax.sum < 2.0 || is_nan(softmax.sum));
}
