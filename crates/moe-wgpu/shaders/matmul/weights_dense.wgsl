// How GEMM and GEMV read a right operand that is dense. weights_quantized.wgsl has the same functions.
//
// If SCALED, the elements have an f32 scale for each BLOCK of them. That serves FP8 weights whose rows are too ragged
// or misaligned for a decoder.

// The distance between the quads of `load_sixteen`, which keeps neighbouring threads' loads adjacent.
const QUAD_SPACING = 4 * LANES;

// For each of four stored rows of the group, the `row` that the other functions take.
fn right_rows_at(rows: vec4<u32>) -> vec4<u32> {
    return select(arguments.right.offset + group * arguments.right.strides.y + rows * arguments.right.strides.z, rows, SCALED);
}

// A GEMM loads a quad with this, and later converts it with `right_values`.
fn right_packet(row: u32, column: u32, count: u32) -> Packet {
    if !SCALED { return right_load(row + column * right_step(), count); }
    let scale = bitcast<f32>(scales_fetch(scales_in(vec4(0, group, row >> arguments.rows_per_scale_log2, column / BLOCK))));
    return bitcast<Packet>(scale * right_quad(right_in(vec4(0, group, row, column)), count));
}

fn right_values(packet: Packet) -> vec4<f32> {
    if SCALED { return bitcast<vec4<f32>>(packet); }
    return right_decode(packet);
}

// A GEMV loads four quads of a row at a time, and later converts them with `sixteen_values`.
alias Sixteen = array<Packet, 4>;

fn load_sixteen(row: u32, columns: vec4<u32>) -> Sixteen {
    return Sixteen(right_packet(row, columns.x, 4), right_packet(row, columns.y, 4), right_packet(row, columns.z, 4), right_packet(row, columns.w, 4));
}

fn sixteen_values(sixteen: Sixteen) -> mat4x4<f32> {
    return mat4x4(right_values(sixteen[0]), right_values(sixteen[1]), right_values(sixteen[2]), right_values(sixteen[3]));
}
