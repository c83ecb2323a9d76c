// What the matmul kernels share: finding a tile, loading its operands, and storing its results.
//
// A tile is TILE_ROWS lines of `left` by TILE lines of `right`, summed over their inputs. Operands come as they are stored.
// - Usually `left` is [rows, inputs] and `right` is [groups, outputs, inputs], or its transpose if RIGHT_TURNED.
// - In a WEIGHT_GRADIENT a group's rows are the inputs of a product of its own, so both operands are turned:
//   `left` is [rows, height], `right` is [rows, outputs], and `out` is [groups, height, outputs].
// - If GATED, the first half of a tile's right lines are gate rows, and the second half their up rows.
//
// Tiles go down a BAND of blocks of rows before they go across, so that both operands stay in the cache.

const HALF = TILE / 2;
const LEFT_TURNED = WEIGHT_GRADIENT;

// The values of `given.gathered`.
const LEFT = 1u;
const RIGHT = 2u;

// That of the workgroup's tile.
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

// Numbering a group's blocks of rows from here keeps all groups' apart, and takes no sum over the groups.
fn first_block(own: u32) -> u32 { return group_start(own) / TILE_ROWS + own; }

fn find_tile(item: u32) -> Tile {
    let block = item / (BAND * given.across) * BAND + item % BAND;
    let column = item / BAND % given.across * select(TILE, HALF, GATED);
    if WEIGHT_GRADIENT {
        group = block / divide_up(given.height, TILE);
        let row = block % divide_up(given.height, TILE) * TILE;
        if group >= given.groups { return Tile(); }
        return Tile(group_start(group), group_length(group), row, min(given.height - row, TILE), column);
    }
    group = 0;
    var high = given.groups;
    while group + 1 < high {
        let middle = (group + high) / 2;
        if first_block(middle) <= block { group = middle; } else { high = middle; }
    }
    let skipped = (block - first_block(group)) * TILE_ROWS;
    if block < first_block(group) || skipped >= group_length(group) { return Tile(); }
    return Tile(group_start(group), given.inputs, group_start(group) + skipped, min(group_length(group) - skipped, TILE_ROWS), column);
}

fn output_of(tile: Tile, line: u32) -> u32 { return tile.column + select(line, line % HALF, GATED); }
fn half_offset(line: u32) -> u32 { return select(0u, given.outputs, GATED && line >= HALF); }

fn sources(rows: vec4<u32>, side: u32) -> vec4<u32> {
    if given.gathered != side { return rows; }
    return vec4<u32>(vec4(pair_of_row_int(rows.x), pair_of_row_int(rows.y), pair_of_row_int(rows.z), pair_of_row_int(rows.w))) / given.top_k;
}

// A thread loads a square, four lines by four inputs, as a quad of each of four stored rows. What is past the end of an
// axis repeats its last, which is harmless for lines. The kernel must zero such inputs.
alias Square = array<Packet, 4>;

// Where those rows start. Unless the operand is turned, that holds for all inputs.
fn left_rows(tile: Tile, line: u32, input: u32) -> vec4<u32> {
    let rows = select(tile.row + min(line + QUAD, vec4(tile.rows - 1)), tile.start + min(input + QUAD, vec4(tile.inputs - 1)), LEFT_TURNED);
    return given.left.offset + sources(rows, LEFT) * given.left.strides.z;
}

fn right_rows(tile: Tile, line: u32, input: u32) -> vec4<u32> {
    var rows = half_offset(line) + min(output_of(tile, line) + QUAD, vec4(given.outputs - 1));
    if RIGHT_TURNED { rows = min(input + QUAD, vec4(tile.inputs - 1)); }
    if WEIGHT_GRADIENT { rows = sources(tile.start + rows, RIGHT); }
    return right_rows_at(rows);
}

fn load_left(tile: Tile, rows: vec4<u32>, line: u32, input: u32) -> Square {
    let columns = select(tile.inputs, given.height, LEFT_TURNED);
    let column = clamp_quad(select(input, tile.row + line, LEFT_TURNED), columns);
    var at = rows;
    if LEFT_TURNED { at = left_rows(tile, line, input); }
    at += column * left_step();
    let count = columns - column;
    return Square(left_load(at.x, count), left_load(at.y, count), left_load(at.z, count), left_load(at.w, count));
}

fn load_right(tile: Tile, rows: vec4<u32>, line: u32, input: u32) -> Square {
    let columns = select(tile.inputs, given.outputs, RIGHT_TURNED);
    let column = clamp_quad(select(input, output_of(tile, line), RIGHT_TURNED), columns);
    var at = rows;
    if RIGHT_TURNED { at = right_rows(tile, line, input); }
    let own = column + select(0u, half_offset(line), RIGHT_TURNED);
    let count = columns - column;
    return Square(right_packet(at.x, own, count), right_packet(at.y, own, count), right_packet(at.z, own, count), right_packet(at.w, own, count));
}

fn decode_left(square: Square) -> mat4x4<f32> {
    return mat4x4(left_decode(square[0]), left_decode(square[1]), left_decode(square[2]), left_decode(square[3]));
}

fn decode_right(square: Square) -> mat4x4<f32> {
    return mat4x4(right_values(square[0]), right_values(square[1]), right_values(square[2]), right_values(square[3]));
}

// Stores the sums of one row at the quad from `line`, in the first half of the tile, and at that of the second half.
fn finish(tile: Tile, row: u32, line: u32, first: vec4<f32>, second: vec4<f32>) {
    var gates = vec4<f32>();
    for (var own = line; own < TILE && output_of(tile, own) < given.outputs; own += HALF) {
        let output = output_of(tile, own);
        let count = given.outputs - output;
        var sums = select(first, second, own >= HALF);
        if bias_exists() { sums += bias_quad(bias_at(group, half_offset(own) + output), count); }
        let at = out_in(vec4(0, group, tile.row + row, output));
        if !ACTIVATED && bool(given.add) { sums += out_quad(at, count); }
        if ACTIVATED && kept_exists() { kept_set_quad(kept_at(tile.row + row, half_offset(own) + output), count, sums); }
        if GATED && own < HALF {
            gates = sums;
            continue;
        }
        if ACTIVATED { sums = activate(select(sums, gates, GATED), sums).values; }
        out_set_quad(at, count, sums);
    }
}
