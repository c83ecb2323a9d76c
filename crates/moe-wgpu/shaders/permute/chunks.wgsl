// Moving rows between `x` and `out`, which may have scales. A span of threads takes a chunk of a token, DEPTH quads
// each.

// A thread's columns are one vector.
const_assert DEPTH == 4;

struct Chunk {
    token: u32,
    // Of this thread's quads.
    columns: vec4<u32>,
}

fn chunk_of(item: u32) -> Chunk {
    let span = 1u << arguments.span_log2;
    let chunk = item * (THREADS >> arguments.span_log2) + (thread >> arguments.span_log2);
    return Chunk(chunk / arguments.chunks, ((chunk % arguments.chunks * DEPTH + QUAD) * span + (thread & (span - 1))) * 4);
}

fn load_chunk(row: u32, chunk: Chunk) -> array<Packet, DEPTH> {
    var packets: array<Packet, DEPTH>;
    for (var slot = 0u; slot < DEPTH; slot++) {
        let column = clamp_quad(chunk.columns[slot], arguments.columns);
        packets[slot] = x_load(x_at(row, column), arguments.columns - column);
    }
    return packets;
}

fn real_values(packet: Packet, row: u32, column: u32) -> vec4<f32> {
    if !SCALED || !x_scales_exists() { return x_decode(packet); }
    return x_decode(packet) * bitcast<f32>(x_scales_fetch(x_scales_at(row, clamp_quad(column, arguments.columns) / SCALE_BLOCK)));
}

fn store_real(row: u32, column: u32, values: vec4<f32>) {
    if column >= arguments.columns { return; }
    var stored = values;
    if SCALED && out_scales_exists() { stored = quotients(values, bitcast<f32>(out_scales_fetch(out_scales_at(row, column / SCALE_BLOCK)))); }
    out_set_quad(out_at(row, column), arguments.columns - column, stored);
}
