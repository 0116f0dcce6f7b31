// Evaluates the expressions of `probe.rs`, for which `probed` is written. A thread has one set of three operands.

fn run(group: vec3u, thread: u32) {
    let at = (group.x * THREADS + thread) * (3u + PROBES);
    let results = probed(load(at), load(at + 1u), load(at + 2u));
    for (var i = 0u; i < PROBES; i++) { // unrolled
        store(at + 3u + i, results[i]);
    }
}
