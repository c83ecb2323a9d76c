// The second step of the counting sort, a workgroup for each bucket and a thread for each tile. A count becomes the
// sum of the earlier tiles', and one more row takes the total.

alias Scanned = u32;

fn merge(left: u32, right: u32) -> u32 { return left + right; }

fn run(bucket: u32) {
    var count = 0u;
    var sum = 0u;
    if thread < arguments.tiles { count = histograms_fetch(histograms_at(thread, bucket)); }
    let before = scan(count, &sum);
    if thread < arguments.tiles { histograms_put(histograms_at(thread, bucket), before); }
    if thread == 0 { histograms_put(histograms_at(arguments.tiles, bucket), sum); }
}
