// The rows of a product, where tile `i` is the `i`th run of ROWS rows.

struct Tile {
    rows: u32,
    // Of the tile's matrix, in its stack.
    first_panel: u32,
    first_row: u32,
}

fn tile_at(index: u32) -> Tile {
    let rows = select(frame.rows, frame.picks, parameters.is_picked != 0u);
    return Tile(min(ROWS, rows - index * ROWS), 0u, index * ROWS);
}

// Places past the tile's last row repeat that row.
fn output_row(tile: Tile, place: u32) -> u32 { return tile.first_row + min(place, tile.rows - 1u); }
fn input_row(tile: Tile, place: u32) -> u32 { return output_row(tile, place); }
