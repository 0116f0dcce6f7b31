//! Attention, convolution and recurrences.

use verbatim_program::{Activation, RecurRule, Value};

use super::rowwise::rotary;
use super::sketch::Sketch;
use super::subject::Subject;

pub fn subjects() -> Vec<Subject> {
    vec![
        attend([1, 1, 32], None, 1100),
        attend([2, 3, 64], None, 600),
        attend([2, 4, 128], None, 300),
        attend([1, 7, 64], None, 300),
        attend([1, 16, 32], None, 300),
        attend([3, 1, 72], None, 300),
        attend([2, 1, 80], None, 300),
        attend([1, 3, 96], None, 300),
        attend([1, 2, 256], None, 530),
        attend([1, 2, 512], None, 300),
        attend([2, 2, 32], Some(1), 300),
        attend([2, 2, 64], Some(20), 300),
        attend([1, 4, 64], Some(64), 300),
        attend([1, 2, 64], Some(256), 800),
        attend([1, 1, 128], Some(257), 700),
        sinks([2, 3, 64], None, 600),
        sinks([1, 8, 64], Some(128), 300),
        shared_cache(None),
        shared_cache(Some(100)),
        norm_rope_attend([2, 2, 64], 32),
        norm_rope_attend([1, 3, 128], 16),
        conv(50, 2, false),
        conv(1100, 4, true),
        conv(144, 10, false),
        recur(RecurRule::Delta, [1, 12, 1, 8]),
        recur(RecurRule::Delta, [1, 24, 2, 8]),
        recur(RecurRule::Delta, [2, 32, 4, 16]),
        recur(RecurRule::Delta, [1, 256, 1, 8]),
        recur(RecurRule::Delta, [1, 128, 2, 128]),
        recur(RecurRule::Additive, [2, 16, 6, 8]),
        recur(RecurRule::Additive, [1, 128, 2, 64]),
        recur_by_channel([1, 24, 2, 8]),
        recur_by_channel([2, 32, 2, 32]),
        recur_by_channel([2, 128, 2, 128]).brief(),
    ]
}

pub fn window_label(window: Option<usize>) -> String {
    window.map_or("full".to_owned(), |window| format!("window{window}"))
}

/// Twice the usual scale, so that single keys matter.
pub fn sharp(head_width: usize) -> f32 {
    2.0 / (head_width as f32).sqrt()
}

/// `sharing` query heads read each of `heads` cache heads.
fn attend([heads, sharing, head_width]: [usize; 3], window: Option<usize>, length: usize) -> Subject {
    let ops = move |s: &mut Sketch| {
        let inputs = s.inputs([heads * sharing * head_width, heads * head_width, heads * head_width])?;
        Ok(s.builder.attend(inputs, head_width, window, sharp(head_width)).0)
    };
    Subject { length, ..Subject::new(format!("attend/{heads}x{sharing}x{head_width}/{}", window_label(window)), ops) }
        .stateful()
}

/// The sinks run from one that weighs nothing to one that outweighs all the keys.
fn sinks([heads, sharing, head_width]: [usize; 3], window: Option<usize>, length: usize) -> Subject {
    let ops = move |s: &mut Sketch| {
        let inputs = s.inputs([heads * sharing * head_width, heads * head_width, heads * head_width])?;
        let sinks = [5.0, -200.0, 7.5, 2.0, 30.0, 6.25, 0.0, 9.0][..heads * sharing].into();
        Ok(s.builder.attend_with_sinks(inputs, head_width, window, sharp(head_width), Some(sinks)).0)
    };
    Subject { length, ..Subject::new(format!("attend/sinks/{}", window_label(window)), ops) }.stateful()
}

fn shared_cache(window: Option<usize>) -> Subject {
    Subject::new(format!("attend/shared/{}", window_label(window)), move |s| {
        let [second_query, query, key, value] = s.inputs([128, 128, 64, 64])?;
        let (first, cache) = s.builder.attend([query, key, value], 64, window, sharp(64));
        let second = s.builder.attend_shared(second_query, cache, 0.1);
        Ok(s.builder.add(first, second))
    })
    .stateful()
}

fn norm_rope_attend([heads, sharing, head_width]: [usize; 3], pairs: usize) -> Subject {
    Subject::new(format!("norm-rope-attend/{heads}x{sharing}x{head_width}"), move |s| {
        let [query, key, value] = s.inputs([heads * sharing * head_width, heads * head_width, heads * head_width])?;
        let rotary = rotary(head_width, pairs, 1.0);
        let [query, key] = [query, key].map(|input| {
            let normed = s.norm(input, head_width);
            s.builder.rope(normed, rotary.clone())
        });
        Ok(s.builder.attend([query, key, value], head_width, None, sharp(head_width) / 2.0).0)
    })
    .stateful()
    .fusable()
}

fn conv(channels: usize, taps: usize, biased: bool) -> Subject {
    Subject::new(format!("conv/{channels}x{taps}"), move |s| {
        let input = s.input(channels)?;
        Ok(s.conv(input, taps, biased))
    })
    .stateful()
}

fn recur(rule: RecurRule, [key_heads, key_width, value_heads, value_width]: [usize; 4]) -> Subject {
    let name = format!("recur/{rule:?}/{key_heads}x{key_width}x{value_heads}x{value_width}").to_lowercase();
    Subject::new(name, move |s| {
        let keys = key_heads * key_width;
        let [decay, strength, query, key, value] =
            s.inputs([value_heads, value_heads, keys, keys, value_heads * value_width])?;
        Ok(s.recur(rule, [query, key, value], key_width, [decay, strength]))
    })
    .stateful()
}

/// The delta rule, with a decay for each key column.
fn recur_by_channel([key_heads, key_width, value_heads, value_width]: [usize; 4]) -> Subject {
    Subject::new(format!("recur/channels/{key_heads}x{key_width}x{value_heads}x{value_width}"), move |s| {
        let keys = key_heads * key_width;
        let [decay, query, key, strength, value] =
            s.inputs([value_heads * key_width, keys, keys, value_heads, value_heads * value_width])?;
        Ok(s.recur(RecurRule::Delta, [query, key, value], key_width, [decay, strength]))
    })
    .stateful()
}

impl Sketch {
    pub(super) fn conv(&mut self, input: Value, taps: usize, biased: bool) -> Value {
        let channels = self.builder.width(input);
        let bias = biased.then(|| self.random.vector(channels, -1.0, 1.0));
        self.builder.conv(input, taps, self.random.vector(channels * taps, -1.0, 1.0), bias)
    }

    /// With unit keys, a slow decay and a strength below one, which keep the state finite.
    pub(super) fn recur(&mut self, rule: RecurRule, inputs: [Value; 3], key_width: usize, gates: [Value; 2]) -> Value {
        let ([query, key, value], [decay, strength], builder) = (inputs, gates, &mut self.builder);
        let key = builder.norm(key, key_width, 1e-6, None);
        let key = builder.scale(key, (key_width as f32).sqrt().recip());
        let decay = builder.activate(decay, Activation::Softplus);
        let log_decay = builder.scale(decay, -0.05);
        let strength = builder.activate(strength, Activation::Sigmoid);
        builder.recur(rule, [query, key, value], key_width, log_decay, strength)
    }
}
