// One pass of a radix sort, as a problem of tiles.wgsl: keys and their positions, by one digit.

fn bucket_of(entry: u32) -> u32 {
    // Flipping the sign bit puts negative keys first.
    return ((keys_integer(keys_at(0, entry))[arguments.shift / 32] >> (arguments.shift % 32)) ^ arguments.sign_bit) & (arguments.buckets - 1);
}

fn prepare(position: u32, step: u32) {}

fn place(entry: u32, row: i32) {
    sorted_set_integer(sorted_at(0, u32(row)), keys_integer(keys_at(0, entry)));
    var position = i32(entry);
    if earlier_positions_exists() { position = earlier_positions_int(entry); }
    positions_set_int(u32(row), position);
}
