// The layouts of bits that several of GGUF's formats share.

// Of 16 `bits`, each becomes bit `place` of a byte of its own. `place` is at most 4.
fn spread_bits(bits: u32, place: u32) -> vec4<u32> {
    // The product has four copies, 7 bits apart, which puts bit i of one of them in byte i.
    return (((vec4(bits) >> (4 * QUAD)) & vec4(15u)) * (0x00204081u << place)) & vec4(0x01010101u << place);
}

// Of a block of 32. `qh` has each code's fifth bit, and `qs` the rest, the first 16 in the low nibbles.
fn five_bit_codes(qh: u32, qs: vec4<u32>, column: u32) -> vec4<u32> {
    return nibbles(qs, column / 16 % 2) | spread_bits(qh >> (column % 32), 4);
}

// Where 256 weights share 32 bytes, the first 32 in the lowest bit.
fn single_bits(words: vec4<u32>, column: u32) -> vec4<u32> { return (words >> vec4(column / 32 % 8)) & vec4(0x01010101u); }

// Where 128 weights share 32 bytes, the first 32 in the lowest two bits.
fn bit_pairs(words: vec4<u32>, column: u32) -> vec4<u32> { return (words >> vec4(column / 32 % 4 * 2)) & vec4(0x03030303u); }

// `d * factor * code - dmin * minimum`, with a 6-bit factor and minimum for each sub-block of 32 weights.
//
// The scales are four words: `d` and `dmin` as f16; the factors of the first four sub-blocks; their minimums; and the
// low nibbles of the last four's factors and minimums, whose high bits are the top two bits of each byte of the two
// words before.
fn with_factor_and_minimum(codes: vec4<u32>, scales: vec4<u32>, column: u32) -> Decoded {
    let sub_block = column / 32 % 8;
    let first_four = scales.yz;
    let last_four = ((scales.ww >> vec2(0u, 4u)) & vec2(0x0f0f0f0fu)) | ((first_four >> vec2(2u)) & vec2(0x30303030u));
    let factor_and_minimum = (select(last_four, first_four, sub_block < 4) >> vec2(sub_block % 4 * 8)) & vec2(63u);
    let scaled = unpack_f16(scales.x) * vec2<f32>(factor_and_minimum);
    return Decoded(codes, scaled.x, -scaled.y);
}
