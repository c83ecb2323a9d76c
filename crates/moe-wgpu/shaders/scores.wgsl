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
fn power(largest: f32, value: f32) -> f32 {
    if bitcast<u32>(value) == MINUS_INFINITY_BITS { return 0.0; }
    return select(exponential(value - largest), 1.0, key_of(value) == key_of(largest));
}

// Over the first `count` experts, or choices.
fn measure(are_chosen: bool, count: u32) -> Softmax {
    var key = ~MINUS_INFINITY_BITS;
    for (var index = thread; index < count; index += THREADS) { key = max(key, key_of(either_logit(are_chosen, index))); }
    let largest = value_of(highest(key));
    var partial = 0.0;
    for (var index = thread; index < count; index += THREADS) { partial += power(largest, either_logit(are_chosen, index)); }
    return Softmax(largest, total(partial));
}

fn share(softmax: Softmax, value: f32) -> f32 {
    return select(power(softmax.largest, value) / softmax.sum, 0.0, bitcast<u32>(softmax.sum) == 0);
}

fn score(softmax: Softmax, value: f32) -> f32 {
    if bool(given.is_sigmoid) { return sigmoid(value); }
    return share(softmax, value);
}
