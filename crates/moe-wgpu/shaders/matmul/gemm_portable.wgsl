// The GEMM in f32, for any adapter. A thread's accumulators are 8 rows by one quad in each half of the tile.
//
// Half of the threads load `left`, and half `right`, one step prefetched of the arithmetic.

const_assert THREADS == 256 && TILE == 128;
const STEP = 16u;
const QUADS = TILE / 4;

// Quads of lines, by operand and input. They are all of WebGPU's 16 KiB.
var<workgroup> staged: array<vec4<f32>, 2 * STEP * QUADS>;

// There is no room for padding, so quads are swizzled to keep a fragment's neighbours out of its banks.
fn slot_of(is_right: bool, input: u32, quad: u32) -> u32 { return (u32(is_right) * STEP + input) * QUADS + (quad ^ (input / 4 * 2)); }

fn add_outer(accumulators: mat4x4<f32>, rows: vec4<f32>, columns: vec4<f32>) -> mat4x4<f32> {
    return mat4x4(fma(rows.xxxx, columns, accumulators[0]), fma(rows.yyyy, columns, accumulators[1]), fma(rows.zzzz, columns, accumulators[2]), fma(rows.wwww, columns, accumulators[3]));
}

fn load_fragment(is_right: bool, tile: Tile, rows: vec4<u32>, line: u32, input: u32) -> Fragment {
    if is_right { return load_right(tile, rows, line, input); }
    return load_left(tile, rows, line, input);
}

// A quad of lines for each input.
fn by_input(is_right: bool, fragment: Fragment) -> mat4x4<f32> {
    if is_right && RIGHT_TRANSPOSED { return decode_right(fragment); }
    if is_right { return transpose(decode_right(fragment)); }
    if LEFT_TRANSPOSED { return decode_left(fragment); }
    return transpose(decode_left(fragment));
}

fn run(item: u32) {
    let tile = find_tile(item);
    if tile.rows == 0 { return; }
    // Neighbours load fragments that are adjacent in memory.
    let is_right = thread >= TILE;
    let is_transposed = select(LEFT_TRANSPOSED, RIGHT_TRANSPOSED, is_right);
    let quad = select(thread % TILE / 4, thread % QUADS, is_transposed);
    let first_input = 4 * select(thread % 4, thread % TILE / QUADS, is_transposed);
    let rows = select(left_rows(tile, 4 * quad, 0), right_rows(tile, 4 * quad, 0), is_right);
    let own_row = thread / 16 * 8;
    let own_quad = thread % 16;

    // The upper and the lower four rows, in the first and in the second half.
    var upper_first = mat4x4<f32>();
    var upper_second = mat4x4<f32>();
    var lower_first = mat4x4<f32>();
    var lower_second = mat4x4<f32>();
    var prefetched = Fragment();
    if tile.inputs > 0 { prefetched = load_fragment(is_right, tile, rows, 4 * quad, first_input); }
    for (var base = 0u; base < tile.inputs; base += STEP) {
        let fragment = by_input(is_right, prefetched);
        workgroupBarrier();
        for (var offset = 0u; offset < 4; offset++) {
            staged[slot_of(is_right, first_input + offset, quad)] = select(vec4<f32>(), fragment[offset], base + first_input + offset < tile.inputs);
        }
        workgroupBarrier();
        prefetched = load_fragment(is_right, tile, rows, 4 * quad, base + STEP + first_input);
        if own_row >= tile.rows { continue; }
        for (var input = 0u; input < STEP; input++) {
            let upper = staged[slot_of(false, input, own_row / 4)];
            let lower = staged[slot_of(false, input, own_row / 4 + 1)];
            let first = staged[slot_of(true, input, own_quad)];
            let second = staged[slot_of(true, input, own_quad + HALF / 4)];
            upper_first = add_outer(upper_first, upper, first);
            upper_second = add_outer(upper_second, upper, second);
            lower_first = add_outer(lower_first, lower, first);
            lower_second = add_outer(lower_second, lower, second);
        }
    }
    // The accumulators move up a row each time, because an index that varies would take them out of their registers.
    for (var row = own_row; row < min(own_row + 8, tile.rows); row++) {
        epilogue(tile, row, 4 * own_quad, upper_first[0], upper_second[0]);
        upper_first = move_up(upper_first, lower_first);
        upper_second = move_up(upper_second, lower_second);
        lower_first = move_up(lower_first, lower_first);
        lower_second = move_up(lower_second, lower_second);
    }
}

fn move_up(accumulators: mat4x4<f32>, below: mat4x4<f32>) -> mat4x4<f32> { return mat4x4(accumulators[1], accumulators[2], accumulators[3], below[0]); }
