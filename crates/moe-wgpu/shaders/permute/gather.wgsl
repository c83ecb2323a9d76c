// out[r] = weights[p] * x[p / K], and zero for an unused row. With no pairs it is a plain conversion.
//
// It walks tokens rather than rows, so x is read once however many rows a token has. A COPY leaves the bits alone.

fn is_unused(row: u32) -> bool { return pair_of_row_int(row) < 0; }

fn run(item: u32) {
    if item < arguments.clearing_items {
        clear_unused_rows(item);
        return;
    }
    let chunk = chunk_of(item - arguments.clearing_items);
    if chunk.token >= arguments.tokens { return; }
    let packets = load_chunk(chunk.token, chunk);
    for (var place = 0u; place < arguments.top_k; place++) {
        let pair = pair_at(chunk.token, place);
        if ends_list(pair) { break; }
        if pair.row < 0 { continue; }
        let weight = weight_of(chunk.token, pair);
        for (var slot = 0u; slot < DEPTH; slot++) {
            let column = chunk.columns[slot];
            if !COPY {
                store_real(u32(pair.row), column, weight * real_values(packets[slot], chunk.token, column));
            } else if column < arguments.columns {
                out_store(out_at(u32(pair.row), column), arguments.columns - column, packets[slot]);
            }
        }
    }
}
