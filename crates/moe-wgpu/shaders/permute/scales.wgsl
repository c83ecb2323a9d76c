// FP8 scales: the largest finite magnitude of each SCALE_BLOCK values, or of all, over the largest value of the FP8
// type.
// A workgroup takes up to BLOCKS blocks of a row. For the whole tensor, `out` must start at the smallest scale.

const THREADS = SCALE_BLOCK / 4;

fn run(item: u32) {
    let blocks = divide_up(arguments.columns, 4 * THREADS);
    let row = item / divide_up(blocks, BLOCKS);
    let first = item % divide_up(blocks, BLOCKS) * BLOCKS;
    // For the whole tensor, this thread's share. Otherwise, the block that has its number.
    var magnitude = 0u;
    for (var block = first; block < min(first + BLOCKS, blocks); block++) {
        let column = clamp_quad(4 * (block * THREADS + thread), arguments.columns);
        let own = largest_finite(x_quad(x_at(row, column), arguments.columns - column));
        if bool(arguments.whole_tensor) {
            magnitude = max(magnitude, own);
        } else {
            magnitude = select(magnitude, workgroup_max(own), block == first + thread);
        }
    }
    if bool(arguments.whole_tensor) {
        magnitude = workgroup_max(magnitude);
        if thread == 0 { out_raise(out_at(0, 0), scale_of(magnitude, arguments.largest)); }
    } else if thread < min(BLOCKS, blocks - first) {
        out_put(out_at(row, first + thread), scale_of(magnitude, arguments.largest));
    }
}
