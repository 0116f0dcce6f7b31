// How keys and values lie in a page, and the summaries that attention leaves. `layout/state.rs` has the sizes.
//
// Each head has a plane of keys and a plane of values, in bf16. Keys are [8 columns][position], so that neighbouring
// threads, each with a key, read neighbouring pieces of 16 bytes. Values are [4 positions][2 columns], so that threads
// with neighbouring columns do. A word is two columns of one position, so no two rows write to the same one.

const KEYS = 0u;
const VALUES = 1u;

// A cache of latents, or an indexer's, has only the plane of keys. An indexer's has one key for `stride` positions.
struct Geometry { heads: u32, head_width: u32, planes: u32, stride: u32 }

var<private> geometry: Geometry;

fn pieces_in_key() -> u32 { return (geometry.head_width + 7u) / 8u; }

// These three count pieces.
fn plane_start(page: u32, head: u32, plane: u32) -> u32 {
    return ((page * geometry.heads + head) * geometry.planes + plane) * pieces_in_key() * (PAGE_TOKENS / geometry.stride);
}

fn key_piece(position: u32, column: u32) -> u32 { return (column / 8u * PAGE_TOKENS + position % PAGE_TOKENS) / geometry.stride; }
fn value_piece(position: u32, column: u32) -> u32 { return position % PAGE_TOKENS / 4u * 4u * pieces_in_key() + column / 2u; }

fn key_word(page: u32, head: u32, position: u32, column: u32) -> u32 {
    return 4u * (plane_start(page, head, KEYS) + key_piece(position, column)) + column % 8u / 2u;
}

fn value_word(page: u32, head: u32, position: u32, column: u32) -> u32 {
    if geometry.planes == 1u { return key_word(page, head, position, column); }
    return 4u * (plane_start(page, head, VALUES) + value_piece(position, column)) + position % 4u;
}

fn half_of(word: u32, column: u32) -> f32 { return as_float((word << (16u - column % 2u * 16u)) & 0xffff0000u); }

// What a query has made of some keys: whether it saw any, the largest score, the sum of `exp(score - largest)`, and
// from SUMMARY_HEADER on the values weighted likewise.
const SEEN = 0u;
const LARGEST = 1u;
const MASS = 2u;

// How to fold a summary into a total.
struct Fold { largest: f32, old: f32, fresh: f32 }

fn fold_of(total_largest: f32, fresh_largest: f32) -> Fold {
    let rises = is_less(total_largest, fresh_largest);
    let largest = select(total_largest, fresh_largest, rises);
    let shrink = scalar_exponential(sub(select(fresh_largest, total_largest, rises), largest));
    return Fold(largest, select(1f, shrink, rises), select(shrink, 1f, rises));
}

fn folded(fold: Fold, total: f32, fresh: f32) -> f32 { return mad(fresh, fold.fresh, mul(total, fold.old)); }
