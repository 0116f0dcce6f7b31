//! Pictures among a stream's rows, and towers.

use std::sync::Arc;

use verbatim_program::{Activation, Attend, Builder, Patches, PositionTable, Result, Rotary, Value};

use super::rowwise::rotary;
use super::sketch::{BF16, Sketch};
use super::stateful::window_label;
use super::subject::Subject;
use crate::gate::Gate;

pub fn subjects() -> Vec<Subject> {
    let of_stream = [given(50), given(1040), turned(), two_way([2, 3, 64], Some(20)), two_way([1, 2, 128], None)];
    let towers = [
        tower("joined", [2, 72], 2, PositionTable::Stretched { side: 5 }),
        tower("pooled", [3, 16], 3, PositionTable::ByAxis { length: 64 }),
        tower("tiled", [1, 64], 4, PositionTable::Exact { side: 12 }),
    ];
    of_stream.into_iter().map(|subject| subject.also(&[Gate::Pictures])).chain(towers).collect()
}

fn input(s: &mut Sketch, width: usize) -> Result<Value> {
    let embedded = s.input(width)?;
    Ok(s.builder.unless_given(embedded))
}

/// Pair `i` turns by the coordinate `axis(i)`.
fn by_coordinates(head_width: usize, pairs: usize, axis: impl Fn(usize) -> usize) -> Rotary {
    let axes = (0..pairs).map(|pair| axis(pair) as u8).collect();
    Rotary { axes, ..Arc::unwrap_or_clone(rotary(head_width, pairs, 1.0)) }
}

fn given(width: usize) -> Subject {
    Subject::new(format!("picture/given/{width}"), move |s| {
        let x = input(s, width)?;
        let normed = s.norm(x, width);
        Ok(s.builder.add(x, normed))
    })
    .fusable()
}

/// One rotation lags, and one has no axes.
fn turned() -> Subject {
    Subject::new("picture/turned", |s| {
        let interleaved = by_coordinates(64, 16, |pair| pair % 3);
        let rotations =
            [Rotary { lag: 3, ..interleaved.clone() }, Rotary { axes: Vec::new(), ..interleaved.clone() }, interleaved];
        let x = input(s, 128)?;
        Ok(rotations.into_iter().fold(x, |x, rotation| s.builder.rope(x, Arc::new(rotation))))
    })
}

fn two_way([heads, sharers, head_width]: [usize; 3], window: Option<usize>) -> Subject {
    Subject::new(format!("picture/two-way/{}", window_label(window)), move |s| {
        let keys = heads * head_width;
        let x = input(s, (sharers + 2) * keys)?;
        let [query, key, value] = s.split(x, [sharers * keys, keys, keys]);
        let cache = s.builder.cache_for([key, value], head_width, window);
        let causal = Attend::new(query, cache, (head_width as f32).sqrt().recip());
        Ok(s.builder.attend_as(Attend { fresh: Some((key, value)), is_two_way: true, ..causal }))
    })
}

/// Two layers of attention, so that the second overwrites the first's keys. Blocks of three are added up, and others
/// are joined.
fn tower(name: &str, [heads, head_width]: [usize; 2], block_side: usize, positions: PositionTable) -> Subject {
    let (width, patches) = (heads * head_width, Patches { side: 2, block_side, positions });
    let build = move || {
        let (builder, cache) = Builder::for_tower(width, [heads, head_width]);
        let rotation = Arc::new(by_coordinates(head_width, head_width / 2, |pair| 1 + 4 * pair / head_width));
        Sketch::draw_tower(builder, |s| {
            let pixels = s.builder.given(patches.numbers());
            let h = s.linear(pixels, width, BF16, true)?;
            s.builder.stash(h);
            let mut passes = vec![s.builder.end_pass()?];

            let (h, weight) = (s.builder.recall(), s.builder.given(1));
            let term = s.builder.embed(s.random.matrix([positions.rows(), width], BF16)?);
            let term = s.builder.mul(term, weight);
            let h = s.builder.add(h, term);
            s.builder.stash(h);
            passes.push(s.builder.end_pass()?);

            for _ in 0..2 {
                let h = s.builder.recall();
                let (key, value) = (s.linear(h, width, BF16, false)?, s.linear(h, width, BF16, true)?);
                let key = s.builder.rope(key, Arc::clone(&rotation));
                s.builder.keep(cache, key, Some(value));
                passes.push(s.builder.end_pass()?);

                let h = s.builder.recall();
                let query = s.norm(h, width);
                let query = s.builder.rope(query, Arc::clone(&rotation));
                let causal = Attend::new(query, cache, 3.0 / (head_width as f32).sqrt());
                let mixed = s.builder.attend_as(Attend { is_two_way: true, ..causal });
                let h = s.builder.add(h, mixed);
                s.builder.stash(h);
                passes.push(s.builder.end_pass()?);
            }

            let block = block_side * block_side;
            let rows = if block_side == 3 { 1 } else { block };
            let parts: Vec<_> =
                (0..block).step_by(rows).map(|first| s.builder.recall_of_block(block, first..first + rows)).collect();
            let merged = parts.into_iter().reduce(|sum, part| s.builder.add(sum, part)).expect("a block has a patch");
            let merged = s.builder.activate(merged, Activation::GeluErf);
            s.linear(merged, 50, BF16, true)?;
            passes.push(s.builder.end_pass()?);
            Ok(passes)
        })
    };
    let name = format!("tower/{name}");
    let (build, gates) = (Box::new(build), vec![Gate::Pictures]);
    Subject {
        name,
        build,
        gates,
        start: 0,
        length: 600,
        clean_tokens: 0,
        has_non_finite_tokens: false,
        patches: Some(patches),
    }
}
