// Gathers the choices of `route.wgsl` by expert, into the tiles of `tiles_routed.wgsl`. It is one workgroup.
//
// Which choices share a tile depends on timing, and changes no bit.

const TILE_WORDS = 2u + ROWS;

var<workgroup> counts: array<atomic<u32>, MOST_EXPERTS>;
var<workgroup> first_tiles: array<u32, MOST_EXPERTS + 1u>;

fn run(group: vec3u, thread: u32) {
    let experts = parameters.experts;
    let choices = select(frame.rows, frame.picks, parameters.is_picked != 0u) * parameters.chosen;
    for (var expert = thread; expert < experts; expert += THREADS) { atomicStore(&counts[expert], 0u); }
    workgroupBarrier();
    for (var choice = thread; choice < choices; choice += THREADS) {
        let at = parameters.choices + choice * CHOICE_WORDS;
        atomicAdd(&counts[scratch[at]], scratch[at + 1u]);
    }
    workgroupBarrier();
    if thread == 0u {
        first_tiles[0] = 0u;
        for (var expert = 0u; expert < experts; expert++) {
            first_tiles[expert + 1u] = first_tiles[expert] + (atomicLoad(&counts[expert]) + ROWS - 1u) / ROWS;
        }
    }
    workgroupBarrier();
    for (var expert = thread; expert < experts; expert += THREADS) {
        let count = atomicExchange(&counts[expert], 0u);
        for (var first = 0u; first < count; first += ROWS) {
            let at = parameters.tiles + (first_tiles[expert] + first / ROWS) * TILE_WORDS;
            scratch[at] = expert;
            scratch[at + 1u] = min(ROWS, count - first);
        }
    }
    // The products' grid has room for a partly filled tile of every expert.
    for (var tile = first_tiles[experts] + thread; tile < (choices + ROWS - 1u) / ROWS + experts; tile += THREADS) {
        scratch[parameters.tiles + tile * TILE_WORDS + 1u] = 0u;
    }
    workgroupBarrier();
    for (var choice = thread; choice < choices; choice += THREADS) {
        let at = parameters.choices + choice * CHOICE_WORDS;
        if scratch[at + 1u] != 0u {
            let place = atomicAdd(&counts[scratch[at]], 1u);
            scratch[parameters.tiles + (first_tiles[scratch[at]] + place / ROWS) * TILE_WORDS + 2u + place % ROWS] = choice;
        }
    }
}
