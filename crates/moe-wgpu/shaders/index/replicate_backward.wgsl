// Sums one group's columns in one row of `x`.

const THREADS = 64u;

fn run(item: u32) {
    let row = item / arguments.groups;
    let group = item % arguments.groups;
    let start = group_start(group);
    let end = start + group_length(group);
    var partial = 0.0;
    for (var column = start + thread; column < end; column += THREADS) { partial += x_float(x_at(row, column)); }
    let sum = workgroup_sum(partial);
    if thread == 0 { out_set_float(out_at(row, group), sum); }
}
