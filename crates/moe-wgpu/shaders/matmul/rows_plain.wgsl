// How GEMM and GEMV read their left operand, if it has no scales. A row is known by where it starts.

fn left_rows_at(rows: vec4<u32>) -> vec4<u32> { return arguments.left.offset + rows * arguments.left.strides.z; }
fn left_packet(row: u32, column: u32, count: u32) -> Packet { return left_load(row + column * left_step(), count); }
fn left_values(packet: Packet) -> vec4<f32> { return left_decode(packet); }
