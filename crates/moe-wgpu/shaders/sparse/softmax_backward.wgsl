// The gradient of the softmax of each row's entries.

// A run's probabilities times its gradient less `mean`. One that is zero gives zero, whatever its gradient.
fn weighed(place: vec4<u32>, mean: f32) -> vec4<f32> {
    let shares = probabilities_quad(probabilities_in(place), run_length());
    return select(shares * (gradient_quad(gradient_in(place), run_length()) - mean), vec4<f32>(), magnitude_bits(shares) == vec4(0u));
}

fn run(item: u32) {
    let row = row_of(item);
    var partial = vec4<f32>();
    for (var position = thread; position < row.runs; position += THREADS) { partial += weighed(place_of(row, position), 0.0); }
    let mean = total(sum_of(partial));
    for (var position = thread; position < row.runs; position += THREADS) {
        let place = place_of(row, position);
        out_set_quad(out_in(place), run_length(), given.scale * weighed(place, mean));
    }
}
