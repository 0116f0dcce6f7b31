//! Turns penalties and logit bias into each row's adjustments.

use verbatim_program::Adjustment;

use crate::Penalties;

#[derive(Debug, Clone, Copy, Default)]
struct Seen {
    token: u32,
    bias: f32,
    in_prompt: bool,
    in_reply: u32,
}

#[derive(Debug, Clone)]
pub struct Adjuster {
    penalties: Penalties,
    /// In ascending order of token.
    seen: Vec<Seen>,
}

impl Adjuster {
    pub fn new(penalties: Penalties, bias: &[(u32, f32)], prompt: &[u32]) -> Self {
        let mut repeated = if penalties.repetition == 1.0 { Vec::new() } else { prompt.to_vec() };
        repeated.sort_unstable();
        repeated.dedup();
        let mut seen = repeated.into_iter().map(|token| Seen { token, in_prompt: true, ..Seen::default() }).collect();
        let mut bias = bias.to_vec();
        bias.sort_by_key(|&(token, _)| token);
        bias.into_iter().for_each(|(token, bias)| entry(&mut seen, token).bias += bias);
        Self { penalties, seen }
    }

    /// Whether a row's adjustments depend on the token before it.
    pub fn follows_reply(&self) -> bool {
        self.penalties != Penalties::NONE
    }

    pub fn record(&mut self, token: u32) {
        if self.follows_reply() {
            entry(&mut self.seen, token).in_reply += 1;
        }
    }

    /// The adjustments of the row after `drafts`, as if they were all kept.
    pub fn after(&self, drafts: &[u32]) -> Vec<Adjustment> {
        if self.follows_reply() && !drafts.is_empty() {
            let mut ahead = self.clone();
            drafts.iter().for_each(|&token| ahead.record(token));
            return ahead.after(&[]);
        }
        let Penalties { repetition, presence, frequency } = self.penalties;
        let adjustment = |seen: &Seen| Adjustment {
            token: seen.token,
            repetition: if seen.in_prompt || seen.in_reply > 0 { repetition } else { 1.0 },
            offset: if seen.in_reply > 0 { seen.bias - presence - frequency * seen.in_reply as f32 } else { seen.bias },
        };
        self.seen.iter().map(adjustment).collect()
    }
}

fn entry(seen: &mut Vec<Seen>, token: u32) -> &mut Seen {
    let index = seen.binary_search_by_key(&token, |seen| seen.token).unwrap_or_else(|index| {
        seen.insert(index, Seen { token, ..Seen::default() });
        index
    });
    &mut seen[index]
}
