// From a token's logits to its scores, by a whole workgroup. The kernel defines `chosen_logit(place)`.

const THREADS = 32u;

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

fn score(softmax: Softmax, value: f32) -> f32 {
    if bool(arguments.is_sigmoid) { return sigmoid(value); }
    return softmax_of(softmax, value);
}
