// The matmul of two f16 operands on cooperative matrices of SIZE by SIZE, with f32 sums.
//
// A tile is cut into PARTS, a subgroup for each. A part has some rows, and a quarter of the tile's right lines in each
// half. The host guesses PARTS from the adapter: if there are fewer subgroups after all, the tile takes several rounds.
// The host repeats each line that has a word with a dollar sign: over a thread's squares, their rows, or a part's matrices.

const THREADS = 256u;
const PART_ROWS = TILE / (PARTS / 2);
const PART_LINES = HALF / 2;
const DOWN = PART_ROWS / SIZE;
const ACROSS = PART_LINES / SIZE;

// Both operands are staged the way round that they are stored, in UNITs. PADDING keeps rows out of each other's banks.
const LEFT_PITCH = (select(STEP, TILE, LEFT_TURNED) + PADDING) / UNIT;
const RIGHT_PITCH = (select(STEP, TILE, RIGHT_TURNED) + PADDING) / UNIT;
var<workgroup> staged_left: array<Unit, TILE * (STEP + PADDING) / UNIT>;
var<workgroup> staged_right: array<Unit, TILE * (STEP + PADDING) / UNIT>;
// One matrix of each half of a few parts.
const FINISHED_PARTS = 4 * THREADS / (SIZE * SIZE);
const MATRIX_UNITS = SIZE * SIZE / UNIT;
var<workgroup> results: array<SumUnit, FINISHED_PARTS * 2 * MATRIX_UNITS>;

// The line and the input of one of this thread's squares. Neighbours' are adjacent in memory.
fn corner(is_turned: bool, square: u32) -> vec2<u32> {
    let own = square * THREADS + thread;
    return 4 * select(vec2(own / (STEP / 4), own % (STEP / 4)), vec2(own % (TILE / 4), own / (TILE / 4)), is_turned);
}

fn staged_at(is_turned: bool, pitch: u32, corner: vec2<u32>) -> u32 {
    return select(corner.x * pitch + corner.y / UNIT, corner.y * pitch + corner.x / UNIT, is_turned);
}

// One stored row of a square, which is zero past the last input.
fn halves(packet: Packet, is_turned: bool, row: u32, input: u32, inputs: u32) -> vec4<f16> {
    return bitcast<vec4<f16>>(select(vec2<u32>(), packet.xy, input + u32(is_turned) * row < inputs));
}

fn stage(left: Square, right: Square, square: u32, base: u32, inputs: u32) {
    let of_left = corner(LEFT_TURNED, square);
    let of_right = corner(RIGHT_TURNED, square);
    let left_$row = halves(left[$row], LEFT_TURNED, $row, base + of_left.y, inputs);
    let right_$row = halves(right[$row], RIGHT_TURNED, $row, base + of_right.y, inputs);
    for (var unit = 0u; unit < 4 / UNIT; unit++) {
        staged_left[staged_at(LEFT_TURNED, LEFT_PITCH, of_left) + $row * LEFT_PITCH + unit] = unit_of(left_$row, unit);
        staged_right[staged_at(RIGHT_TURNED, RIGHT_PITCH, of_right) + $row * RIGHT_PITCH + unit] = unit_of(right_$row, unit);
    }
}

fn left_matrix(line: u32, input: u32) -> LeftMatrix {
    let at = staged_at(LEFT_TURNED, LEFT_PITCH, vec2(line, input));
    if LEFT_TURNED { return coopLoad<LeftMatrix>(&staged_left[at], LEFT_PITCH); }
    return coopLoadT<LeftMatrix>(&staged_left[at], LEFT_PITCH);
}

fn right_matrix(line: u32, input: u32) -> RightMatrix {
    let at = staged_at(RIGHT_TURNED, RIGHT_PITCH, vec2(line, input));
    if RIGHT_TURNED { return coopLoadT<RightMatrix>(&staged_right[at], RIGHT_PITCH); }
    return coopLoad<RightMatrix>(&staged_right[at], RIGHT_PITCH);
}

fn result_quad(at: u32) -> vec4<f32> {
    var units: array<SumUnit, 4 / UNIT>;
    for (var unit = 0u; unit < 4 / UNIT; unit++) { units[unit] = results[at + unit]; }
    return quad_of(units);
}

// Stores the `results` of the parts from `first` on, and before `end`. A thread takes a quad of each half.
fn finish_results(tile: Tile, first: u32, end: u32, down: u32, across: u32) {
    let part = first + 4 * thread / (SIZE * SIZE);
    let row = part / 2 * PART_ROWS + down * SIZE + 4 * thread / SIZE % SIZE;
    let at = (part - first) * MATRIX_UNITS + 4 * thread / UNIT;
    if part < end && row < tile.rows {
        finish(tile, row, part % 2 * PART_LINES + across * SIZE + 4 * thread % SIZE, result_quad(at), result_quad(at + MATRIX_UNITS));
    }
}

// Works out the parts from `first` on. Subgroups without rows multiply too: a branch around a matrix costs more.
fn multiply(tile: Tile, first: u32) {
    let part = min(first + subgroup, PARTS - 1);
    let of_left_$square = corner(LEFT_TURNED, $square);
    let of_right_$square = corner(RIGHT_TURNED, $square);
    let left_rows_$square = left_rows(tile, of_left_$square.x, 0);
    let right_rows_$square = right_rows(tile, of_right_$square.x, 0);

    // Columns alternate between the halves.
    var sums_$down_$column = SumMatrix();
    var left_$square = Square();
    var right_$square = Square();
    if tile.inputs > 0 {
        left_$square = load_left(tile, left_rows_$square, of_left_$square.x, of_left_$square.y);
        right_$square = load_right(tile, right_rows_$square, of_right_$square.x, of_right_$square.y);
    }
    for (var base = 0u; base < tile.inputs; base += STEP) {
        workgroupBarrier();
        stage(left_$square, right_$square, $square, base, tile.inputs);
        left_$square = load_left(tile, left_rows_$square, of_left_$square.x, base + STEP + of_left_$square.y);
        right_$square = load_right(tile, right_rows_$square, of_right_$square.x, base + STEP + of_right_$square.y);
        workgroupBarrier();
        // Left rolled, so that fewer matrices are in registers at once.
        for (var input = 0u; input < STEP; input += SIZE) {
            let of_rows_$down = left_matrix(part / 2 * PART_ROWS + $down * SIZE, input);
            let of_lines_$column = right_matrix($column % 2 * HALF + part % 2 * PART_LINES + $column / 2 * SIZE, input);
            sums_$down_$column = coopMultiplyAdd(of_rows_$down, of_lines_$column, sums_$down_$column);
        }
    }

    let end = min(first + subgroups, 2 * divide_up(tile.rows, PART_ROWS));
    for (var finished = first; finished < end; finished += FINISHED_PARTS) {
        let own = first + subgroup - finished;
        for (var turn = 0u; turn < min(DOWN, divide_up(tile.rows, SIZE)) * ACROSS; turn++) {
            workgroupBarrier();
            if own < FINISHED_PARTS && turn == $down * ACROSS + $column / 2 { coopStoreT(sums_$down_$column, &results[(own * 2 + $column % 2) * MATRIX_UNITS], SIZE / UNIT); }
            workgroupBarrier();
            finish_results(tile, finished, end, turn / ACROSS, turn % ACROSS);
        }
    }
}

fn run(item: u32) {
    let tile = find_tile(item);
    for (var first = 0u; first / 2 * PART_ROWS < tile.rows; first += subgroups) { multiply(tile, first); }
}
