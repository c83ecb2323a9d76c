// out[t] = sum over k of weights[t, k] * x[row of (t, k)], in the order of k. With ADD, the old out[t] comes first.

fn run(item: u32) {
    let chunk = chunk_of(item);
    if chunk.token >= arguments.tokens { return; }
    var sums = array<vec4<f32>, DEPTH>();
    for (var slot = 0u; slot < DEPTH; slot++) {
        let column = chunk.columns[slot];
        if ADD && column < arguments.columns { sums[slot] = out_quad(out_at(chunk.token, column), arguments.columns - column); }
    }
    for (var place = 0u; place < arguments.top_k; place++) {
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
