// What the passes of fused attention share.
//
// A workgroup keeps STRIPS strips of four *own* rows, and *streams* the rows that their line's entries name. Both come
// as two sides, one as wide as the keys and one as wide as the values. In each step, a thread first scores one streamed
// row. Then it sums one quad of columns, over its slice of the step's rows.
//
// With CSR a strip has one row, four times over. A line that mentions a strip's number is repeated for each strip. The
// kernel defines `own_quad`.

const THREADS = 64u;
const KEY_SIDE = 0u;
const VALUE_SIDE = 1u;

// A quad of own rows for each strip.
alias Scores = array<vec4<f32>, STRIPS>;
// A quad of columns for each own row.
alias Sums = array<mat4x4<f32>, STRIPS>;

// A quad of own rows for each of four columns.
var<workgroup> own_rows: array<mat4x4<f32>, OWN_SIDES * STRIPS * LANES>;
// What each row of the step counts in the sums of a side.
var<workgroup> weights: array<Scores, OWN_SIDES * THREADS>;
var<workgroup> step_rows: array<u32, THREADS>;

// The batch, the head and the first of the own rows.
var<private> own: vec3<u32>;

// What the workgroup streams from one head.
struct Task {
    head: u32,
    first_entry: u32,
    rows: u32,
}

fn width_of(side: u32) -> u32 { return select(arguments.key_width, arguments.value_width, side == VALUE_SIDE); }
fn rows_of(strip: u32) -> vec4<u32> { return own.z + min(4 * strip + QUAD, vec4(arguments.block - 1)); }

fn streamed_quad(side: u32, place: vec4<u32>) -> vec4<f32> {
    if side == KEY_SIDE { return streamed_key_side_quad(streamed_key_side_in(place), arguments.key_width - place.w); }
    return streamed_value_side_quad(streamed_value_side_in(place), arguments.value_width - place.w);
}

fn load_strip(side: u32, strip: u32) {
    var quads: mat4x4<f32>;
    for (var row = 0u; row < 4; row++) { quads[row] = own_quad(side, vec4(own.xy, rows_of(strip)[row], 4 * thread)); }
    own_rows[(side * STRIPS + strip) * LANES + thread] = transpose(quads);
}

// A line has a copy for each matrix of the batch and, if all heads share one layout, for each own head.
fn start_item(item: u32) {
    let parts = divide_up(arguments.block, 4 * STRIPS);
    let copy = item / parts % arguments.copies;
    var line = item / parts / arguments.copies;
    if longest_first_exists() { line = u32(longest_first_int(line)); }
    let first_row = line % arguments.head_rows * arguments.block + item % parts * 4 * STRIPS;
    own = vec3(copy / arguments.sharing_heads, copy % arguments.sharing_heads + line / arguments.head_rows, first_row);
    for (var index = 0u; index < OWN_SIDES * STRIPS; index++) {
        if 4 * thread < width_of(index / STRIPS) { load_strip(index / STRIPS, index % STRIPS); }
    }
    workgroupBarrier();
}

// The first of some entries whose column is `bound` or more, or else their end.
fn first_entry_from(entries: vec2<u32>, bound: u32) -> u32 {
    var range = entries;
    while range.x < range.y {
        let middle = (range.x + range.y) / 2;
        range = select(vec2(range.x, middle), vec2(middle + 1, range.y), u32(columns_int(middle)) < bound);
    }
    return range.x;
}

// It leaves out the entries that the causal rule hides whole.
fn task_of(query_head: u32) -> Task {
    let row = own.z / arguments.block;
    let line = query_head % arguments.layouts * arguments.head_rows + row;
    var entries = vec2(u32(offsets_int(line)), u32(offsets_int(line + 1)));
    if bool(arguments.causal) {
        if TRANSPOSED { entries.x = first_entry_from(entries, row); } else { entries.y = first_entry_from(entries, row + 1); }
    }
    return Task(select(query_head / arguments.group, query_head, TRANSPOSED), entries.x, (entries.y - entries.x) * arguments.block);
}

// This thread's row in the step from `first` on. Past the task's end it is the last one again.
fn streamed_row(task: Task, first: u32) -> u32 {
    let position = min(first + thread, task.rows - 1);
    return u32(columns_int(task.first_entry + position / arguments.block)) * arguments.block + position % arguments.block;
}

fn visible(strip: u32, row: u32) -> vec4<bool> {
    return select(rows_of(strip) >= vec4(row), rows_of(strip) <= vec4(row), TRANSPOSED) | vec4(!bool(arguments.causal));
}

// The dot products of the own rows with a streamed one.
fn score(side: u32, task: Task, row: u32) -> Scores {
    var scores = Scores();
    for (var quad = 0u; 4 * quad < width_of(side); quad++) {
        let streamed = streamed_quad(side, vec4(own.x, task.head, row, 4 * quad));
        scores[$strip] += own_rows[(side * STRIPS + $strip) * LANES + quad] * streamed;
    }
    return scores;
}

// A weight of zero would not hide NaN, so a row that is not visible is left out.
fn weighted(factors: vec4<f32>, quad: vec4<f32>, shown: vec4<bool>) -> mat4x4<f32> {
    var terms = mat4x4(factors.x * quad, factors.y * quad, factors.z * quad, factors.w * quad);
    if all(shown) { return terms; }
    let none = vec4<f32>();
    return mat4x4(select(none, terms[0], shown.x), select(none, terms[1], shown.y), select(none, terms[2], shown.z), select(none, terms[3], shown.w));
}

// Adds this thread's slice of the step from `first` on, once `weights` and `step_rows` are shared.
fn accumulate(sums: ptr<function, Sums>, side: u32, task: Task, first: u32) {
    let column = 4 * (thread % LANES);
    if column >= width_of(side) { return; }
    for (var position = thread / LANES; position < min(THREADS, task.rows - first); position += SLICES) {
        let row = step_rows[position];
        let quad = streamed_quad(side, vec4(own.x, task.head, row, column));
        (*sums)[$strip] += weighted(weights[side % OWN_SIDES * THREADS + position][$strip], quad, visible($strip, row));
    }
}

// Joins the slices' sums of a strip, and stores each row times its factor. The kernel defines `store_quad`.
fn store_strip(side: u32, strip: u32, sums: mat4x4<f32>, factors: vec4<f32>) {
    for (var row = 0u; row < min(4, arguments.block); row++) {
        workgroupBarrier();
        let total = add_slices(sums[row]) * factors[row];
        if 4 * thread < width_of(side) { store_quad(side, vec4(own.xy, own.z + 4 * strip + row, 4 * thread), total); }
    }
}
