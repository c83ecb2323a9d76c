// Writing the operand of quads.wgsl. Each word has one writer.

fn $name_store(index: u32, count: u32, packet: Packet) {
    if $name_is_on($page, index / 4) { $name_$page[$name_within(index / 4)] = packet.$words; }
}

fn $name_set_quad(index: u32, count: u32, values: vec4<f32>) { $name_store(index, count, join_elements(encode_elements(values, $dtype), $size_log2)); }
