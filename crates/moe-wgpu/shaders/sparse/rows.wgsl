// A workgroup for each row of elements, as runs that its threads take in turn. A run is a quad, or one element of CSR.

const THREADS = 64u;

struct Row {
    batch: u32,
    line: u32,
    // Within its blocks.
    part: u32,
    first_entry: u32,
    runs: u32,
}

fn run_length() -> u32 { return min(given.block, 4); }
fn runs_per_entry() -> u32 { return divide_up(given.block, 4); }

fn row_of(item: u32) -> Row {
    let whole = item / given.block;
    let line = u32(longest_first_int(whole % given.line_count));
    let first = u32(offsets_int(line));
    return Row(whole / given.line_count, line, item % given.block, first, (u32(offsets_int(line + 1)) - first) * runs_per_entry());
}

fn place_of(row: Row, position: u32) -> vec4<u32> {
    return vec4(row.batch, row.first_entry + position / runs_per_entry(), row.part, position % runs_per_entry() * 4);
}
