// Writing an operand of any dtype and strides. Narrow elements share words with other threads', so all words are
// atomic.

@group(0) @binding($binding + $page) var<storage, read_write> $name_$page: array<atomic<u32>>;

fn $name_fetch(unit: u32) -> u32 {
    if $name_is_on($page, unit) { return atomicLoad(&$name_$page[$name_within(unit)]); }
    return 0;
}

fn $name_put(unit: u32, word: u32) {
    if $name_is_on($page, unit) { atomicStore(&$name_$page[$name_within(unit)], word); }
}

fn $name_put_part(unit: u32, mask: u32, word: u32) {
    if $name_is_on($page, unit) { atomicAnd(&$name_$page[$name_within(unit)], ~mask); }
    if $name_is_on($page, unit) { atomicOr(&$name_$page[$name_within(unit)], word & mask); }
}

// These two are for elements of 32 bits, and give the same result in any order.
fn $name_add(index: u32, amount: u32) {
    if $name_is_on($page, index) { atomicAdd(&$name_$page[$name_within(index)], amount); }
}

fn $name_raise(index: u32, floor: u32) {
    if $name_is_on($page, index) { atomicMax(&$name_$page[$name_within(index)], floor); }
}

fn $name_set_bits(index: u32, bits: u32) {
    let size_log2 = arguments.$name.size_log2;
    if size_log2 == 2 {
        $name_put(index, bits);
    } else {
        let shift = (index << (3 + size_log2)) & 31;
        $name_put_part(index >> (2 - size_log2), ((1u << (8u << size_log2)) - 1) << shift, bits << shift);
    }
}

fn $name_set_float(index: u32, value: f32) { $name_set_bits(index, encode_elements(vec4(value), arguments.$name.dtype).x); }
fn $name_set_int(position: u32, value: i32) { $name_put($name_at(0, position), u32(value)); }

fn $name_set_integer(index: u32, value: Integer) {
    if arguments.$name.size_log2 == 3 {
        $name_put(2 * index, value.x);
        $name_put(2 * index + 1, value.y);
    } else {
        $name_set_bits(index, value.x);
    }
}

fn $name_store(index: u32, count: u32, packet: Packet) {
    for (var offset = 0u; offset < min(count, 4); offset++) { $name_set_bits(index + offset * $name_step(), packet[offset]); }
}

fn $name_set_quad(index: u32, count: u32, values: vec4<f32>) { $name_store(index, count, encode_elements(values, arguments.$name.dtype)); }
