// Weights in E4M3 with a scale for each square of SCALE_BLOCK a side, and their transposes. A workgroup takes one square.
//
// A thread takes fragments of four rows by four columns, so that it has whole quads of both outputs. It reads them twice:
// for the scale, and then for the codes.

const THREADS = 128u;
const QUADS = SCALE_BLOCK / 4;

// Past the end of an axis, the last row or quad is repeated.
fn load_row(expert: u32, row: u32, column: u32) -> vec4<f32> {
    let own = clamp_quad(column, arguments.columns);
    return weights_quad(weights_in(vec4(0, expert, min(row, arguments.height - 1), own)), arguments.columns - own);
}

fn run(item: u32) {
    let across = divide_up(arguments.columns, SCALE_BLOCK);
    let down = divide_up(arguments.height, SCALE_BLOCK);
    let expert = item / (down * across);
    let square = vec2(item / across % down, item % across);
    let top = square.x * SCALE_BLOCK + thread / QUADS * 4;
    let end = min((square.x + 1) * SCALE_BLOCK, arguments.height);
    let column = square.y * SCALE_BLOCK + thread % QUADS * 4;

    var largest = 0u;
    for (var row = top; row < end; row += 4 * THREADS / QUADS) {
        for (var line = 0u; line < 4; line++) { largest = max(largest, largest_finite(load_row(expert, row + line, column))); }
    }
    let scale = scale_of(workgroup_max(largest), LARGEST_E4M3);
    if thread == 0 {
        scales_put(scales_in(vec4(0, expert, square)), scale);
        if transposed_scales_exists() { transposed_scales_put(transposed_scales_in(vec4(0, expert, square.yx)), scale); }
    }

    if column >= arguments.columns { return; }
    for (var row = top; row < end; row += 4 * THREADS / QUADS) {
        var fragment = mat4x4<f32>();
        for (var line = 0u; line < 4; line++) {
            fragment[line] = decode_elements(e4m3_codes(load_row(expert, row + line, column), bitcast<f32>(scale)), DType_F8E4M3);
            if row + line < end { codes_set_quad(codes_in(vec4(0, expert, row + line, column)), arguments.columns - column, fragment[line]); }
        }
        if !transposed_codes_exists() { continue; }
        fragment = transpose(fragment);
        for (var line = 0u; line < min(arguments.columns - column, 4); line++) {
            transposed_codes_set_quad(transposed_codes_in(vec4(0, expert, column + line, row)), arguments.height - row, fragment[line]);
        }
    }
}
