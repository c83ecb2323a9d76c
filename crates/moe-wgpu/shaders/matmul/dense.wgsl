// Where a matmul's right operand comes from, if it is dense, or FP8 in awkward rows. packed.wgsl has the same functions.
//
// `right_rows_at` gives what finds each of four stored rows of a group, and the others take one of those.

// The distance between the quads of `load_four`, which keeps neighbours' loads adjacent.
const QUAD_SPACING = 4 * LANES;

fn right_rows_at(rows: vec4<u32>) -> vec4<u32> {
    return select(given.right.offset + group * given.right.strides.y + rows * given.right.strides.z, rows, IS_FP8);
}

fn right_packet(row: u32, column: u32, count: u32) -> Packet {
    if !IS_FP8 { return right_load(row + column * right_step(), count); }
    let scale = bitcast<f32>(scales_fetch(scales_in(vec4(0, group, row >> given.rows_per_scale_log2, column / 128))));
    return bitcast<Packet>(scale * right_quad(right_in(vec4(0, group, row, column)), count));
}

fn right_values(packet: Packet) -> vec4<f32> {
    if IS_FP8 { return bitcast<vec4<f32>>(packet); }
    return right_decode(packet);
}

// Four quads of a row, not yet decoded.
alias Four = Square;

fn load_four(row: u32, columns: vec4<u32>) -> Four {
    return Four(right_packet(row, columns.x, 4), right_packet(row, columns.y, 4), right_packet(row, columns.z, 4), right_packet(row, columns.w, 4));
}

fn decode_four(four: Four) -> mat4x4<f32> { return decode_right(four); }
