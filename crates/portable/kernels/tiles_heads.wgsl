// The rows of a product for each head. The input and the output have a row for each head of each row, and a tile is one
// head of a run of ROWS rows.

struct Tile { rows: u32, first_panel: u32, first_row: u32 }

fn tile_at(index: u32) -> Tile {
    let rows = select(frame.rows, frame.picks, parameters.is_picked != 0u);
    let first = index / parameters.heads * ROWS;
    let head = index % parameters.heads;
    return Tile(min(ROWS, rows - first), head * parameters.panels, first * parameters.heads + head);
}

// Places past the tile's last row repeat that row.
fn output_row(tile: Tile, place: u32) -> u32 { return tile.first_row + min(place, tile.rows - 1u) * parameters.heads; }
fn input_row(tile: Tile, place: u32) -> u32 { return output_row(tile, place); }
