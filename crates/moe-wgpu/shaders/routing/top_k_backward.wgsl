// The gradient of the router's weights, carried back to its logits, a workgroup for each token.

fn id(place: u32) -> u32 { return experts_fetch(experts_at(token, place)); }
fn is_dropped(place: u32) -> bool { return id(place) >= arguments.expert_count; }
fn grad_weight(place: u32) -> f32 { return arguments.scale * gradient_float(gradient_at(token, place)); }

fn chosen_logit(place: u32) -> f32 {
    if is_dropped(place) { return from_bits(MINUS_INFINITY_BITS); }
    return logit(id(place));
}

fn run(item: u32) {
    token = item;
    let renormalize = bool(arguments.renormalize);
    var softmax = Softmax();
    if !is_pointwise() { softmax = softmax_statistics(renormalize, select(arguments.expert_count, arguments.top_k, renormalize)); }

    // Raising one logit lowers the weights that share its divisor, by their mean gradient.
    var partial = vec2<f32>();
    for (var place = thread; place < arguments.top_k; place += THREADS) {
        // Its weight is zero, but its gradient may be NaN.
        if is_dropped(place) { continue; }
        partial += score(softmax, chosen_logit(place)) * vec2(1.0, grad_weight(place));
    }
    let divisor = select(1.0, workgroup_sum(partial.x) + 1e-20, is_pointwise() && renormalize);
    let mean = workgroup_sum(partial.y) / divisor;

    for (var expert = thread; expert < arguments.expert_count; expert += THREADS) {
        let own = score(softmax, logit(expert));
        let derivative = own / divisor * log_derivative(logit(expert));
        var result = 0.0;
        var has_choices = false;
        for (var place = 0u; place < arguments.top_k; place++) {
            has_choices |= !is_dropped(place);
            if id(place) == expert { result += derivative * (grad_weight(place) - select(0.0, mean, renormalize)); }
        }
        // With every choice dropped, no weight depends on the logits, even if they are NaN.
        if !is_pointwise() && !renormalize && has_choices { result -= mean * own; }
        if logits_gradient_exists() { result += logits_gradient_float(logits_gradient_at(token, expert)); }
        out_set_float(out_at(token, expert), result);
    }
}
