// One workgroup. A group ends at the running sum of the sizes, or at the running maximum of the ends.

alias Scanned = u32;

fn merge(left: u32, right: u32) -> u32 { return select(max(left, right), min(left + right, arguments.rows), bool(arguments.are_sizes)); }

fn run(item: u32) {
    var carry = 0u;
    for (var base = 0u; base < arguments.groups; base += THREADS) {
        let group = base + thread;
        var value = Integer();
        if group < arguments.groups { value = bounds_integer(bounds_at(0, group)); }
        let bound = select(select(arguments.rows, 0u, is_negative(value)), value.x, is_below(value, arguments.rows));
        let start = scan(bound, &carry);
        if group < arguments.groups {
            starts_set_int(group, i32(start));
            lengths_set_int(group, i32(merge(start, bound) - start));
        }
    }
}
