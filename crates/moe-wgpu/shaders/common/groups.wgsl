// Groups of consecutive rows, in order and without overlap. Without `starts` and `lengths`, each is
// `arguments.even_length` long.

fn even_start(group: u32) -> u32 { return min(arguments.rows, (arguments.first_group + group) * arguments.even_length); }

fn group_start(group: u32) -> u32 {
    if starts_exists() { return u32(starts_int(group)); }
    return even_start(group);
}

fn group_length(group: u32) -> u32 {
    if lengths_exists() { return u32(lengths_int(group)); }
    return even_start(group + 1) - even_start(group);
}

// The number of groups, if the row is in none.
fn group_of(row: u32) -> u32 {
    var low = 0u;
    var high = arguments.groups;
    while low < high {
        let middle = (low + high) / 2;
        if group_start(middle) + group_length(middle) <= row { low = middle + 1; } else { high = middle; }
    }
    if low < arguments.groups && group_start(low) <= row { return low; }
    return arguments.groups;
}
