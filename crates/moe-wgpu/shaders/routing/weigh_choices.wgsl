// The weights of choices that the caller has made, a workgroup for each token.

// -1 for an id that names no expert.
fn known_id(place: u32) -> i32 {
    let id = ids_integer(ids_at(token, place));
    return select(-1, i32(id.x), id.y == 0 && id.x < arguments.expert_count);
}

fn chosen_logit(place: u32) -> f32 {
    let id = known_id(place);
    if id < 0 { return from_bits(MINUS_INFINITY_BITS); }
    return logit(u32(id));
}

fn run(item: u32) {
    token = item;
    let renormalize = bool(arguments.renormalize);
    var softmax = Softmax();
    if !is_pointwise() { softmax = softmax_statistics(renormalize, select(arguments.expert_count, arguments.top_k, renormalize)); }
    var partial = 0.0;
    for (var place = thread; place < arguments.top_k; place += THREADS) { partial += score(softmax, chosen_logit(place)); }
    let divisor = select(1.0, workgroup_sum(partial) + 1e-20, is_pointwise() && renormalize);
    for (var place = thread; place < arguments.top_k; place += THREADS) {
        experts_put(experts_at(token, place), bitcast<u32>(known_id(place)));
        weights_put(weights_at(token, place), bitcast<u32>(score(softmax, chosen_logit(place)) / divisor * arguments.scale));
    }
}
