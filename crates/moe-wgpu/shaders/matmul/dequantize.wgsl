// out = the values of quantised matrices of `arguments.height` rows. A thread writes a quad, so that neighbours' stores
// are adjacent.

// The matrix that the thread's quad belongs to.
var<private> group: u32;

fn visit(position: u32, quad: u32) {
    group = position / arguments.height;
    let row = position % arguments.height;
    let count = arguments.columns - 4 * quad;
    let values = right_values(right_packet(right_rows_at(vec4(row)).x, 4 * quad, count));
    out_set_quad(out_in(vec4(0, group, row, 4 * quad)), count, values);
}
