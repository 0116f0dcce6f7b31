// What the kernels of products share. The grid is [tile of rows][run of panels].
//
// Each output is one chain along the columns, so the shape of a tile changes no bit. A dispatch has one piece of a stack
// of matrices, and skips the panels that lie in other pieces.

fn is_held(tile: Tile, panel: u32) -> bool {
    return panel < parameters.panels && tile.first_panel + panel - parameters.first_held < parameters.held;
}

// Where a panel of the tile's matrix starts. One that is not held reads as some other, and is not stored.
fn panel_start(tile: Tile, panel: u32) -> u32 {
    return min(tile.first_panel + panel - parameters.first_held, parameters.held - 1u) * parameters.panel_words;
}

// An index into `input`.
fn input_start(tile: Tile, place: u32) -> u32 {
    return parameters.input_start + input_row(tile, place) * parameters.input_stride;
}

fn finish(tile: Tile, place: u32, panel: u32, sum: f32) {
    if place >= tile.rows || !is_held(tile, panel) { return; }
    var result = sum;
    if HAS_ROW_SCALES { result = mul(sum, row_scale(panel_start(tile, panel))); }
    output[parameters.output_start + output_row(tile, place) * parameters.output_stride + panel * LANES + lane] = result;
}
