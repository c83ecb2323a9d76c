// The functions of weights_dense.wgsl for quantised weights, through the decoder of their format. See decoder.wgsl.

const QUAD_SPACING = 4u;

fn right_rows_at(rows: vec4<u32>) -> vec4<u32> { return rows; }

fn right_packet(row: u32, column: u32, count: u32) -> Packet {
    let first = column / 16 * 16;
    let decoded = decode(load_encoded(row, first), first);
    return bitcast<Packet>(dequantize(decoded, word_of(decoded.codes, column / 4 % 4)));
}

fn right_values(packet: Packet) -> vec4<f32> { return bitcast<vec4<f32>>(packet); }

struct Sixteen {
    encoded: Encoded,
    column: u32,
}

fn load_sixteen(row: u32, columns: vec4<u32>) -> Sixteen {
    let first = columns.x / 16 * 16;
    return Sixteen(load_encoded(row, first), first);
}

fn sixteen_values(sixteen: Sixteen) -> mat4x4<f32> {
    let decoded = decode(sixteen.encoded, sixteen.column);
    let codes = decoded.codes;
    return mat4x4(dequantize(decoded, codes.x), dequantize(decoded, codes.y), dequantize(decoded, codes.z), dequantize(decoded, codes.w));
}
