// The GEMV: the matmul for decoding, where groups have few rows and the time goes into reading the weights.
//
// LANES threads share four lines of weights, and take turns along them. Weights go from memory straight into registers.
// The host repeats each line that has a word with a dollar sign, once for each of the tile's rows.

const THREADS = LANES * TILE / 4;

var<workgroup> partials: array<vec4<f32>, TILE_ROWS * THREADS>;

fn left_sixteen(row: u32, columns: vec4<u32>) -> mat4x4<f32> {
    return decode_left(Fragment(left_packet(row, columns.x, 4), left_packet(row, columns.y, 4), left_packet(row, columns.z, 4), left_packet(row, columns.w, 4)));
}

fn products(lines: array<GemvWeights, 4>, inputs: mat4x4<f32>) -> vec4<f32> {
    return vec4(gemv_dot(lines[0], inputs), gemv_dot(lines[1], inputs), gemv_dot(lines[2], inputs), gemv_dot(lines[3], inputs));
}

// Adds the lanes' accumulators of a quad of lines, in a fixed order.
fn reduce_lanes(row: u32, quad: u32) -> vec4<f32> {
    var accumulators = vec4<f32>();
    for (var lane = 0u; lane < LANES; lane++) { accumulators += partials[row * THREADS + quad * LANES + (lane + thread) % LANES]; }
    return accumulators;
}

fn run(item: u32) {
    let tile = find_tile(item);
    if tile.rows == 0 { return; }
    let lines = right_rows(tile, thread / LANES * 4, 0);
    let source_$row = left_rows(tile, $row / 4 * 4, 0)[$row % 4];
    var accumulator_$row = vec4<f32>();
    // The inputs are a multiple of 4 * QUAD_SPACING.
    for (var first = thread % LANES * select(16u, 4u, QUAD_SPACING > 4); first < tile.inputs; first += 16 * LANES) {
        let columns = first + QUAD_SPACING * QUAD;
        let loaded = array(load_sixteen(lines.x, columns), load_sixteen(lines.y, columns), load_sixteen(lines.z, columns), load_sixteen(lines.w, columns));
        let first_inputs = left_sixteen(source_0, columns);
        let weights = array(gemv_prepare(loaded[0]), gemv_prepare(loaded[1]), gemv_prepare(loaded[2]), gemv_prepare(loaded[3]));
        accumulator_0 += products(weights, first_inputs);
        if $row > 0 && $row < tile.rows { accumulator_$row += products(weights, left_sixteen(source_$row, columns)); }
    }
    partials[$row * THREADS + thread] = accumulator_$row;
    workgroupBarrier();
    let row = thread / (HALF / 4);
    let quad = thread % (HALF / 4);
    if row < tile.rows { epilogue(tile, row, 4 * quad, reduce_lanes(row, quad), reduce_lanes(row, HALF / 4 + quad)); }
}
