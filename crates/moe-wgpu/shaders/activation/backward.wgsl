// The gradient of an activation, a workgroup for each row. See `RoutedRows` in the core.
// Without `pair_of_row`, every row is used and has a weight of one. `dots` must start at zero.

const THREADS = 64u;

fn run(row: u32) {
    var pair = 0;
    if pair_of_row_exists() { pair = pair_of_row_int(row); }
    if pair < 0 { return; }
    let token = u32(pair) / arguments.top_k;
    let choice = u32(pair) % arguments.top_k;
    var weight = 1.0;
    if weights_exists() { weight = weights_float(weights_at(token, choice)); }

    var sums = vec4<f32>();
    for (var column = 4 * thread; column < arguments.width; column += 4 * THREADS) {
        let count = arguments.width - column;
        let up_column = u32(GATED) * arguments.width + column;
        let own = activate(x_quad(x_at(row, column), count), x_quad(x_at(row, up_column), count));
        let gradients = gradient_quad(gradient_at(row, column), count);
        sums = fma(own.values, gradients, sums);
        out_set_quad(out_at(row, column), count, select(weight * gradients * own.derivatives, vec4<f32>(), own.stops));
        if GATED {
            let up_gradients = select(weight * gradients * own.up_derivatives, vec4<f32>(), own.up_stops);
            out_set_quad(out_at(row, up_column), count, up_gradients);
        }
        if weighted_exists() { weighted_set_quad(weighted_at(row, column), count, weight * own.values); }
    }
    if !dots_exists() { return; }
    var sum = workgroup_sum(sum_of(sums));
    if offsets_exists() { sum += offsets_float(offsets_at(row, 0)); }
    if thread == 0 { dots_set_float(dots_at(token, choice), sum); }
}
