// From a token's logits to its scores, by a whole workgroup. The kernel defines `chosen_logit(place)`.

var<private> token: u32;

fn logit(expert: u32) -> f32 { return logits_float(logits_at(token, expert)); }

fn either_logit(is_chosen: bool, index: u32) -> f32 {
    if is_chosen { return chosen_logit(index); }
    return logit(index);
}

struct Softmax {
    largest: f32,
    sum: f32,
}

// Written so that infinite logits give no NaN.
fn shifted_exponential(largest: f32, value: f32) -> f32 {
    if bitcast<u32>(value) == MINUS_INFINITY_BITS { return 0.0; }
    return select(exponential(value - largest), 1.0, sort_key(value) == sort_key(largest));
}

// Over the first `count` experts, or choices.
fn softmax_statistics(are_chosen: bool, count: u32) -> Softmax {
    var key = ~MINUS_INFINITY_BITS;
    for (var index = thread; index < count; index += THREADS) { key = max(key, sort_key(either_logit(are_chosen, index))); }
    let largest = key_value(workgroup_max(key));
    var partial = 0.0;
    for (var index = thread; index < count; index += THREADS) { partial += shifted_exponential(largest, either_logit(are_chosen, index)); }
    return Softmax(largest, workgroup_sum(partial));
}

fn softmax_of(softmax: Softmax, value: f32) -> f32 {
    return select(shifted_exponential(softmax.largest, value) / softmax.sum, 0.0, bitcast<u32>(softmax.sum) == 0);
}

// Any score but the softmax depends on its own logit alone.
fn is_pointwise() -> bool { return arguments.score != Score_Softmax; }

// The logarithm of 1 + `value`, for values from zero to one. The built-in's error near one is absolute, so this is
// a series in value / (2 + value).
fn log_of_one_plus(value: f32) -> f32 {
    let ratio = value / (2.0 + value);
    var series = 0.0;
    for (var odd = 15; odd > 0; odd -= 2) { series = series * ratio * ratio + 2.0 / f32(odd); }
    return ratio * series;
}

fn softplus(value: f32) -> f32 { return max(value, 0.0) + log_of_one_plus(exponential(-abs(value))); }

fn pointwise_score(value: f32) -> f32 {
    if arguments.score == Score_Sigmoid { return sigmoid(value); }
    // `sqrt` need not be right for zero, infinity or NaN, which are their own roots.
    let square = softplus(value);
    return select(square, sqrt(square), are_finite(vec4(square)).x && square > 0.0);
}

// The derivative of the logarithm of a score, before any division by a sum, by its logit `value`.
fn log_derivative(value: f32) -> f32 {
    if !is_pointwise() { return 1.0; }
    if arguments.score == Score_Sigmoid { return 1.0 - sigmoid(value); }
    // Far below zero the quotient has reached its limit, and would end as 0 / 0.
    return select(sigmoid(value) / (2.0 * softplus(value)), 0.5, value < -20.0);
}

fn score(softmax: Softmax, value: f32) -> f32 {
    if is_pointwise() { return pointwise_score(value); }
    return softmax_of(softmax, value);
}
