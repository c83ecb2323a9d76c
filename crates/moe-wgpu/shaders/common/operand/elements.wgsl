// Reading an operand of any dtype and strides, an element at a time. A unit is a word.

fn $name_step() -> u32 { return arguments.$name.strides.w; }

// Of an element of up to 32 bits.
fn $name_bits(index: u32) -> u32 {
    let size_log2 = arguments.$name.size_log2;
    return ($name_fetch(index >> (2 - size_log2)) >> ((index << (3 + size_log2)) & 31)) & (~0u >> (32 - (8u << size_log2)));
}

fn $name_float(index: u32) -> f32 { return decode_elements(vec4($name_bits(index)), arguments.$name.dtype).x; }

// Of a vector of i32.
fn $name_int(position: u32) -> i32 { return i32($name_fetch($name_at(0, position))); }

// Extends the sign. Floats give their bits, which `set_integer` puts back.
fn $name_integer(index: u32) -> Integer {
    if arguments.$name.size_log2 == 3 { return Integer($name_fetch(2 * index), $name_fetch(2 * index + 1)); }
    let spare = 32 - (8u << arguments.$name.size_log2);
    let low = i32($name_bits(index) << spare) >> spare;
    return Integer(u32(low), u32(low >> 31));
}

fn $name_load(index: u32, count: u32) -> Packet {
    let at = index + min(QUAD, vec4(count - 1)) * $name_step();
    return select(Packet(), Packet($name_bits(at.x), $name_bits(at.y), $name_bits(at.z), $name_bits(at.w)), QUAD < vec4(count));
}

fn $name_decode(packet: Packet) -> vec4<f32> { return decode_elements(packet, arguments.$name.dtype); }
