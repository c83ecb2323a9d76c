// What GEMM and GEMV share: the tile scheduler, the loads of both operands, and the epilogue.
//
// Each result is the dot product of a line of `left` and a line of `right`. Its terms, along the K axis, are the
// inputs.
// A tile is TILE_ROWS lines of `left` by TILE lines of `right`. Operands come as they are stored.
// - Usually `left` is [rows, inputs] and `right` is [groups, outputs, inputs], or its transpose if RIGHT_TRANSPOSED.
// - In a WEIGHT_GRADIENT a group's rows are the inputs of a product of its own, so both operands are transposed:
//   `left` is [rows, height], `right` is [rows, outputs], and `out` is [groups, height, outputs].
// - If GATED, the first half of a tile's right lines are gate rows, and the second half their up rows.
//
// Tiles go down a BAND of blocks of rows before they go across, so that both operands stay in the cache.

const HALF = TILE / 2;
const LEFT_TRANSPOSED = WEIGHT_GRADIENT;

// The group that the workgroup's tile belongs to.
var<private> group: u32;

struct Tile {
    // The group's first row.
    start: u32,
    inputs: u32,
    // Of the output. An idle workgroup has no rows.
    row: u32,
    rows: u32,
    column: u32,
}

// The number of a group's first block of rows. It leaves room for the blocks of all earlier groups, without a prefix
// sum.
fn first_block(own: u32) -> u32 { return group_start(own) / TILE_ROWS + select(own, 0u, TILE_ROWS == 1); }

fn block_of(item: u32) -> u32 { return item / (BAND * arguments.across) * BAND + item % BAND; }
fn column_of(item: u32) -> u32 { return item / BAND % arguments.across * select(TILE, HALF, GATED); }

// The first and the end of at most `count` groups, among which is the last that starts at or before `block`.
fn groups_around(block: u32, count: u32) -> vec2<u32> {
    var low = 0u;
    var high = arguments.groups;
    while low + count < high {
        let middle = (low + high) / 2;
        if first_block(middle) <= block { low = middle; } else { high = middle; }
    }
    return vec2(low, high);
}

// The tile of `item`, which is idle unless it is one of this group's.
fn tile_in(own: u32, item: u32) -> Tile {
    let start = group_start(own);
    let length = group_length(own);
    let skipped = (block_of(item) - first_block(own)) * TILE_ROWS;
    if block_of(item) < first_block(own) || skipped >= length { return Tile(); }
    return Tile(start, arguments.inputs, start + skipped, min(length - skipped, TILE_ROWS), column_of(item));
}

fn find_tile(item: u32) -> Tile {
    if WEIGHT_GRADIENT {
        group = block_of(item) / divide_up(arguments.height, TILE);
        let row = block_of(item) % divide_up(arguments.height, TILE) * TILE;
        if group >= arguments.groups { return Tile(); }
        return Tile(group_start(group), group_length(group), row, min(arguments.height - row, TILE), column_of(item));
    }
    group = groups_around(block_of(item), 1).x;
    return tile_in(group, item);
}

fn output_of(tile: Tile, line: u32) -> u32 { return tile.column + select(line, line % HALF, GATED); }
fn half_offset(line: u32) -> u32 { return select(0u, arguments.outputs, GATED && line >= HALF); }

// The stored rows behind `rows`, which differ if this operand is gathered through a routing.
fn sources(rows: vec4<u32>, side: u32) -> vec4<u32> {
    if arguments.gathered != side { return rows; }
    return vec4<u32>(vec4(pair_of_row_int(rows.x), pair_of_row_int(rows.y), pair_of_row_int(rows.z), pair_of_row_int(rows.w))) / arguments.top_k;
}

// A thread loads a fragment, four lines by four inputs, as a quad of each of four stored rows. What is past the end of
// an axis repeats its last, which is harmless for lines. The kernel must zero such inputs.
alias Fragment = array<Packet, 4>;

// Where those rows start. Unless the operand is transposed, that holds for all inputs.
fn left_rows(tile: Tile, line: u32, input: u32) -> vec4<u32> {
    let rows = select(tile.row + min(line + QUAD, vec4(tile.rows - 1)), tile.start + min(input + QUAD, vec4(tile.inputs - 1)), LEFT_TRANSPOSED);
    return left_rows_at(sources(rows, Side_Left));
}

fn right_rows(tile: Tile, line: u32, input: u32) -> vec4<u32> {
    var rows = half_offset(line) + min(output_of(tile, line) + QUAD, vec4(arguments.outputs - 1));
    if RIGHT_TRANSPOSED { rows = min(input + QUAD, vec4(tile.inputs - 1)); }
    if WEIGHT_GRADIENT { rows = sources(tile.start + rows, Side_Right); }
    return right_rows_at(rows);
}

fn load_left(tile: Tile, rows: vec4<u32>, line: u32, input: u32) -> Fragment {
    let columns = select(tile.inputs, arguments.height, LEFT_TRANSPOSED);
    let column = clamp_quad(select(input, tile.row + line, LEFT_TRANSPOSED), columns);
    var at = rows;
    if LEFT_TRANSPOSED { at = left_rows(tile, line, input); }
    let count = columns - column;
    return Fragment(left_packet(at.x, column, count), left_packet(at.y, column, count), left_packet(at.z, column, count), left_packet(at.w, column, count));
}

fn load_right(tile: Tile, rows: vec4<u32>, line: u32, input: u32) -> Fragment {
    let columns = select(tile.inputs, arguments.outputs, RIGHT_TRANSPOSED);
    let column = clamp_quad(select(input, output_of(tile, line), RIGHT_TRANSPOSED), columns);
    var at = rows;
    if RIGHT_TRANSPOSED { at = right_rows(tile, line, input); }
    let own = column + select(0u, half_offset(line), RIGHT_TRANSPOSED);
    let count = columns - column;
    return Fragment(right_packet(at.x, own, count), right_packet(at.y, own, count), right_packet(at.z, own, count), right_packet(at.w, own, count));
}

fn decode_left(fragment: Fragment) -> mat4x4<f32> {
    return mat4x4(left_values(fragment[0]), left_values(fragment[1]), left_values(fragment[2]), left_values(fragment[3]));
}

fn decode_right(fragment: Fragment) -> mat4x4<f32> {
    return mat4x4(right_values(fragment[0]), right_values(fragment[1]), right_values(fragment[2]), right_values(fragment[3]));
}

// Adds the bias, applies the activation, and stores. It takes two quads of accumulators of one row: that from `line`,
// which is in the first half of the tile, and the one in the same place of the second half.
fn epilogue(tile: Tile, row: u32, line: u32, first: vec4<f32>, second: vec4<f32>) {
    var gates = vec4<f32>();
    for (var own = line; own < TILE && output_of(tile, own) < arguments.outputs; own += HALF) {
        let output = output_of(tile, own);
        let count = arguments.outputs - output;
        var accumulators = select(first, second, own >= HALF);
        if bias_exists() { accumulators += bias_quad(bias_at(group, half_offset(own) + output), count); }
        let at = out_in(vec4(0, group, tile.row + row, output));
        if !ACTIVATED && bool(arguments.add) { accumulators += out_quad(at, count); }
        if ACTIVATED && pre_activation_exists() { pre_activation_set_quad(pre_activation_at(tile.row + row, half_offset(own) + output), count, accumulators); }
        if GATED && own < HALF {
            gates = accumulators;
            continue;
        }
        if ACTIVATED { accumulators = activate(select(accumulators, gates, GATED), accumulators).values; }
        out_set_quad(at, count, accumulators);
    }
}
