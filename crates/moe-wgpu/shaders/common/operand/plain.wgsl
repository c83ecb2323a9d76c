// Bindings that are read and written by whole units.

@group(0) @binding($binding + $page) var<storage, $access> $name_$page: array<$unit>;

fn $name_fetch(unit: u32) -> $unit {
    if $name_is_on($page, unit) { return $name_$page[$name_within(unit)]; }
    return $unit();
}
