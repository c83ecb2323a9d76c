// The GEMV: the matmul for decoding, where groups have few rows and the time goes into reading the weights.

const_assert THREADS == LANES * TILE / 4 && TILE_ROWS <= 4;

fn run(item: u32) {
    let tile = find_tile_together(item);
    if tile.rows == 0 { return; }
    multiply_in_teams(right_rows(tile, thread / LANES * 4, 0), left_rows(tile, 0, 0), tile.rows, tile.inputs);
    let row = thread / (HALF / 4);
    let team = thread % (HALF / 4);
    if row < tile.rows { epilogue(tile, row, 4 * team, team_product(row, team), team_product(row, HALF / 4 + team)); }
}
