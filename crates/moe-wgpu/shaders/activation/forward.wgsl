// An activation as a pass of its own, a thread for each quad.

fn visit(row: u32, quad: u32) {
    let count = arguments.width - 4 * quad;
    let up = x_quad(x_at(row, u32(GATED) * arguments.width + 4 * quad), count);
    out_set_quad(out_at(row, 4 * quad), count, activate(x_quad(x_at(row, 4 * quad), count), up).values);
}
