// GGUF's IQ1_M: IQ1_S with a delta for each 8 weights and a factor for each part of 16.
//
// The plane of codes has the indices' low bytes, and then a nibble of `qh` for each index: its high three bits, and the
// sign of its delta. Each 64 weights have 16 bits of scales: four 3-bit factors, and a nibble of the block's f16 `d`.

const_assert BLOCK == 256 && CODE_BYTES == 48 && SCALE_BYTES == 8;

struct Encoded {
    indices_low: Field,
    qh: Field,
    scales: vec2<u32>,
}

fn load_encoded(row: u32, column: u32) -> Encoded {
    let part = column / 16 % 16;
    return Encoded(
        load_code_field(row, column, 0, 16 * part),
        load_code_field(row, column, 32, 8 * part),
        vec2(load_scale_word(row, column, 0), load_scale_word(row, column, 4)),
    );
}

fn decode(encoded: Encoded, column: u32) -> Decoded {
    let part = column / 16 % 16;
    let qh = (vec2(field_bits(encoded.qh, 8)) >> vec2(0u, 4u)) & vec2(15u);
    let values = look_up_eights(bytes_of(field_bits(encoded.indices_low, 16)).xy | ((qh & vec2(7u)) << vec2(8u)));
    let d_bytes = ((encoded.scales >> vec2(12u)) & vec2(0x0fu)) | ((encoded.scales >> vec2(24u)) & vec2(0xf0u));
    let factor = (select(encoded.scales.x, encoded.scales.y, part >= 8) >> (part / 4 % 2 * 16 + part % 4 * 3)) & 7;
    return with_deltas(values, qh >> vec2(3u), unpack_f16(d_bytes.x | (d_bytes.y << 8)).x * odd_factor(factor));
}

fn dequantize(decoded: Decoded, word: u32) -> vec4<f32> { return dequantize_bytes(decoded, word); }
