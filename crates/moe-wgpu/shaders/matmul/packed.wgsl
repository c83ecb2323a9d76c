// The functions of dense.wgsl, for packed weights whose rows are whole runs of 16. `right` is their codes as words, and `Packing` has the layouts.

// The order of `PACKINGS` in matmul.rs.
const MXFP4 = 0u;
const Q8_0 = 1u;
const Q4_K = 2u;
const Q6_K = 3u;
const FP8 = 4u;

const QUAD_SPACING = 4u;

// Sixteen weights, a quad to a word. Each is `scale * code + offset`, where a code is a byte, or in MXFP4 a nibble.
struct Run {
    codes: vec4<u32>,
    scale: f32,
    offset: f32,
}

fn sixteen_bytes(row: u32, byte: u32) -> vec4<u32> { return right_load(right_in(vec4(0, group, row, byte / 16 * 4)), 4); }

// The bytes behind sixteen weights. Loading waits for none of them.
struct Four {
    low: vec4<u32>,
    // Of Q6_K.
    high: vec4<u32>,
    factors: vec4<u32>,
    // The words of the scales, and where the first starts in its word.
    scales: vec4<u32>,
    shift: u32,
    column: u32,
}

fn load_four(row: u32, columns: vec4<u32>) -> Four {
    let column = columns.x / 16 * 16;
    var four = Four();
    four.column = column;
    let block = select(select(32u, 128u, PACKING == FP8), 256u, PACKING == Q4_K || PACKING == Q6_K);
    let scale_bytes = select(select(2u, 1u, PACKING == MXFP4 || PACKING == Q4_K), 4u, PACKING == FP8);
    let index = column / block * select(1u, 16u, PACKING == Q4_K);
    let byte = scales_in(vec4(0, group, select(row, row >> given.rows_per_scale_log2, PACKING == FP8), index)) * scale_bytes;
    four.scales.x = scales_fetch(byte / 4);
    four.shift = byte % 4 * 8;
    if PACKING == Q4_K {
        four.low = sixteen_bytes(row, column / 64 * 32 + column % 32);
        four.scales = vec4(four.scales.x, scales_fetch(byte / 4 + 1), scales_fetch(byte / 4 + 2), scales_fetch(byte / 4 + 3));
    } else if PACKING == Q6_K {
        let start = column / 256 * 208;
        four.low = sixteen_bytes(row, start + column / 128 % 2 * 64 + column % 64);
        four.high = sixteen_bytes(row, start + 128 + column / 128 % 2 * 32 + column % 32);
        four.factors = sixteen_bytes(row, start + 192);
    } else {
        four.low = sixteen_bytes(row, select(column, column / 2, PACKING == MXFP4));
    }
    return four;
}

fn run_of(four: Four) -> Run {
    let part = four.column / 32 % 8;
    let first = four.scales.x >> four.shift;
    if PACKING == MXFP4 {
        let scale = bitcast<f32>(max((first & 255) << 23, 1u << 22));
        return Run(select(four.low.xxyy, four.low.zzww, four.column % 32 != 0) >> vec4(0u, 16u, 0u, 16u), 16384.0 * scale, 0.0);
    }
    if PACKING == FP8 { return Run(four.low, 256.0 * bitcast<f32>(four.scales.x), 0.0); }
    if PACKING == Q8_0 { return Run(four.low ^ vec4(0x80808080u), unpack_halves(first).x, -128.0 * unpack_halves(first).x); }
    if PACKING == Q4_K {
        let whole = four.scales.yz;
        let cut = ((four.scales.ww >> vec2(0u, 4u)) & vec2(0x0f0f0f0fu)) | ((whole >> vec2(2u)) & vec2(0x30303030u));
        let fields = unpack_halves(four.scales.x) * vec2<f32>((select(cut, whole, part < 4) >> vec2(part % 4 * 8)) & vec2(63u));
        return Run((four.low >> vec4(part % 2 * 4)) & vec4(0x0f0f0f0fu), fields.x, -fields.y);
    }
    let low = (four.low >> vec4(part / 2 % 2 * 4)) & vec4(0x0f0f0f0fu);
    let high = (four.high >> vec4(part % 4 * 2)) & vec4(0x03030303u);
    let scale = unpack_halves(first).x * f32(i32(word_of(four.factors, part / 2) << (24 - four.column / 16 % 4 * 8)) >> 24);
    return Run(low | (high << vec4(4u)), scale, -32.0 * scale);
}

// An index that varies would take the vector out of its registers.
fn word_of(words: vec4<u32>, index: u32) -> u32 {
    let two = select(words.xy, words.zw, index >= 2);
    return select(two.x, two.y, index % 2 == 1);
}

fn decode_quad(run: Run, word: u32) -> vec4<f32> {
    if PACKING == FP8 {
        // Moved under f16's exponent, a code is 2^8 too small. Only in NaN does a carry reach the exponent's top bit.
        let bytes = vec2(word << 8, word);
        let magnitudes = (bytes >> vec2(1u)) & vec2(0x3f803f80u);
        let halves = (bytes & vec2(0x80008000u)) | magnitudes | ((magnitudes + 0x00800080) & vec2(0x40004000u));
        return vec4(unpack_halves(halves.x), unpack_halves(halves.y)).xzyw * run.scale;
    }
    if PACKING != MXFP4 {
        // Read as an f16, a byte is 2^24 too small. That is cheaper than converting an integer.
        let halves = vec2(word, word >> 8) & vec2(0x00ff00ffu);
        return fma(vec4(unpack_halves(halves.x), unpack_halves(halves.y)).xzyw, vec4(16777216.0 * run.scale), vec4(run.offset));
    }
    // Moved under f16's exponent, a code is 2^14 too small.
    let codes = vec2((word & 0xffu) | ((word & 0xff00u) << 8)) >> vec2(0u, 4u);
    let halves = ((codes & vec2(0x00070007u)) << vec2(9u)) | ((codes & vec2(0x00080008u)) << vec2(12u));
    return vec4(unpack_halves(halves.x), unpack_halves(halves.y)).xzyw * run.scale;
}

fn right_rows_at(rows: vec4<u32>) -> vec4<u32> { return rows; }

fn right_packet(row: u32, column: u32, count: u32) -> Packet {
    let run = run_of(load_four(row, vec4(column)));
    return bitcast<Packet>(decode_quad(run, word_of(run.codes, column / 4 % 4)));
}

fn right_values(packet: Packet) -> vec4<f32> { return bitcast<vec4<f32>>(packet); }

fn decode_four(four: Four) -> mat4x4<f32> {
    let run = run_of(four);
    return mat4x4(decode_quad(run, run.codes.x), decode_quad(run, run.codes.y), decode_quad(run, run.codes.z), decode_quad(run, run.codes.w));
}
