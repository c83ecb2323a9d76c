// Lists each token's kept pairs, for a routing with many choices a token. See permute/pairs.wgsl.

fn visit(token: u32, column: u32) {
    let first = token * arguments.top_k;
    var slot = first;
    for (var choice = 0u; choice < arguments.top_k; choice++) {
        let row = row_of_pair_int(first + choice);
        if row < 0 { continue; }
        lists_set_int(2 * slot, row);
        lists_set_int(2 * slot + 1, i32(choice));
        slot++;
    }
    if slot < first + arguments.top_k { lists_set_int(2 * slot, -1); }
}
