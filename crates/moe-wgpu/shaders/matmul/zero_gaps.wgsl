// Zeroes the rows of a matmul's output that belong to no group.

fn is_unused(row: u32) -> bool { return group_of(row) == arguments.groups; }
fn run(item: u32) { clear_unused_rows(item); }
