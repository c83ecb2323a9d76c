// A thread for each of `given.count` places in a matrix that is `given.across` wide. The kernel defines `visit`.

const THREADS = 256u;

fn run(item: u32) {
    let position = item * THREADS + thread;
    if position < given.count { visit(position / given.across, position % given.across); }
}
