// FP8 activations: the codes and the scale of each SCALE_BLOCK values of a row. A workgroup takes one such block.
//
// Without `scales`, `out` gets the values that the codes stand for instead.

const THREADS = SCALE_BLOCK / 4;

fn run(item: u32) {
    let blocks = divide_up(arguments.columns, SCALE_BLOCK);
    let row = item / blocks;
    let own = item % blocks * SCALE_BLOCK + 4 * thread;
    let column = clamp_quad(own, arguments.columns);
    let count = arguments.columns - column;
    let values = x_quad(x_at(row, column), count);
    let scale = bitcast<f32>(scale_of(workgroup_max(largest_finite(values)), LARGEST_E4M3));
    if own != column { return; }
    var rounded = decode_elements(e4m3_codes(values, scale), DType_F8E4M3);
    if !scales_exists() { rounded *= scale; } else if thread == 0 { scales_put(scales_at(row, item % blocks), bitcast<u32>(scale)); }
    out_set_quad(out_at(row, column), count, rounded);
}
