// The whole router, a workgroup for each token.

fn chosen_logit(place: u32) -> f32 { return logit(experts_bits(experts_at(token, place))); }

fn run(item: u32) {
    token = item;
    rank_experts();
    // Each thread writes the choices that it reads again below.
    var last = ~Rank();
    for (var place = 0u; place < arguments.top_k; place++) {
        last = next_best(false, arguments.expert_count, last);
        if place % THREADS == thread { experts_put(experts_at(token, place), ~last.y); }
    }
    write_weights();
}
