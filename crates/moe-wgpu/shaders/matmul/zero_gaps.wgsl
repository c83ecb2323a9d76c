// Zeroes the rows of a matmul's output that belong to no group.

const THREADS = 256u;

fn is_unused(row: u32) -> bool { return group_of(row) == given.groups; }
fn run(item: u32) { clear_unused_rows(item); }
