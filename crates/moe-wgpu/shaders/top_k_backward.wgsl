// The gradient of the router's weights, carried back to its logits, a workgroup for each token.

fn id(place: u32) -> u32 { return experts_fetch(experts_at(token, place)); }
fn gradient_of(place: u32) -> f32 { return given.scale * gradient_float(gradient_at(token, place)); }

fn chosen_logit(place: u32) -> f32 {
    if id(place) < given.expert_count { return logit(id(place)); }
    return from_bits(MINUS_INFINITY_BITS);
}

fn run(item: u32) {
    token = item;
    let is_sigmoid = bool(given.is_sigmoid);
    let renormalize = bool(given.renormalize);
    var softmax = Softmax();
    if !is_sigmoid { softmax = measure(renormalize, select(given.expert_count, given.top_k, renormalize)); }

    // Raising one logit lowers the weights that share its divisor, by their mean gradient.
    var partial = vec2<f32>();
    for (var place = thread; place < given.top_k; place += THREADS) {
        partial += score(softmax, chosen_logit(place)) * vec2(1.0, gradient_of(place));
    }
    let divisor = select(1.0, total(partial.x) + 1e-20, is_sigmoid && renormalize);
    let mean = total(partial.y) / divisor;

    for (var expert = thread; expert < given.expert_count; expert += THREADS) {
        let own = score(softmax, logit(expert));
        let slope = select(own, own / divisor * (1.0 - own), is_sigmoid);
        var result = 0.0;
        for (var place = 0u; place < given.top_k; place++) {
            if id(place) == expert { result += slope * (gradient_of(place) - select(0.0, mean, renormalize)); }
        }
        if !is_sigmoid && !renormalize { result -= mean * own; }
        if logits_gradient_exists() { result += logits_gradient_float(logits_gradient_at(token, expert)); }
        out_set_float(out_at(token, expert), result);
    }
}
