// The gradient of the softmax of each row's entries.

// A segment's probabilities times its gradient less `mean`. One that is zero gives zero, whatever its gradient.
fn weighted(place: vec4<u32>, mean: f32) -> vec4<f32> {
    let probabilities = probabilities_quad(probabilities_in(place), segment_length());
    return select(probabilities * (gradient_quad(gradient_in(place), segment_length()) - mean), vec4<f32>(), magnitude_bits(probabilities) == vec4(0u));
}

fn run(item: u32) {
    let row = row_of(item);
    var partial = vec4<f32>();
    for (var position = thread; position < row.segments; position += THREADS) { partial += weighted(place_of(row, position), 0.0); }
    let mean = workgroup_sum(sum_of(partial));
    for (var position = thread; position < row.segments; position += THREADS) {
        let place = place_of(row, position);
        out_set_quad(out_in(place), segment_length(), arguments.scale * weighted(place, mean));
    }
}
