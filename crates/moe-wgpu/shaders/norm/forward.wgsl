// The RMS norm.

fn run(row: u32) {
    let factor = row_factor(row);
    for (var column = thread; column < arguments.columns; column += THREADS) {
        out_set_float(out_at(row, column), x_float(x_at(row, column)) * factor * weight_float(weight_at(0, column)));
    }
}
