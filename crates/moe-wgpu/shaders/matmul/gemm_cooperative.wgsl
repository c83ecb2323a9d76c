// The GEMM of two f16 operands on cooperative matrices of SIZE by SIZE, with f32 accumulators.
//
// A tile is cut into PARTS, a subgroup for each. A part has some rows, and a quarter of the tile's right lines in each
// half. The host guesses PARTS from the adapter: if there are fewer subgroups after all, the tile takes several rounds.
// The host repeats each line that has a word with a dollar sign: over a thread's fragments, their rows, or a part's
// matrices.

const PART_ROWS = TILE / (PARTS / 2);
const PART_LINES = HALF / 2;
const DOWN = PART_ROWS / SIZE;
const ACROSS = PART_LINES / SIZE;

// Both operands are staged the way round that they are stored, in UNITs. PADDING keeps rows out of each other's banks.
const LEFT_PITCH = (select(STEP, TILE, LEFT_TRANSPOSED) + PADDING) / UNIT;
const RIGHT_PITCH = (select(STEP, TILE, RIGHT_TRANSPOSED) + PADDING) / UNIT;
var<workgroup> staged_left: array<Unit, TILE * (STEP + PADDING) / UNIT>;
var<workgroup> staged_right: array<Unit, TILE * (STEP + PADDING) / UNIT>;
// The staging tiles of the epilogue: one accumulator of each half, for a few parts at a time.
const EPILOGUE_PARTS = 4 * THREADS / (SIZE * SIZE);
const MATRIX_UNITS = SIZE * SIZE / UNIT;
var<workgroup> results: array<AccumulatorUnit, EPILOGUE_PARTS * 2 * MATRIX_UNITS>;

// The line and the input of one of this thread's fragments. Neighbours' are adjacent in memory.
fn corner(is_transposed: bool, fragment: u32) -> vec2<u32> {
    let own = fragment * THREADS + thread;
    return 4 * select(vec2(own / (STEP / 4), own % (STEP / 4)), vec2(own % (TILE / 4), own / (TILE / 4)), is_transposed);
}

fn staged_at(is_transposed: bool, pitch: u32, corner: vec2<u32>) -> u32 {
    return select(corner.x * pitch + corner.y / UNIT, corner.y * pitch + corner.x / UNIT, is_transposed);
}

// One stored row of a fragment, which is zero past the last input.
fn masked_f16(packet: Packet, is_transposed: bool, row: u32, input: u32, inputs: u32) -> vec4<f16> {
    return bitcast<vec4<f16>>(select(vec2<u32>(), packet.xy, input + u32(is_transposed) * row < inputs));
}

fn stage(left: Fragment, right: Fragment, fragment: u32, base: u32, inputs: u32) {
    let left_corner = corner(LEFT_TRANSPOSED, fragment);
    let right_corner = corner(RIGHT_TRANSPOSED, fragment);
    let left_$row = masked_f16(left[$row], LEFT_TRANSPOSED, $row, base + left_corner.y, inputs);
    let right_$row = masked_f16(right[$row], RIGHT_TRANSPOSED, $row, base + right_corner.y, inputs);
    for (var unit = 0u; unit < 4 / UNIT; unit++) {
        staged_left[staged_at(LEFT_TRANSPOSED, LEFT_PITCH, left_corner) + $row * LEFT_PITCH + unit] = unit_of(left_$row, unit);
        staged_right[staged_at(RIGHT_TRANSPOSED, RIGHT_PITCH, right_corner) + $row * RIGHT_PITCH + unit] = unit_of(right_$row, unit);
    }
}

fn left_matrix(line: u32, input: u32) -> LeftMatrix {
    let at = staged_at(LEFT_TRANSPOSED, LEFT_PITCH, vec2(line, input));
    if LEFT_TRANSPOSED { return coopLoad<LeftMatrix>(&staged_left[at], LEFT_PITCH); }
    return coopLoadT<LeftMatrix>(&staged_left[at], LEFT_PITCH);
}

fn right_matrix(line: u32, input: u32) -> RightMatrix {
    let at = staged_at(RIGHT_TRANSPOSED, RIGHT_PITCH, vec2(line, input));
    if RIGHT_TRANSPOSED { return coopLoadT<RightMatrix>(&staged_right[at], RIGHT_PITCH); }
    return coopLoad<RightMatrix>(&staged_right[at], RIGHT_PITCH);
}

fn result_quad(at: u32) -> vec4<f32> {
    var units: array<AccumulatorUnit, 4 / UNIT>;
    for (var unit = 0u; unit < 4 / UNIT; unit++) { units[unit] = results[at + unit]; }
    return quad_of(units);
}

// Stores the `results` of the parts from `first` on, and before `end`. A thread takes a quad of each half.
fn store_results(tile: Tile, first: u32, end: u32, down: u32, across: u32) {
    let part = first + 4 * thread / (SIZE * SIZE);
    let row = part / 2 * PART_ROWS + down * SIZE + 4 * thread / SIZE % SIZE;
    let at = (part - first) * MATRIX_UNITS + 4 * thread / UNIT;
    if part < end && row < tile.rows {
        epilogue(tile, row, part % 2 * PART_LINES + across * SIZE + 4 * thread % SIZE, result_quad(at), result_quad(at + MATRIX_UNITS));
    }
}

// Works out the parts from `first` on. Subgroups without rows multiply too: a branch around a matrix costs more.
fn multiply(tile: Tile, first: u32) {
    let part = min(first + subgroup, PARTS - 1);
    let left_corner_$fragment = corner(LEFT_TRANSPOSED, $fragment);
    let right_corner_$fragment = corner(RIGHT_TRANSPOSED, $fragment);
    let left_rows_$fragment = left_rows(tile, left_corner_$fragment.x, 0);
    let right_rows_$fragment = right_rows(tile, right_corner_$fragment.x, 0);

    // Columns alternate between the halves.
    var accumulator_$down_$column = Accumulator();
    var left_$fragment = Fragment();
    var right_$fragment = Fragment();
    if tile.inputs > 0 {
        left_$fragment = load_left(tile, left_rows_$fragment, left_corner_$fragment.x, left_corner_$fragment.y);
        right_$fragment = load_right(tile, right_rows_$fragment, right_corner_$fragment.x, right_corner_$fragment.y);
    }
    for (var base = 0u; base < tile.inputs; base += STEP) {
        workgroupBarrier();
        stage(left_$fragment, right_$fragment, $fragment, base, tile.inputs);
        left_$fragment = load_left(tile, left_rows_$fragment, left_corner_$fragment.x, base + STEP + left_corner_$fragment.y);
        right_$fragment = load_right(tile, right_rows_$fragment, right_corner_$fragment.x, base + STEP + right_corner_$fragment.y);
        workgroupBarrier();
        // Left rolled, so that fewer matrices are in registers at once.
        for (var input = 0u; input < STEP; input += SIZE) {
            let left_matrix_$down = left_matrix(part / 2 * PART_ROWS + $down * SIZE, input);
            let right_matrix_$column = right_matrix($column % 2 * HALF + part % 2 * PART_LINES + $column / 2 * SIZE, input);
            accumulator_$down_$column = coopMultiplyAdd(left_matrix_$down, right_matrix_$column, accumulator_$down_$column);
        }
    }

    let end = min(first + subgroups, 2 * divide_up(tile.rows, PART_ROWS));
    for (var stored = first; stored < end; stored += EPILOGUE_PARTS) {
        let own = first + subgroup - stored;
        for (var turn = 0u; turn < min(DOWN, divide_up(tile.rows, SIZE)) * ACROSS; turn++) {
            workgroupBarrier();
            if own < EPILOGUE_PARTS && turn == $down * ACROSS + $column / 2 { coopStoreT(accumulator_$down_$column, &results[(own * 2 + $column % 2) * MATRIX_UNITS], SIZE / UNIT); }
            workgroupBarrier();
            store_results(tile, stored, end, turn / ACROSS, turn % ACROSS);
        }
    }
}

fn run(item: u32) {
    let tile = find_tile(item);
    for (var first = 0u; first / 2 * PART_ROWS < tile.rows; first += subgroups) { multiply(tile, first); }
}
