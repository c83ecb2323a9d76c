// The softmax of each row's entries, in three passes of which the cache serves two.

// What is not visible is -inf.
fn logits(row: Row, position: u32) -> vec4<f32> {
    let place = place_of(row, position);
    var visible = QUAD < vec4(run_length());
    if bool(given.causal) {
        visible &= u32(columns_int(place.y)) * given.block + place.w + QUAD <= vec4(row.line % given.head_rows * given.block + row.part);
    }
    return select(vec4(from_bits(MINUS_INFINITY_BITS)), x_quad(x_in(place), run_length()), visible);
}

fn powers(row: Row, position: u32, largest: f32) -> vec4<f32> { return exponentials((logits(row, position) - largest) * given.scale); }

fn run(item: u32) {
    let row = row_of(item);
    // Starting from a finite value makes a row of -inf come out as zeros.
    var key = key_of(-3.4028234e38);
    for (var position = thread; position < row.runs; position += THREADS) {
        let values = logits(row, position);
        key = max(key, max(max(key_of(values.x), key_of(values.y)), max(key_of(values.z), key_of(values.w))));
    }
    let largest = value_of(highest(key));
    var partial = vec4<f32>();
    for (var position = thread; position < row.runs; position += THREADS) { partial += powers(row, position, largest); }
    let sum = total(sum_of(partial));
    let factor = select(1.0 / sum, 0.0, bitcast<u32>(sum) == 0);
    for (var position = thread; position < row.runs; position += THREADS) {
        out_set_quad(out_in(place_of(row, position)), run_length(), powers(row, position, largest) * factor);
    }
}
