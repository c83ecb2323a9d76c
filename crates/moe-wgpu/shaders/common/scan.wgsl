// A prefix scan over a workgroup, as 16 segments of 16 threads. The kernel defines `Scanned`, and a `merge` that zero
// leaves alone.

const_assert THREADS == 16 * 16;

var<workgroup> scanned: array<Scanned, THREADS>;
var<workgroup> segment_totals: array<Scanned, 16>;

// `carry` merged with the values of the threads before this one. `carry` then takes in the whole workgroup.
fn scan(value: Scanned, carry: ptr<function, Scanned>) -> Scanned {
    scanned[thread] = value;
    workgroupBarrier();
    var before = Scanned();
    for (var other = thread & ~15u; other < thread; other++) { before = merge(before, scanned[other]); }
    if thread % 16 == 15 { segment_totals[thread / 16] = merge(before, value); }
    workgroupBarrier();
    for (var other = 0u; other < 16; other++) {
        if other == thread / 16 { before = merge(*carry, before); }
        *carry = merge(*carry, segment_totals[other]);
    }
    return before;
}
