// A tile of a product in which a thread keeps ROWS x PANELS sums in registers, for one lane of each of its panels.
//
// All threads of a workgroup read the same inputs, which the cache broadcasts, so there is no workgroup memory and no
// barrier.

var<private> own_tile: Tile;
var<private> first_panel: u32;
// Where each panel starts, and each row of the input.
var<private> panels: array<u32, PANELS>;
var<private> inputs: array<u32, ROWS>;
var<private> sums: array<array<f32, PANELS>, ROWS>;

// Whether the thread has any work.
fn start_sums(group: vec3u, thread: u32) -> bool {
    lane = thread % LANES;
    own_tile = tile_at(group.x);
    first_panel = (group.y * THREADS + thread) / LANES * PANELS;
    if own_tile.rows == 0u || first_panel >= parameters.panels { return false; }
    for (var p = 0u; p < PANELS; p++) { // unrolled
        panels[p] = panel_start(own_tile, first_panel + p);
    }
    for (var r = 0u; r < ROWS; r++) { // unrolled
        inputs[r] = input_start(own_tile, r);
        for (var p = 0u; p < PANELS; p++) { // unrolled
            sums[r][p] = zero();
        }
    }
    return true;
}

fn finish_sums() {
    for (var r = 0u; r < ROWS; r++) { // unrolled
        for (var p = 0u; p < PANELS; p++) { // unrolled
            finish(own_tile, r, first_panel + p, sums[r][p]);
        }
    }
}
