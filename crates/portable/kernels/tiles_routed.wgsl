// The rows of a mixture's product. A tile is an expert, a count, and that many *choices* of it: row `r` makes choices
// `r * active` and on. The output has a row for each choice.

struct Tile { rows: u32, first_panel: u32, choices: u32 }

fn tile_at(index: u32) -> Tile {
    let at = index * parameters.tile_words;
    return Tile(tiles[at + 1u], tiles[at] * parameters.panels, at + 2u);
}

// Places past the tile's last row repeat that row.
fn output_row(tile: Tile, place: u32) -> u32 { return tiles[tile.choices + min(place, tile.rows - 1u)]; }
fn input_row(tile: Tile, place: u32) -> u32 { return output_row(tile, place) / parameters.choices_per_input; }
