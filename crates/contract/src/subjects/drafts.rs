//! Draft networks: the target's part, and a pass around one op.

use std::sync::Arc;

use verbatim_program::{Attend, DraftStyle, Format, LastKey, Result, Selector, Sight, Value};

use super::rowwise::rotary;
use super::sketch::{BF16, Q4, Sketch, label};
use super::stateful::{sharp, window_label};
use super::subject::Subject;
use crate::gate::Gate;

pub const ADVANCING: DraftStyle = DraftStyle::Chain { advances: true };
const IN_PLACE: DraftStyle = DraftStyle::Chain { advances: false };
pub const BLOCK: DraftStyle = DraftStyle::Block { rows: 16, mask_token: 0 };

pub fn subjects() -> Vec<Subject> {
    let sight = |first, last| Sight { first, last };
    let whole_block = sight(0, LastKey::SegmentEnd);
    vec![
        stored("own", [1, 6, 256], None, ADVANCING, vec![sight(1, LastKey::Own)], 530),
        stored("own", [2, 2, 64], Some(100), BLOCK, vec![Sight::CAUSAL], 300),
        stored("segment-end", [1, 4, 128], None, BLOCK, vec![whole_block], 1100),
        stored("segment-end", [2, 2, 64], Some(20), BLOCK, vec![whole_block], 300),
        stored("mixed", [1, 3, 64], None, BLOCK, vec![sight(70, LastKey::Previous), Sight::CAUSAL, whole_block], 300),
        borrowed([2, 2, 128], None, 530),
        borrowed([1, 2, 256], Some(64), 300),
        norm_rope_store(),
        carry(),
        segment_conv(256, 2, 16),
        segment_conv(320, 3, 5),
        Subject::new("spread", spread).only(&[Gate::Accuracy, Gate::Width, Gate::Batch]),
        drafting("spread", |s| {
            s.draft_pass(ADVANCING, spread)?;
            s.input(VOCABULARY)
        }),
        selector(false, 256, 16, BF16),
        selector(true, 64, 32, Q4),
    ]
}

const VOCABULARY: usize = 5000;

fn drafting(name: &str, ops: impl Fn(&mut Sketch) -> Result<Value> + Send + Sync + 'static) -> Subject {
    Subject::new(format!("draft/{name}"), ops).only(&[Gate::DraftAccuracy])
}

/// The target stores keys, and the pass attends over them once with each sight. Only the first brings fresh keys.
fn stored(
    name: &str,
    [heads, sharing, head_width]: [usize; 3],
    window: Option<usize>,
    style: DraftStyle,
    sights: Vec<Sight>,
    length: usize,
) -> Subject {
    let widths = [heads * sharing * head_width, heads * head_width, heads * head_width];
    let ops = move |s: &mut Sketch| {
        let [logits, key, value] = s.inputs(widths)?;
        let cache = s.builder.store([key, value], head_width, window);
        s.draft_pass(style, |s| {
            let [query, key, value] = s.inputs(widths)?;
            let (mut fresh, mut total) = (Some((key, value)), None);
            for &sight in &sights {
                let attend = Attend {
                    query,
                    fresh: fresh.take(),
                    cache,
                    scale: sharp(head_width),
                    sinks: None,
                    is_two_way: false,
                };
                let output = s.builder.attend_with(attend, sight);
                total = Some(total.map_or(output, |total| s.builder.add(total, output)));
            }
            Ok(total.unwrap_or(query))
        })?;
        Ok(logits)
    };
    let name = format!("attend/{name}/{heads}x{sharing}x{head_width}/{}", window_label(window));
    Subject { length, ..drafting(&name, ops) }
}

/// The pass reads a cache that the target attends over itself, and brings no keys.
fn borrowed([heads, sharing, head_width]: [usize; 3], window: Option<usize>, length: usize) -> Subject {
    let ops = move |s: &mut Sketch| {
        let inputs = s.inputs([heads * sharing * head_width, heads * head_width, heads * head_width])?;
        let (logits, cache) = s.builder.attend(inputs, head_width, window, sharp(head_width));
        s.draft_pass(IN_PLACE, |s| {
            let attend = Attend {
                query: s.input(heads * sharing * head_width)?,
                fresh: None,
                cache,
                scale: 0.1,
                sinks: None,
                is_two_way: false,
            };
            Ok(s.builder.attend_with(attend, Sight { first: 0, last: LastKey::Previous }))
        })?;
        Ok(logits)
    };
    let name = format!("attend/previous/{heads}x{sharing}x{head_width}/{}", window_label(window));
    Subject { length, ..drafting(&name, ops) }
}

/// Keys as a network makes them, which a back end may fuse into the store.
fn norm_rope_store() -> Subject {
    let prepare = |s: &mut Sketch| -> Result<[Value; 3]> {
        let [query, key, value] = s.inputs([512, 128, 128])?;
        let rotary = rotary(128, 64, 1.0);
        let [query, key] = [query, key].map(|input| {
            let normed = s.norm(input, 128);
            s.builder.rope(normed, rotary.clone())
        });
        Ok([query, key, value])
    };
    drafting("norm-rope-store", move |s| {
        let [_, key, value] = prepare(s)?;
        let cache = s.builder.store([key, value], 128, None);
        s.draft_pass(BLOCK, |s| {
            let [query, key, value] = prepare(s)?;
            let attend = Attend {
                query,
                fresh: Some((key, value)),
                cache,
                scale: sharp(128) / 2.0,
                sinks: None,
                is_two_way: false,
            };
            Ok(s.builder.attend_with(attend, Sight { first: 0, last: LastKey::SegmentEnd }))
        })?;
        s.input(512)
    })
}

/// Rows that need all of f32, from the target to the pass and from the pass to itself.
fn carry() -> Subject {
    drafting("carry", |s| {
        let logits = s.square_input(192)?;
        let normed = s.norm(logits, 192);
        s.builder.carry(normed);
        s.draft_pass(ADVANCING, |s| {
            let (embedded, carried) = (s.square_input(192)?, s.builder.carried(192));
            let sum = s.builder.add(embedded, carried);
            s.builder.carry(sum);
            Ok(sum)
        })?;
        Ok(logits)
    })
    .also(&[Gate::DraftRunAhead])
}

fn segment_conv(width: usize, taps: usize, groups: usize) -> Subject {
    drafting(&format!("segment-conv/{width}x{taps}x{groups}"), move |s| {
        s.draft_pass(BLOCK, |s| {
            let [input, dynamic] = s.inputs([width, taps * groups])?;
            Ok(s.builder.segment_conv(input, dynamic, taps, s.random.vector(taps * width, -1.0, 1.0)))
        })?;
        s.input(width)
    })
}

/// 200 tokens, among them the first and the last.
fn spread(s: &mut Sketch) -> Result<Value> {
    let mut inner: Vec<u32> = (1..VOCABULARY as u32 - 1).collect();
    s.random.shuffle(&mut inner);
    let mut tokens = [&inner[..198], &[0, VOCABULARY as u32 - 1]].concat();
    tokens.sort_unstable();
    let input = s.input(128)?;
    let scored = s.linear(input, tokens.len(), BF16, false)?;
    Ok(s.builder.spread(scored, Arc::from(tokens), VOCABULARY))
}

/// If `fed`, the anchor is a pick on the device. If not, the vocabulary is large and many logits tie.
fn selector(fed: bool, rank: usize, candidates: usize, format: Format) -> Subject {
    let logits = move |s: &mut Sketch| if fed { s.square_input(192) } else { s.input(VOCABULARY) };
    let subject = drafting(&format!("selector/{candidates}x{rank}/{}", label(format)), move |s| {
        s.draft_pass(BLOCK, |s| {
            let logits = logits(s)?;
            let shape = [s.builder.width(logits), rank];
            let gates = s.builder.columns(logits, 0, rank);
            // So that the codebooks' terms are about as large as the gaps between logits.
            let gates = s.builder.scale(gates, (rank as f32).sqrt());
            let (predecessors, successors) = (s.random.matrix(shape, format)?, s.random.matrix(shape, format)?);
            s.selector = Some(Selector { gates, predecessors, successors, candidates });
            Ok(logits)
        })?;
        logits(s)
    });
    if fed { subject.also(&[Gate::DraftRunAhead]) } else { subject }
}

impl Sketch {
    /// An input of unit size that has a row for each of its columns, so that its picks can be fed back.
    fn square_input(&mut self, width: usize) -> Result<Value> {
        let embedded = self.builder.embed(self.random.matrix([width, width], BF16)?);
        Ok(self.builder.scale(embedded, (width as f32).sqrt()))
    }
}
