// Adds a tile of a row of `x` to its histogram in `out`.

// The low bins are counted here first. The rest are too many to be contended.
const NEAR_BINS = 2048u;

var<workgroup> counts: array<atomic<u32>, NEAR_BINS>;

fn run(item: u32) {
    let row = item / arguments.tiles;
    let first = item % arguments.tiles * arguments.tile;
    let near_bins = min(arguments.bins, NEAR_BINS);
    for (var bin = thread; bin < near_bins; bin += THREADS) { atomicStore(&counts[bin], 0u); }
    workgroupBarrier();
    for (var column = first + thread; column < min(first + arguments.tile, arguments.columns); column += THREADS) {
        let bin = x_integer(x_at(row, column));
        if is_below(bin, near_bins) {
            atomicAdd(&counts[bin.x], 1u);
        } else if is_below(bin, arguments.bins) {
            out_add(out_at(row, bin.x), 1);
        }
    }
    workgroupBarrier();
    for (var bin = thread; bin < near_bins; bin += THREADS) {
        let count = atomicLoad(&counts[bin]);
        if count > 0 { out_add(out_at(row, bin), count); }
    }
}
