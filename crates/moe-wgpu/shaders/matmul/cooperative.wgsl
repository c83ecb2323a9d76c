// The matmul of two f16 operands on cooperative matrices of SIZE by SIZE, with f32 sums.
//
// A tile is cut into PARTS, a subgroup for each. A part has some rows, and a quarter of the tile's right lines in each
// half. The host guesses PARTS from the adapter: if there are fewer subgroups after all, the tile takes several rounds.
// The host repeats each line that has a word with a dollar sign: over a square, or over a part's matrices in a step.

const THREADS = 256u;
const STEP = 32u;
const PART_ROWS = TILE / (PARTS / 2);
const PART_LINES = HALF / 2;
const DOWN = PART_ROWS / SIZE;
const ACROSS = PART_LINES / SIZE;

// Both operands are staged the way round that they are stored. PADDING keeps rows out of each other's banks.
const LEFT_PITCH = select(STEP, TILE, LEFT_TURNED) + PADDING;
const RIGHT_PITCH = select(STEP, TILE, RIGHT_TURNED) + PADDING;
var<workgroup> staged_left: array<f16, TILE * (STEP + PADDING)>;
var<workgroup> staged_right: array<f16, TILE * (STEP + PADDING)>;
// One matrix of each half of each part.
var<workgroup> results: array<f32, PARTS * 2 * SIZE * SIZE>;

// The line and the input of this thread's square. Neighbours' are adjacent in memory.
fn corner(is_turned: bool) -> vec2<u32> {
    return 4 * select(vec2(thread / (STEP / 4), thread % (STEP / 4)), vec2(thread % (TILE / 4), thread / (TILE / 4)), is_turned);
}

fn staged_at(is_turned: bool, pitch: u32, line: u32, input: u32) -> u32 { return select(line * pitch + input, input * pitch + line, is_turned); }

// One stored row of a square, which is zero past the last input.
fn halves(packet: Packet, is_turned: bool, row: u32, input: u32, inputs: u32) -> vec4<f16> {
    return bitcast<vec4<f16>>(select(vec2<u32>(), packet.xy, input + u32(is_turned) * row < inputs));
}

fn stage(left: Square, right: Square, base: u32, inputs: u32) {
    let of_left = corner(LEFT_TURNED);
    let of_right = corner(RIGHT_TURNED);
    let left_$row = halves(left[$row], LEFT_TURNED, $row, base + of_left.y, inputs);
    let right_$row = halves(right[$row], RIGHT_TURNED, $row, base + of_right.y, inputs);
    staged_left[staged_at(LEFT_TURNED, LEFT_PITCH, of_left.x, of_left.y) + $row * LEFT_PITCH + $element] = left_$row[$element];
    staged_right[staged_at(RIGHT_TURNED, RIGHT_PITCH, of_right.x, of_right.y) + $row * RIGHT_PITCH + $element] = right_$row[$element];
}

fn left_matrix(line: u32, input: u32) -> LeftMatrix {
    if LEFT_TURNED { return coopLoad<LeftMatrix>(&staged_left[input * LEFT_PITCH + line], LEFT_PITCH); }
    return coopLoadT<LeftMatrix>(&staged_left[line * LEFT_PITCH + input], LEFT_PITCH);
}

fn right_matrix(line: u32, input: u32) -> RightMatrix {
    if RIGHT_TURNED { return coopLoadT<RightMatrix>(&staged_right[input * RIGHT_PITCH + line], RIGHT_PITCH); }
    return coopLoad<RightMatrix>(&staged_right[line * RIGHT_PITCH + input], RIGHT_PITCH);
}

fn result_quad(at: u32) -> vec4<f32> { return vec4(results[at], results[at + 1], results[at + 2], results[at + 3]); }

// Stores the `results` of the parts from `first` on.
fn finish_results(tile: Tile, first: u32, down: u32, across: u32) {
    for (var position = 4 * thread; position < min(subgroups, PARTS - first) * SIZE * SIZE; position += 4 * THREADS) {
        let part = first + position / (SIZE * SIZE);
        let row = part / 2 * PART_ROWS + down * SIZE + position / SIZE % SIZE;
        let at = part * 2 * SIZE * SIZE + position % (SIZE * SIZE);
        if row < tile.rows { finish(tile, row, part % 2 * PART_LINES + across * SIZE + position % SIZE, result_quad(at), result_quad(at + SIZE * SIZE)); }
    }
}

// Works out the parts from `first` on. Subgroups past the last part only help to load.
fn multiply(tile: Tile, first: u32) {
    let part = first + subgroup;
    let has_rows = part / 2 * PART_ROWS < tile.rows;
    let of_left = corner(LEFT_TURNED);
    let of_right = corner(RIGHT_TURNED);
    let rows = array(left_rows(tile, of_left.x, 0), right_rows(tile, of_right.x, 0));

    // Columns alternate between the halves.
    var sums_$down_$column = SumMatrix();
    var ahead = array<Square, 2>();
    if tile.inputs > 0 { ahead = array(load_left(tile, rows[0], of_left.x, of_left.y), load_right(tile, rows[1], of_right.x, of_right.y)); }
    for (var base = 0u; base < tile.inputs; base += STEP) {
        workgroupBarrier();
        stage(ahead[0], ahead[1], base, tile.inputs);
        workgroupBarrier();
        ahead = array(load_left(tile, rows[0], of_left.x, base + STEP + of_left.y), load_right(tile, rows[1], of_right.x, base + STEP + of_right.y));
        if !has_rows { continue; }
        let left_$slice_$down = left_matrix(part / 2 * PART_ROWS + $down * SIZE, $slice * SIZE);
        let right_$slice_$column = right_matrix($column % 2 * HALF + part % 2 * PART_LINES + $column / 2 * SIZE, $slice * SIZE);
        sums_$down_$column = coopMultiplyAdd(left_$slice_$down, right_$slice_$column, sums_$down_$column);
    }

    for (var turn = 0u; turn < min(DOWN, divide_up(tile.rows, SIZE)) * ACROSS; turn++) {
        workgroupBarrier();
        if has_rows && turn == $down * ACROSS + $column / 2 { coopStoreT(sums_$down_$column, &results[(part * 2 + $column % 2) * SIZE * SIZE], SIZE); }
        workgroupBarrier();
        finish_results(tile, first, turn / ACROSS, turn % ACROSS);
    }
}

fn run(item: u32) {
    let tile = find_tile(item);
    for (var first = 0u; first / 2 * PART_ROWS < tile.rows; first += subgroups) { multiply(tile, first); }
}
