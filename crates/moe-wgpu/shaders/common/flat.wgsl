// A thread for each of `arguments.count` places in a matrix that is `arguments.across` wide. The kernel defines
// `visit`.

fn run(item: u32) {
    let position = item * THREADS + thread;
    if position < arguments.count { visit(position / arguments.across, position % arguments.across); }
}
