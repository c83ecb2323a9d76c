// GGUF's Q4_K: `d * factor * q - dmin * minimum`, with a 6-bit factor and minimum for each sub-block of 32 weights.
//
// Two sub-blocks share 32 bytes of codes, the first in the low nibbles.

const_assert BLOCK == 256 && CODE_BYTES == 128 && SCALE_BYTES == 16;

struct Encoded {
    qs: vec4<u32>,
    scales: vec4<u32>,
}

fn load_encoded(row: u32, column: u32) -> Encoded {
    return Encoded(load_code_quad(row, column, column / 64 % 4 * 32 + column % 32), load_scale_quad(row, column));
}

fn decode(encoded: Encoded, column: u32) -> Decoded {
    return with_factor_and_minimum(nibbles(encoded.qs, column / 32 % 2), encoded.scales, column);
}

fn dequantize(decoded: Decoded, word: u32) -> vec4<f32> { return dequantize_bytes(decoded, word); }
