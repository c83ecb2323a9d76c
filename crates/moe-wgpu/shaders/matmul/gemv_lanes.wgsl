// The loop of a GEMV. A team of LANES threads shares four lines of weights, and takes turns along them. Weights go from
// memory straight into registers.
//
// The host repeats each line that has a word with a dollar sign, once for each of TILE_ROWS rows.

var<workgroup> partials: array<vec4<f32>, TILE_ROWS * THREADS>;

fn left_four(row: u32, column: u32) -> vec4<f32> { return left_values(left_packet(row, column, 4)); }

fn left_sixteen(row: u32, columns: vec4<u32>) -> mat4x4<f32> {
    return mat4x4(left_four(row, columns.x), left_four(row, columns.y), left_four(row, columns.z), left_four(row, columns.w));
}

fn products(lines: array<GemvWeights, 4>, inputs: mat4x4<f32>) -> vec4<f32> {
    return vec4(gemv_dot(lines[0], inputs), gemv_dot(lines[1], inputs), gemv_dot(lines[2], inputs), gemv_dot(lines[3], inputs));
}

// The team's `lines` times the first `rows` of `sources`, for `team_product` to read. All threads call it.
fn multiply_in_teams(lines: vec4<u32>, sources: vec4<u32>, rows: u32, inputs: u32) {
    let lane = thread % LANES;
    var accumulator_$row = vec4<f32>();
    // The inputs are a multiple of 4 * QUAD_SPACING.
    for (var first = lane * select(16u, 4u, QUAD_SPACING > 4); first < inputs; first += 16 * LANES) {
        let columns = first + QUAD_SPACING * QUAD;
        let loaded = array(load_sixteen(lines.x, columns), load_sixteen(lines.y, columns), load_sixteen(lines.z, columns), load_sixteen(lines.w, columns));
        let first_inputs = left_sixteen(sources.x, columns);
        let weights = array(gemv_prepare(loaded[0]), gemv_prepare(loaded[1]), gemv_prepare(loaded[2]), gemv_prepare(loaded[3]));
        accumulator_0 += products(weights, first_inputs);
        if $row > 0 && $row < rows { accumulator_$row += products(weights, left_sixteen(sources[$row], columns)); }
    }
    // Lanes are added by halves. Their count is an argument so that this stays a loop: a GEMV is over so soon that
    // fetching its instructions takes much of its time.
    for (var half = arguments.lanes / 2; true; half /= 2) {
        if lane < max(2 * half, 1) { partials[$row * THREADS + thread] = accumulator_$row; }
        workgroupBarrier();
        if half == 0 { break; }
        if lane < half { accumulator_$row += partials[$row * THREADS + thread + half]; }
    }
}

fn team_product(row: u32, team: u32) -> vec4<f32> { return partials[row * THREADS + team * LANES]; }
