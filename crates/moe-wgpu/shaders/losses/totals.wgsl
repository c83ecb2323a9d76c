// The second step of the router's losses: a workgroup adds up one column of `parts`.

const THREADS = 64u;

fn run(index: u32) {
    var partial = 0.0;
    for (var part = thread; part < arguments.part_count; part += THREADS) { partial += parts_float(parts_at(part, index)); }
    var sum = workgroup_sum(partial);
    if thread > 0 { return; }
    var count = Integer(u32(new_counts_int(index)), 0);
    if bool(arguments.add) {
        sum += sums_float(sums_at(0, index));
        count = add_integers(count, counts_integer(counts_at(0, index)));
    }
    sums_set_float(sums_at(0, index), sum);
    counts_set_integer(counts_at(0, index), count);
}
