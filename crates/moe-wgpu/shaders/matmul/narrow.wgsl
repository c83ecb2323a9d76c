// The matmul for decoding, where groups have few rows and the time goes into reading the weights.
//
// LANES threads share four lines of weights, and take turns along them. Weights go from memory straight into registers.
// The host repeats each line that has a word with a dollar sign, once for each of the tile's rows.

const THREADS = LANES * TILE / 4;

var<workgroup> partials: array<vec4<f32>, TILE_ROWS * THREADS>;

// Each quad of `inputs` times the same one of `weights`, added up.
fn dot_four(weights: mat4x4<f32>, inputs: mat4x4<f32>) -> f32 {
    return sum_of(fma(weights[3], inputs[3], fma(weights[2], inputs[2], fma(weights[1], inputs[1], weights[0] * inputs[0]))));
}

fn left_four(row: u32, columns: vec4<u32>) -> mat4x4<f32> {
    let at = row + columns * left_step();
    return mat4x4(left_quad(at.x, 4), left_quad(at.y, 4), left_quad(at.z, 4), left_quad(at.w, 4));
}

fn products(lines: array<mat4x4<f32>, 4>, inputs: mat4x4<f32>) -> vec4<f32> {
    return vec4(dot_four(lines[0], inputs), dot_four(lines[1], inputs), dot_four(lines[2], inputs), dot_four(lines[3], inputs));
}

// Adds the lanes' sums of a quad of lines, in a fixed order.
fn total(row: u32, quad: u32) -> vec4<f32> {
    var sums = vec4<f32>();
    for (var lane = 0u; lane < LANES; lane++) { sums += partials[row * THREADS + quad * LANES + (lane + thread) % LANES]; }
    return sums;
}

fn run(item: u32) {
    let tile = find_tile(item);
    if tile.rows == 0 { return; }
    let lines = right_rows(tile, thread / LANES * 4, 0);
    let source_$row = left_rows(tile, $row / 4 * 4, 0)[$row % 4];
    var sums_$row = vec4<f32>();
    // The inputs are a multiple of 4 * QUAD_SPACING.
    for (var first = thread % LANES * select(16u, 4u, QUAD_SPACING > 4); first < tile.inputs; first += 16 * LANES) {
        let columns = first + QUAD_SPACING * QUAD;
        let loaded = array(load_four(lines.x, columns), load_four(lines.y, columns), load_four(lines.z, columns), load_four(lines.w, columns));
        let first_inputs = left_four(source_0, columns);
        let weights = array(decode_four(loaded[0]), decode_four(loaded[1]), decode_four(loaded[2]), decode_four(loaded[3]));
        sums_0 += products(weights, first_inputs);
        if $row > 0 && $row < tile.rows { sums_$row += products(weights, left_four(source_$row, columns)); }
    }
    partials[$row * THREADS + thread] = sums_$row;
    workgroupBarrier();
    let row = thread / (HALF / 4);
    let quad = thread % (HALF / 4);
    if row < tile.rows { finish(tile, row, 4 * quad, total(row, quad), total(row, HALF / 4 + quad)); }
}
