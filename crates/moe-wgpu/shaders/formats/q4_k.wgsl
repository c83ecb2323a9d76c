// GGUF's Q4_K: `d * factor * q - dmin * minimum`, with a 6-bit factor and minimum for each sub-block of 32 weights.
//
// Two sub-blocks share 32 bytes of codes, the first in the low nibbles. The scales are four words: `d` and `dmin` as
// f16; the factors of the first four sub-blocks; their minimums; and the low nibbles of the last four's factors and
// minimums, whose high bits are the top two bits of each byte of the two words before.

const_assert BLOCK == 256 && CODE_BYTES == 128 && SCALE_BYTES == 16;

struct Encoded {
    qs: vec4<u32>,
    scales: vec4<u32>,
}

fn load_encoded(row: u32, column: u32) -> Encoded {
    let scales = vec4(load_scale_word(row, column, 0), load_scale_word(row, column, 4), load_scale_word(row, column, 8), load_scale_word(row, column, 12));
    return Encoded(load_code_quad(row, column, column / 64 % 4 * 32 + column % 32), scales);
}

fn decode(encoded: Encoded, column: u32) -> Decoded {
    let sub_block = column / 32 % 8;
    let first_four = encoded.scales.yz;
    let last_four = ((encoded.scales.ww >> vec2(0u, 4u)) & vec2(0x0f0f0f0fu)) | ((first_four >> vec2(2u)) & vec2(0x30303030u));
    let factor_and_minimum = (select(last_four, first_four, sub_block < 4) >> vec2(sub_block % 4 * 8)) & vec2(63u);
    let scaled = unpack_f16(encoded.scales.x) * vec2<f32>(factor_and_minimum);
    return Decoded(nibbles(encoded.qs, sub_block % 2), scaled.x, -scaled.y);
}

fn dequantize(decoded: Decoded, word: u32) -> vec4<f32> { return dequantize_bytes(decoded, word); }
