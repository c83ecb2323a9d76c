// Ops that take each element on its own: arithmetic, and moving entries. A thread takes a quad of the side that is
// walked, which is the values where one side is dense.

// The order of `Map` in sparse/elements.rs.
const CLEAR = 0u;
const ADD = 1u;
const MULTIPLY = 2u;
const SCALE = 3u;
const KEEP = 4u;
const EXPAND = 5u;
const SAMPLE = 6u;
const REORDER = 7u;

// Where an element of the values lies in a dense tensor.
fn dense_place(own: vec4<u32>) -> vec4<u32> {
    let line = u32(lines_int(own.y));
    return vec4(own.x, line / given.head_rows, line % given.head_rows * given.height + own.z, u32(columns_int(own.y)) * given.width + own.w);
}

fn result_at(own: vec4<u32>, count: u32) -> vec4<f32> {
    if MAP == CLEAR { return vec4<f32>(); }
    var source = own;
    if MAP == SAMPLE { source = dense_place(own); }
    if MAP == REORDER { source.y = u32(sources_int(own.y)); }
    let values = x_quad(x_in(source), count);
    if MAP == ADD { return values + other_quad(other_in(own), count); }
    if MAP == MULTIPLY { return values * other_quad(other_in(own), count); }
    if MAP == KEEP { return select(vec4(given.number), values, other_load(other_in(own), count) != Packet()); }
    return select(values, values * given.number, MAP == SCALE);
}

fn visit(strip: u32, quad: u32) {
    let matrix = strip / given.height;
    let own = vec4(matrix / given.matrices, matrix % given.matrices, strip % given.height, 4 * quad);
    var destination = own;
    if MAP == EXPAND { destination = dense_place(own); }
    out_set_quad(out_in(destination), given.width - own.w, result_at(own, given.width - own.w));
}
