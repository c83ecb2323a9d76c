// Ops that take each element on its own: arithmetic, and moving entries. A thread takes a quad of the side that is
// walked, which is the values where one side is dense.

// Where an element of the values lies in a dense tensor.
fn dense_place(own: vec4<u32>) -> vec4<u32> {
    let line = u32(lines_int(own.y));
    return vec4(own.x, line / arguments.head_rows, line % arguments.head_rows * arguments.height + own.z, u32(columns_int(own.y)) * arguments.width + own.w);
}

fn result_at(own: vec4<u32>, count: u32) -> vec4<f32> {
    if MAP == Map_Clear { return vec4<f32>(); }
    var source = own;
    if MAP == Map_Sample { source = dense_place(own); }
    if MAP == Map_Reorder { source.y = u32(sources_int(own.y)); }
    let values = x_quad(x_in(source), count);
    if MAP == Map_Add { return values + other_quad(other_in(own), count); }
    if MAP == Map_Multiply { return values * other_quad(other_in(own), count); }
    if MAP == Map_Keep { return select(vec4(arguments.number), values, other_load(other_in(own), count) != Packet()); }
    return select(values, values * arguments.number, MAP == Map_Scale);
}

fn visit(strip: u32, quad: u32) {
    let matrix = strip / arguments.height;
    let own = vec4(matrix / arguments.matrices, matrix % arguments.matrices, strip % arguments.height, 4 * quad);
    var destination = own;
    if MAP == Map_Expand { destination = dense_place(own); }
    out_set_quad(out_in(destination), arguments.width - own.w, result_at(own, arguments.width - own.w));
}
