// The two numbers that the backward pass needs of each query.
//
// A probability is exp(score - normalizer), and its score's gradient is probability * (grad_probability - mean). That
// mean of the probabilities' gradients equals the dot product of `out` and `grad_out`.

fn visit(matrix: u32, query: u32) {
    let row = vec3(matrix / arguments.heads, matrix % arguments.heads, query);
    var products = vec4<f32>();
    for (var column = 0u; column < arguments.width; column += 4) {
        let place = vec4(row, column);
        products += out_quad(out_in(place), arguments.width - column) * grad_out_quad(grad_out_in(place), arguments.width - column);
    }
    // A row of -inf gets probabilities of zero.
    let normalizer = log_sum_exp_bits(log_sum_exp_in(vec4(row, 0)));
    statistics_set_bits(statistics_in(vec4(row, 0)), select(normalizer, INFINITY_BITS, normalizer == MINUS_INFINITY_BITS));
    statistics_set_float(statistics_in(vec4(row, 1)), sum_of(products));
}
