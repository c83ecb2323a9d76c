// What both passes of the RMS norm share, a workgroup for each row. See `RmsNorm` in the core.

const THREADS = 64u;

// The mean of a row, from each thread's sum of its own columns.
fn row_mean(partial: f32) -> f32 { return workgroup_sum(partial) / f32(arguments.columns); }

// What normalises a row.
fn row_factor(row: u32) -> f32 {
    var partial = 0.0;
    for (var column = thread; column < arguments.columns; column += THREADS) {
        let value = x_float(x_at(row, column));
        partial += value * value;
    }
    // `inverseSqrt` need not be right for infinity or NaN.
    let mean = row_mean(partial) + arguments.epsilon;
    return select(select(0.0, mean, is_nan(mean)), inverseSqrt(mean), are_finite(vec4(mean)).x);
}
