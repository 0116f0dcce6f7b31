//! Turns penalties and logit bias into each row's adjustments.

use std::sync::Arc;

use verbatim_program::Adjustment;

use crate::request::Penalties;
use crate::terms::Terms;

/// A token that the penalties apply to.
#[derive(Debug, Clone, Copy)]
struct Penalised {
    token: u32,
    /// 0 for a token that is only in the prompt.
    times_in_reply: u32,
}

/// One stream's penalties and bias.
#[derive(Debug, Clone)]
pub struct Adjuster {
    penalties: Penalties,
    /// Both are in ascending order of token. The bias is the request's own, not a copy.
    bias: Arc<[(u32, f32)]>,
    penalised: Vec<Penalised>,
}

impl Adjuster {
    pub fn new(terms: &Terms) -> Self {
        // Only the repetition penalty looks at the prompt.
        let mut tokens = if terms.penalties.repetition == 1.0 { Vec::new() } else { terms.tokens.to_vec() };
        tokens.sort_unstable();
        tokens.dedup();
        let penalised = tokens.into_iter().map(|token| Penalised { token, times_in_reply: 0 }).collect();
        Self { penalties: terms.penalties, bias: terms.logit_bias.clone(), penalised }
    }

    /// Whether a row's adjustments depend on the tokens of the reply before it.
    pub fn depends_on_reply(&self) -> bool {
        self.penalties != Penalties::NONE
    }

    /// Counts a token of the reply.
    pub fn record(&mut self, token: u32) {
        if !self.depends_on_reply() {
            return;
        }
        match self.penalised.binary_search_by_key(&token, |penalised| penalised.token) {
            Ok(index) => self.penalised[index].times_in_reply += 1,
            Err(index) => self.penalised.insert(index, Penalised { token, times_in_reply: 1 }),
        }
    }

    /// The adjustments of the row after `drafts`, as if they were all kept.
    pub fn after(&self, drafts: &[u32]) -> Vec<Adjustment> {
        if drafts.is_empty() || !self.depends_on_reply() {
            return self.adjustments();
        }
        let mut ahead = self.clone();
        for &draft in drafts {
            ahead.record(draft);
        }
        ahead.adjustments()
    }

    /// Merges the penalised tokens with the biased ones.
    fn adjustments(&self) -> Vec<Adjustment> {
        let Penalties { repetition, presence, frequency } = self.penalties;
        let only_biased = |&(token, bias): &(u32, f32)| Adjustment { token, repetition: 1.0, offset: bias };
        let mut adjustments = Vec::with_capacity(self.penalised.len() + self.bias.len());
        let mut biased = self.bias.iter().peekable();
        for &Penalised { token, times_in_reply } in &self.penalised {
            while let Some(earlier) = biased.next_if(|(other, _)| *other < token) {
                adjustments.push(only_biased(earlier));
            }
            let bias = biased.next_if(|(other, _)| *other == token).map_or(0.0, |&(_, bias)| bias);
            let offset = if times_in_reply > 0 { bias - presence - frequency * times_in_reply as f32 } else { bias };
            adjustments.push(Adjustment { token, repetition, offset });
        }
        adjustments.extend(biased.map(only_biased));
        adjustments
    }
}
