// What the decoders of formats/ are made from.
//
// A decoder turns the 16 weights from `column` of a stored `row` into codes, a scale and an offset. `column` is a
// multiple of 16. Its file defines:
// - `struct Encoded`, the words that hold those weights.
// - `load_encoded(row, column) -> Encoded`. It uses no word that it loads, so that a GEMV can start many loads at once.
// - `decode(encoded, column) -> Decoded`.
// - `dequantize(decoded, word) -> vec4<f32>`, the four weights of one word of the codes. For integer codes that is
//   `dequantize_bytes`.
// - Optionally a GEMV step of its own, in place of gemv_step.wgsl.
//
// The host defines BLOCK, CODE_BYTES, SCALE_BYTES and SCALE_HEADER_BYTES from the format's row in the core's table, and
// adds the files of formats/common that it needs. `right` is the plane of codes as words, and `scales` the plane of
// scales.

// Sixteen weights, each `scale * code + offset`. A word holds four codes, the first in its lowest bits.
struct Decoded {
    codes: vec4<u32>,
    scale: f32,
    offset: f32,
}

// ---- Loading codes. `byte` counts from the start of the codes of the block that holds `column`.

fn code_index(row: u32, column: u32, byte: u32) -> u32 {
    return right_in(vec4(0, group, row, 0)) + column / BLOCK * (CODE_BYTES / 4) + byte / 4;
}

// `byte` is a multiple of 4. With CODES_IN_QUADS a unit of `right` is four words, and otherwise one.
fn load_code_word(row: u32, column: u32, byte: u32) -> u32 {
    let index = code_index(row, column, byte);
    if CODES_IN_QUADS { return word_of(vec4<u32>(right_fetch(index / 4)), index % 4); }
    return vec4<u32>(right_fetch(index)).x;
}

// Sixteen bytes. `byte` is a multiple of 16 if CODE_BYTES is one, and of 4 otherwise.
fn load_code_quad(row: u32, column: u32, byte: u32) -> vec4<u32> {
    if CODES_IN_QUADS { return vec4<u32>(right_fetch(code_index(row, column, byte) / 4)); }
    return vec4(
        load_code_word(row, column, byte),
        load_code_word(row, column, byte + 4),
        load_code_word(row, column, byte + 8),
        load_code_word(row, column, byte + 12),
    );
}

// ---- Loading scales. `byte` counts from the start of the scales of the block that holds `column`.

fn scale_row_address(row: u32) -> u32 { return scales_in(vec4(0, group, row >> arguments.rows_per_scale_log2, 0)) * SCALE_ELEMENT_BYTES; }

fn scale_address(row: u32, column: u32, byte: u32) -> u32 {
    return scale_row_address(row) + SCALE_HEADER_BYTES + column / BLOCK * SCALE_BYTES + byte;
}

// The word that holds the byte at `address`. With SCALES_IN_QUADS a unit of `scales` is four words, and otherwise one.
fn scale_word_at(address: u32) -> u32 {
    if SCALES_IN_QUADS { return word_of(vec4<u32>(scales_fetch(address / 16)), address / 4 % 4); }
    return vec4<u32>(scales_fetch(address / 4)).x;
}

// For a format whose SCALE_BYTES is a multiple of 4, as `byte` must be.
fn load_scale_word(row: u32, column: u32, byte: u32) -> u32 { return scale_word_at(scale_address(row, column, byte)); }

fn load_scale_quad(row: u32, column: u32) -> vec4<u32> {
    if SCALES_IN_QUADS { return vec4<u32>(scales_fetch(scale_address(row, column, 0) / 16)); }
    return vec4(load_scale_word(row, column, 0), load_scale_word(row, column, 4), load_scale_word(row, column, 8), load_scale_word(row, column, 12));
}

// The word that a row of scales starts with, for a format that has SCALE_HEADER_BYTES.
fn load_scale_header(row: u32) -> u32 { return scale_word_at(scale_row_address(row)); }

// ---- Fields, which are less than a word.

// The word that holds the field, and the field's first bit there.
struct Field {
    word: u32,
    shift: u32,
}

// The field that starts `bit` bits after `byte`.
fn load_code_field(row: u32, column: u32, byte: u32, bit: u32) -> Field {
    let first = 8 * byte + bit;
    return Field(load_code_word(row, column, first / 32 * 4), first % 32);
}

fn load_scale_field(row: u32, column: u32, byte: u32) -> Field {
    let address = scale_address(row, column, byte);
    return Field(scale_word_at(address), address % 4 * 8);
}

fn field_bits(field: Field, count: u32) -> u32 { return (field.word >> field.shift) & ((1u << count) - 1); }
fn field_as_byte(field: Field) -> u32 { return field_bits(field, 8); }
fn field_as_f16(field: Field) -> f32 { return unpack_f16(field.word >> field.shift).x; }

// ---- Decoding.

// `words[index]`. Indexing by a variable would take the vector out of its registers.
fn word_of(words: vec4<u32>, index: u32) -> u32 {
    let two = select(words.xy, words.zw, index >= 2);
    return select(two.x, two.y, index % 2 == 1);
}

// The low nibble of every byte if `which` is 0, and the high one if it is 1.
fn nibbles(words: vec4<u32>, which: u32) -> vec4<u32> { return (words >> vec4(4 * which)) & vec4(0x0f0f0f0fu); }

fn bytes_of(word: u32) -> vec4<u32> { return (vec4(word) >> (8 * QUAD)) & vec4(255u); }

// Each half of two words, in the low half of a word of its own. The high halves are not cleared.
fn halves_of(words: vec2<u32>) -> vec4<u32> { return words.xxyy >> vec4(0u, 16u, 0u, 16u); }

// `(code - zero point) * scale`. The zero point is the lowest byte of `word`, and the rest is an f32.
fn with_zero_point(codes: vec4<u32>, word: u32) -> Decoded {
    let scale = bitcast<f32>(word & 0xffffff00u);
    return Decoded(codes, scale, -f32(word & 255) * scale);
}

// Four f16: the first and the third in `words.x`, and the second and the fourth in `words.y`.
fn unpack_interleaved_f16(words: vec2<u32>) -> vec4<f32> { return vec4(unpack_f16(words.x), unpack_f16(words.y)).xzyw; }

// Codes that are unsigned bytes. Read as an f16, a byte is 2^24 too small. That is cheaper than converting an integer.
fn dequantize_bytes(decoded: Decoded, word: u32) -> vec4<f32> {
    let codes = unpack_interleaved_f16(vec2(word, word >> 8) & vec2(0x00ff00ffu));
    return fma(codes, vec4(0x1p24f * decoded.scale), vec4(decoded.offset));
}

// The four nibbles in the low half of `word`, each at the bottom of one of the places of `unpack_interleaved_f16`. The
// bits above them are not cleared.
fn interleave_nibbles(word: u32) -> vec2<u32> { return vec2((word & 0xffu) | ((word & 0xff00u) << 8)) >> vec2(0u, 4u); }

// Codes that are unsigned nibbles, in the low half of the word.
fn dequantize_nibbles(decoded: Decoded, word: u32) -> vec4<f32> {
    let codes = unpack_interleaved_f16(interleave_nibbles(word) & vec2(0x000f000fu));
    return fma(codes, vec4(0x1p24f * decoded.scale), vec4(decoded.offset));
}

// Codes that are E2M1 nibbles, in the low half of the word, with no offset. Moved under f16's exponent, a code is 2^14
// too small.
fn dequantize_e2m1(decoded: Decoded, word: u32) -> vec4<f32> {
    let codes = interleave_nibbles(word);
    let moved = ((codes & vec2(0x00070007u)) << vec2(9u)) | ((codes & vec2(0x00080008u)) << vec2(12u));
    return unpack_interleaved_f16(moved) * (0x1p14f * decoded.scale);
}
