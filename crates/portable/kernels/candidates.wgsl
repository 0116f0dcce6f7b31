// Lists each pick's largest logits for `path.wgsl`. The grid is [1][pick].
//
// After a pick's candidates comes the first token of its segment, so that one look-up in each codebook finds every row
// that a path can need. A row with a non-finite logit gets NaN for its candidates.

fn run(group: vec3u, thread: u32) {
    own_index = thread;
    let logits = raw_logits(group.y);
    let first = group.y * (parameters.candidates + 1u);
    var own = own_best(logits);
    for (var place = 0u; place < parameters.candidates; place++) {
        let next = take_best(logits, &own);
        if thread == 0u {
            scratch[parameters.tokens + first + place] = next.token;
            store(parameters.scores + first + place, select(unordered(next.key), opaque(NAN), is_spoilt(next)));
        }
    }
    if thread == 0u {
        // An embedding may have more rows than the vocabulary, and any guess will do after one of those.
        let token = token_of(segment_at(row_at(pick_at(group.y).row).segment).first_row);
        scratch[parameters.tokens + first + parameters.candidates] = min(token, parameters.vocabulary - 1u);
    }
}
