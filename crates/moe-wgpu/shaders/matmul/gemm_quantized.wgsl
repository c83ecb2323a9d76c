// The GEMM of 16-bit tokens and quantised weights, on cooperative matrices of f16 with f32 accumulators.
//
// In each STEP a thread decodes 16 weights of one line. Both operands are staged as f16, within the range that
// f16_range.wgsl keeps them in. A tile's lines are cut into PARTS, a subgroup for each. If there are fewer subgroups than
// the host guessed, the tile takes several rounds.
//
// The host repeats each line that has a word with a dollar sign: over the words of a thread's codes, over the turns in
// which it stages a quad of tokens, or over a part's matrices.

const LINE_THREADS = STEP / 16;
const ROW_THREADS = STEP / 4;
const ACROSS = TILE / PARTS / SIZE;
const_assert THREADS == TILE * LINE_THREADS;

// The lines, and then the rows. PADDING keeps them out of each other's banks.
const PADDING = 8u;
const PITCH = (STEP + PADDING) / UNIT;
var<workgroup> staged: array<Unit, SLOTS * PITCH>;
// The staging tiles of the epilogue: one accumulator of each part.
const MATRIX_UNITS = SIZE * SIZE / UNIT;
var<workgroup> results: array<AccumulatorUnit, PARTS * MATRIX_UNITS>;

// Quads of the tile's two halves alternate in the slots, so that a matrix has both halves of its outputs.
fn line_in(slot: u32) -> u32 { return slot / 4 % 2 * HALF + slot / 8 * 4 + slot % 4; }

// The quads of a line's threads alternate in `staged`, so that neighbours store to adjacent banks. This is the input,
// within a step, of the quad at `place`.
fn input_at(place: u32) -> u32 { return place % LINE_THREADS * 16 + place / LINE_THREADS * 4; }

fn stage(slot: u32, place: u32, halves: vec2<u32>) {
    for (var unit = 0u; unit < 4 / UNIT; unit++) { staged[slot * PITCH + place * (4 / UNIT) + unit] = unit_of(bitcast<vec4<f16>>(halves), unit); }
}

// Past the last input, weights repeat and tokens are zero.
fn weight_column(base: u32, inputs: u32) -> u32 { return min(base / 16 + thread % LINE_THREADS, inputs / 16 - 1) * 16; }

fn stage_weights(decoded: Decoded, factor: f32) {
    let scaled = Decoded(decoded.codes, decoded.scale * factor, decoded.offset * factor);
    stage(thread / LINE_THREADS, $word * LINE_THREADS + thread % LINE_THREADS, pack_f16(dequantize(scaled, scaled.codes[$word])));
}

// Rows past the tile's last repeat it. A branch around them would cost more.
fn token_row(turn: u32) -> u32 { return turn * (THREADS / ROW_THREADS) + thread / ROW_THREADS; }

fn load_tokens(source: u32, base: u32, inputs: u32) -> vec2<u32> {
    return left_packet(source, min(base + input_at(thread % ROW_THREADS), inputs - 4), 4).xy;
}

// Returns the largest magnitude, unless they are f16 already.
fn stage_tokens(loaded: vec2<u32>, turn: u32, factor: f32, remaining: u32) -> f32 {
    let packet = select(vec2<u32>(), loaded, HAS_WHOLE_STEPS || input_at(thread % ROW_THREADS) < remaining);
    let values = left_values(Packet(packet, 0, 0));
    stage(TILE + token_row(turn), thread % ROW_THREADS, select(pack_f16(values * factor), packet, LEFT_IS_F16));
    let largest = max(abs(values.xy), abs(values.zw));
    return select(max(largest.x, largest.y), 0.0, LEFT_IS_F16);
}

fn left_matrix(row: u32, input: u32) -> LeftMatrix { return coopLoadT<LeftMatrix>(&staged[(TILE + row) * PITCH + input / UNIT], PITCH); }
fn right_matrix(slot: u32, input: u32) -> RightMatrix { return coopLoad<RightMatrix>(&staged[slot * PITCH + input / UNIT], PITCH); }

fn result_quad(at: u32) -> vec4<f32> {
    var units: array<AccumulatorUnit, 4 / UNIT>;
    for (var unit = 0u; unit < 4 / UNIT; unit++) { units[unit] = results[at + unit]; }
    return quad_of(units);
}

// Stores the `results` of the parts from `first` on. A thread takes a quad of each half.
fn store_results(tile: Tile, first: u32, down: u32, across: u32) {
    let at = 8 * thread;
    let row = down * SIZE + at / SIZE % SIZE;
    let part = first + at / (SIZE * SIZE);
    if part >= min(first + subgroups, PARTS) || row >= tile.rows { return; }
    let slot = (part * ACROSS + across) * SIZE + at % SIZE;
    epilogue(tile, row, line_in(slot), without_factors(result_quad(at / UNIT), row, slot), without_factors(result_quad((at + 4) / UNIT), row, slot + 4));
}

// Works out the parts from `first` on. Returns false, having stored nothing, if `may_repeat` and a factor did not fit.
fn multiply(tile: Tile, first: u32, may_repeat: bool) -> bool {
    let part = min(first + subgroup, PARTS - 1);
    let line = right_rows(tile, line_in(thread / LINE_THREADS), 0).x;
    var encoded = load_encoded(line, weight_column(0, tile.inputs));
    let source_$turn = left_rows(tile, token_row($turn), 0).x;
    var tokens_$turn = load_tokens(source_$turn, 0, tile.inputs);
    let line_factor = factor_of(thread / LINE_THREADS);
    let row_factor_$turn = factor_of(TILE + token_row($turn));
    var line_magnitude = 0.0;
    var row_magnitude_$turn = 0.0;

    var accumulator_$down_$column = Accumulator();
    for (var base = 0u; base < tile.inputs; base += STEP) {
        let decoded = decode(encoded, weight_column(base, tile.inputs));
        line_magnitude = max(line_magnitude, scale_magnitude(decoded));
        if base + STEP < tile.inputs { encoded = load_encoded(line, weight_column(base + STEP, tile.inputs)); }
        workgroupBarrier();
        stage_weights(decoded, line_factor);
        row_magnitude_$turn = max(row_magnitude_$turn, stage_tokens(tokens_$turn, $turn, row_factor_$turn, tile.inputs - base));
        tokens_$turn = load_tokens(source_$turn, base + STEP, tile.inputs);
        workgroupBarrier();
        for (var input = 0u; input < STEP; input += SIZE) {
            let left_matrix_$down = left_matrix($down * SIZE, input);
            let right_matrix_$column = right_matrix((part * ACROSS + $column) * SIZE, input);
            accumulator_$down_$column = coopMultiplyAdd(left_matrix_$down, right_matrix_$column, accumulator_$down_$column);
        }
    }
    if may_repeat {
        note_magnitude(thread / LINE_THREADS, line_magnitude);
        note_magnitude(TILE + token_row($turn), row_magnitude_$turn);
        if correct_factors() { return false; }
    }

    for (var matrix = 0u; matrix < divide_up(tile.rows, SIZE) * ACROSS; matrix++) {
        workgroupBarrier();
        if first + subgroup < PARTS && matrix == $down * ACROSS + $column { coopStoreT(accumulator_$down_$column, &results[subgroup * MATRIX_UNITS], SIZE / UNIT); }
        workgroupBarrier();
        store_results(tile, first, matrix / ACROSS, matrix % ACROSS);
    }
    return true;
}

fn run(item: u32) {
    guess_factors();
    let tile = find_tile_together(item);
    var may_repeat = true;
    for (var first = 0u; first < PARTS && tile.rows > 0; may_repeat = false) {
        if multiply(tile, first, may_repeat) { first += subgroups; }
    }
}
