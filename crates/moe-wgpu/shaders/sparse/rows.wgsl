// A workgroup for each row of elements, as segments that its threads take in turn. A segment is a quad, or one element
// of CSR.

const THREADS = 64u;

struct Row {
    batch: u32,
    line: u32,
    // Within its blocks.
    part: u32,
    first_entry: u32,
    segments: u32,
}

fn segment_length() -> u32 { return min(arguments.block, 4); }
fn segments_per_entry() -> u32 { return divide_up(arguments.block, 4); }

fn row_of(item: u32) -> Row {
    let whole = item / arguments.block;
    let line = u32(longest_first_int(whole % arguments.line_count));
    let first = u32(offsets_int(line));
    return Row(whole / arguments.line_count, line, item % arguments.block, first, (u32(offsets_int(line + 1)) - first) * segments_per_entry());
}

fn place_of(row: Row, position: u32) -> vec4<u32> {
    return vec4(row.batch, row.first_entry + position / segments_per_entry(), row.part, position % segments_per_entry() * 4);
}
