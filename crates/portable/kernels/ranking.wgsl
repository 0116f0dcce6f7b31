// Finds the largest logits of a row, with one workgroup. Thread `t` has quads `t`, `t + THREADS` and so on.

// A token and its ordered logit. Zero stands for no token, and for one that cannot be picked.
struct Entry { key: u32, token: u32 }

const NO_ENTRY = Entry(0u, NONE);

var<workgroup> best_key: atomic<u32>;
var<workgroup> best_token: atomic<u32>;

var<private> own_index: u32;

// Ties go to the lower id.
fn precedes(a: Entry, b: Entry) -> bool { return (a.key > b.key) | ((a.key == b.key) & (a.token < b.token)); }

fn better(a: Entry, b: Entry) -> Entry {
    let is_first = precedes(a, b);
    return Entry(select(b.key, a.key, is_first), select(b.token, a.token, is_first));
}

fn best_of_all(own: Entry) -> Entry {
    workgroupBarrier();
    if own_index == 0u {
        atomicStore(&best_key, 0u);
        atomicStore(&best_token, NONE);
    }
    workgroupBarrier();
    atomicMax(&best_key, own.key);
    workgroupBarrier();
    if own.key == atomicLoad(&best_key) { atomicMin(&best_token, own.token); }
    workgroupBarrier();
    return Entry(atomicLoad(&best_key), atomicLoad(&best_token));
}

fn quad_count() -> u32 { return (parameters.vocabulary + 3u) / 4u; }

// A row of logits in the scratch, and the key that it gives to NaN and to minus infinity.
struct Logits { start: u32, spoilt_key: u32 }

fn key_at(logits: Logits, token: u32) -> u32 {
    let logit = load(logits.start + min(token, parameters.vocabulary - 1u));
    let key = select(logits.spoilt_key, ordered(logit), is_finite(logit) | (bits(logit) == INFINITY));
    return select(0u, key, token < parameters.vocabulary);
}

fn quad_keys(logits: Logits, quad: u32) -> vec4u {
    return vec4(key_at(logits, 4u * quad), key_at(logits, 4u * quad + 1u), key_at(logits, 4u * quad + 2u), key_at(logits, 4u * quad + 3u));
}

// The best entry behind `bar`, of every `stride`th quad from `first` on.
fn best_behind(logits: Logits, bar: Entry, first: u32, stride: u32) -> Entry {
    var best = NO_ENTRY;
    for (var quad = first; quad < quad_count(); quad += stride) {
        let keys = quad_keys(logits, quad);
        for (var i = 0u; i < 4; i++) { // unrolled
            let entry = Entry(keys[i], 4u * quad + i);
            best = better(Entry(select(0u, entry.key, !precedes(entry, bar) & (entry.token != bar.token)), entry.token), best);
        }
    }
    return best;
}

fn own_best(logits: Logits) -> Entry {
    var best = NO_ENTRY;
    for (var quad = own_index; quad < quad_count(); quad += THREADS) {
        let keys = quad_keys(logits, quad);
        for (var i = 0u; i < 4; i++) { // unrolled
            best = better(Entry(keys[i], 4u * quad + i), best);
        }
    }
    return best;
}

// Takes the best of the threads' `own` entries. All of them then search its thread's quads for that thread's next.
fn take_best(logits: Logits, own: ptr<function, Entry>) -> Entry {
    let best = best_of_all(*own);
    let owner = best.token / 4u % THREADS;
    let next = best_of_all(best_behind(logits, best, owner + own_index * THREADS, THREADS * THREADS));
    if own_index == owner { *own = next; }
    return best;
}

// The raw logits of a pick. NaN and the infinities outrank all others, so the best entry shows whether there are any.
fn raw_logits(pick: u32) -> Logits { return Logits(parameters.logits + pick * parameters.logits_stride, NONE); }
fn is_spoilt(best: Entry) -> bool { return best.key >= (SIGN | INFINITY); }
