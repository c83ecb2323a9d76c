// What every operand has. The host fills in each word that starts with `$`.
//
// A binding is an array of units. An operand that is too large for one has several, its pages, and a line that
// mentions `$page` is repeated for each. Outside its pages an operand reads as zero, and ignores writes.

fn $name_exists() -> bool { return arguments.$name.dtype != ABSENT; }
fn $name_at(row: u32, column: u32) -> u32 { return arguments.$name.offset + row * arguments.$name.strides.z + column * $name_step(); }
fn $name_in(place: vec4<u32>) -> u32 { return dot(place.xy, arguments.$name.strides.xy) + $name_at(place.z, place.w); }

fn $name_is_on(page: u32, unit: u32) -> bool { return !$is_split || (unit >> $units_log2) == arguments.$name.first_page + page; }
fn $name_within(unit: u32) -> u32 { return select(unit, unit & ((1u << $units_log2) - 1), $is_split); }

// The quad from `index` on, where the axis has `count` elements left. There must be one; those past the end are zero.
fn $name_quad(index: u32, count: u32) -> vec4<f32> { return $name_decode($name_load(index, count)); }
