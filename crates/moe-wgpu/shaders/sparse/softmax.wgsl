// The softmax of each row's entries, in three passes of which the cache serves two.

// What is not visible is -inf.
fn logits(row: Row, position: u32) -> vec4<f32> {
    let place = place_of(row, position);
    var visible = QUAD < vec4(segment_length());
    if bool(arguments.causal) {
        visible &= u32(columns_int(place.y)) * arguments.block + place.w + QUAD <= vec4(row.line % arguments.head_rows * arguments.block + row.part);
    }
    return select(vec4(from_bits(MINUS_INFINITY_BITS)), x_quad(x_in(place), segment_length()), visible);
}

fn shifted_exponentials(row: Row, position: u32, largest: f32) -> vec4<f32> { return exponentials((logits(row, position) - largest) * arguments.scale); }

fn run(item: u32) {
    let row = row_of(item);
    // Starting from a finite value makes a row of -inf come out as zeros.
    var key = sort_key(-3.4028234e38);
    for (var position = thread; position < row.segments; position += THREADS) {
        let values = logits(row, position);
        key = max(key, max(max(sort_key(values.x), sort_key(values.y)), max(sort_key(values.z), sort_key(values.w))));
    }
    let largest = key_value(workgroup_max(key));
    var partial = vec4<f32>();
    for (var position = thread; position < row.segments; position += THREADS) { partial += shifted_exponentials(row, position, largest); }
    let sum = workgroup_sum(sum_of(partial));
    let factor = select(1.0 / sum, 0.0, bitcast<u32>(sum) == 0);
    for (var position = thread; position < row.segments; position += THREADS) {
        out_set_quad(out_in(place_of(row, position)), segment_length(), shifted_exponentials(row, position, largest) * factor);
    }
}
