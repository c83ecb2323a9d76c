// out = left * transpose(right) at the entries of a CSR pattern. Each SPAN threads take one entry, whatever its line.

var<workgroup> partial_dots: array<f32, THREADS>;

fn run(item: u32) {
    let own = item * (THREADS / SPAN) + thread / SPAN;
    let batch = min(own, arguments.count - 1) / arguments.entries;
    let entry = own % arguments.entries;
    let line = u32(lines_int(entry));
    let column = u32(columns_int(entry));
    var sums = vec4<f32>();
    for (var input = thread % SPAN * 4; input < arguments.inputs; input += SPAN * 4) {
        let count = arguments.inputs - input;
        sums = fma(left_quad(left_in(vec4(batch, 0, line, input)), count), right_quad(right_in(vec4(batch, 0, column, input)), count), sums);
    }
    partial_dots[thread] = sum_of(sums);
    workgroupBarrier();
    if thread % SPAN > 0 || own >= arguments.count { return; }
    var sum = 0.0;
    for (var other = 0u; other < SPAN; other++) { sum += partial_dots[thread + other]; }
    out_set_float(out_in(vec4(batch, entry, 0, 0)), sum);
}
