// The functions of rows_plain.wgsl for FP8 rows, which are scaled in f32 as they are loaded. A row is known by its number.

fn left_rows_at(rows: vec4<u32>) -> vec4<u32> { return rows; }

fn left_packet(row: u32, column: u32, count: u32) -> Packet {
    let scale = bitcast<f32>(row_scales_fetch(row_scales_at(row, column / SCALE_BLOCK)));
    return bitcast<Packet>(left_quad(left_at(row, column), count) * scale);
}

fn left_values(packet: Packet) -> vec4<f32> { return bitcast<vec4<f32>>(packet); }
