// out[t] = sum over k of weights[t, k] * x[row of (t, k)], in the order of k.

fn run(item: u32) {
    let chunk = chunk_of(item);
    if chunk.token >= given.tokens { return; }
    var sums = array<vec4<f32>, DEPTH>();
    for (var place = 0u; place < given.top_k; place++) {
        let pair = pair_at(chunk.token, place);
        if ends_list(pair) { break; }
        if pair.row < 0 { continue; }
        let packets = load_chunk(u32(pair.row), chunk);
        let weight = vec4(weight_of(chunk.token, pair));
        for (var slot = 0u; slot < DEPTH; slot++) {
            sums[slot] = fma(weight, real_values(packets[slot], u32(pair.row), chunk.columns[slot]), sums[slot]);
        }
    }
    for (var slot = 0u; slot < DEPTH; slot++) { store_real(chunk.token, chunk.columns[slot], sums[slot]); }
}
