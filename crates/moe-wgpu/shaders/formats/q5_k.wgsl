// GGUF's Q5_K: Q4_K with 5-bit codes. The plane of codes starts with 32 bytes `qh`, which have each code's fifth bit.

const_assert BLOCK == 256 && CODE_BYTES == 160 && SCALE_BYTES == 16;

struct Encoded {
    qh: vec4<u32>,
    qs: vec4<u32>,
    scales: vec4<u32>,
}

fn load_encoded(row: u32, column: u32) -> Encoded {
    return Encoded(
        load_code_quad(row, column, column % 32),
        load_code_quad(row, column, 32 + column / 64 % 4 * 32 + column % 32),
        load_scale_quad(row, column),
    );
}

fn decode(encoded: Encoded, column: u32) -> Decoded {
    let codes = nibbles(encoded.qs, column / 32 % 2) | (single_bits(encoded.qh, column) << vec4(4u));
    return with_factor_and_minimum(codes, encoded.scales, column);
}

fn dequantize(decoded: Decoded, word: u32) -> vec4<f32> { return dequantize_bytes(decoded, word); }
