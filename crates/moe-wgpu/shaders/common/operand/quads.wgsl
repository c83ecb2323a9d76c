// Reading an operand that is made of whole, aligned quads of a dtype known here. A unit is a quad.

fn $name_step() -> u32 { return 1; }
fn $name_load(index: u32, count: u32) -> Packet { return Packet($name_fetch(index / 4)$padding); }
fn $name_decode(packet: Packet) -> vec4<f32> { return decode_elements(split_elements(packet, $size_log2), $dtype); }
