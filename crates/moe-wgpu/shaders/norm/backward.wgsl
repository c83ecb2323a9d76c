// The gradients of the RMS norm. See `RmsNormBackwardRequest` in the core.

fn weighted_gradient(row: u32, column: u32) -> f32 {
    return gradient_float(gradient_at(row, column)) * weight_float(weight_at(0, column));
}

fn run(row: u32) {
    let factor = row_factor(row);
    var partial = 0.0;
    for (var column = thread; column < arguments.columns; column += THREADS) {
        partial += weighted_gradient(row, column) * (x_float(x_at(row, column)) * factor);
    }
    let mean = row_mean(partial);
    for (var column = thread; column < arguments.columns; column += THREADS) {
        let normalized = x_float(x_at(row, column)) * factor;
        if out_exists() {
            var result = (weighted_gradient(row, column) - normalized * mean) * factor;
            if bool(arguments.add) { result += out_float(out_at(row, column)); }
            out_set_float(out_at(row, column), result);
        }
        if terms_exists() { terms_set_float(terms_at(row, column), gradient_float(gradient_at(row, column)) * normalized); }
    }
}
