// Moving rows between `x` and `out`, which may have scales. A span of threads takes a chunk of a token, DEPTH quads each.

const THREADS = 256u;
const DEPTH = 4u;
const SCALE_BLOCK = 128u;

struct Chunk {
    token: u32,
    // Of this thread's quads.
    columns: vec4<u32>,
}

fn chunk_of(item: u32) -> Chunk {
    let span = 1u << given.span_log2;
    let chunk = item * (THREADS >> given.span_log2) + (thread >> given.span_log2);
    return Chunk(chunk / given.chunks, ((chunk % given.chunks * DEPTH + QUAD) * span + (thread & (span - 1))) * 4);
}

fn load_chunk(row: u32, chunk: Chunk) -> array<Packet, DEPTH> {
    var packets: array<Packet, DEPTH>;
    for (var slot = 0u; slot < DEPTH; slot++) {
        let column = clamp_quad(chunk.columns[slot], given.columns);
        packets[slot] = x_load(x_at(row, column), given.columns - column);
    }
    return packets;
}

fn real_values(packet: Packet, row: u32, column: u32) -> vec4<f32> {
    if !SCALED || !x_scales_exists() { return x_decode(packet); }
    return x_decode(packet) * bitcast<f32>(x_scales_fetch(x_scales_at(row, clamp_quad(column, given.columns) / SCALE_BLOCK)));
}

// The built-in division may be off by more than two ulps, so it is corrected once.
fn quotients(values: vec4<f32>, divisor: f32) -> vec4<f32> {
    let rough = values / divisor;
    let corrected = rough + fma(-rough, vec4(divisor), values) / divisor;
    return select(corrected, rough, are_nan(corrected));
}

fn store_real(row: u32, column: u32, values: vec4<f32>) {
    if column >= given.columns { return; }
    var stored = values;
    if SCALED && out_scales_exists() { stored = quotients(values, bitcast<f32>(out_scales_fetch(out_scales_at(row, column / SCALE_BLOCK)))); }
    out_set_quad(out_at(row, column), given.columns - column, stored);
}
