//! Follows a reply token by token, and says which tokens may come next.
//!
//! Free text costs no mask: reasoning, and prose before a call, are only watched for the marker that ends them.

use std::sync::Arc;

use llguidance::Matcher;

use super::Vocabulary;
use crate::Opening;

/// Line-break tokens that may stand between reasoning and a constrained answer.
const GAP_TOKENS: u8 = 2;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// The first token may open reasoning.
    MayOpen,
    /// It has, and this many of the opening tokens have come.
    Opening(usize),
    /// `matched` bytes of the closing marker have come.
    Thinking {
        spent: usize,
        matched: usize,
    },
    /// The budget is spent, and this many of the closing tokens have come.
    Closing(usize),
    Gap(u8),
    /// Prose, of which this many bytes at the end begin the marker of a call.
    Prose(usize),
    Grammar,
    Free,
}

/// The grammar of the answer.
pub(super) struct Answer {
    pub(super) matcher: Matcher,
    /// If given, the answer is free until this marker, and the grammar is of what follows it.
    pub(super) trigger: Option<&'static str>,
}

pub struct Guide {
    vocabulary: Arc<Vocabulary>,
    answer: Option<Answer>,
    budget: Option<usize>,
    phase: Phase,
    /// How many tokens the matcher has consumed.
    fed: usize,
    /// The phase and `fed` before each token.
    history: Vec<(Phase, usize)>,
}

impl Clone for Guide {
    fn clone(&self) -> Self {
        let answer = self.answer.as_ref().map(|answer| Answer { matcher: answer.matcher.deep_clone(), ..*answer });
        Self { vocabulary: self.vocabulary.clone(), answer, history: self.history.clone(), ..*self }
    }
}

impl Guide {
    pub(super) fn new(
        vocabulary: Arc<Vocabulary>,
        opening: Opening,
        budget: Option<usize>,
        answer: Option<Answer>,
    ) -> Self {
        let mut guide = Self { vocabulary, answer, budget, phase: Phase::Free, fed: 0, history: Vec::new() };
        guide.phase = match opening {
            Opening::Thinking => guide.thinking(0, 0),
            Opening::MayThink if !guide.vocabulary.opening.is_empty() => Phase::MayOpen,
            _ => guide.answer_phase(),
        };
        guide
    }

    /// A bit for each token that may come next, in words of 32; `None` allows all.
    pub fn allowed(&mut self) -> Result<Option<Arc<[u32]>>, String> {
        let vocabulary = self.vocabulary.clone();
        let whole_answer = self.answer_phase() == Phase::Grammar;
        let also: &[u32] = match self.phase {
            Phase::Thinking { .. } if whole_answer => return Ok(Some(vocabulary.all_but_end.clone())),
            Phase::Closing(done) => return Ok(Some(with(Vec::new(), &vocabulary.closing[done..=done]))),
            Phase::Opening(done) => return Ok(Some(with(Vec::new(), &vocabulary.opening[done..=done]))),
            Phase::MayOpen if whole_answer => &vocabulary.opening[..1],
            Phase::Gap(_) => &vocabulary.line_breaks,
            Phase::Grammar => &[],
            _ => return Ok(None),
        };
        let Some(answer) = &mut self.answer else { return Ok(None) };
        let mask = answer.matcher.compute_mask_or_eos().map_err(|error| error.to_string())?;
        Ok(Some(with(mask.as_slice().to_vec(), also)))
    }

    /// Consumes an allowed token, which is not an end token.
    pub fn consume(&mut self, token: u32) -> Result<(), String> {
        self.history.push((self.phase, self.fed));
        self.phase = self.after(self.phase, token)?;
        Ok(())
    }

    pub fn roll_back(&mut self, tokens: usize) -> Result<(), String> {
        let kept = self.history.len().checked_sub(tokens).ok_or("rolled back past the start of the reply")?;
        let Some((phase, fed)) = self.history.drain(kept..).next() else { return Ok(()) };
        if let Some(answer) = self.answer.as_mut().filter(|_| self.fed > fed) {
            answer.matcher.rollback(self.fed - fed).map_err(|error| error.to_string())?;
        }
        (self.phase, self.fed) = (phase, fed);
        Ok(())
    }

    /// The tokens that must come next.
    pub fn forced(&mut self) -> Vec<u32> {
        match (self.phase, &mut self.answer) {
            (Phase::Closing(done), _) => self.vocabulary.closing[done..].to_vec(),
            (Phase::Grammar, Some(answer)) if !answer.matcher.is_stopped() => answer.matcher.compute_ff_tokens(),
            _ => Vec::new(),
        }
    }

    fn answer_phase(&self) -> Phase {
        match &self.answer {
            Some(Answer { trigger: Some(_), .. }) => Phase::Prose(0),
            Some(_) => Phase::Grammar,
            None => Phase::Free,
        }
    }

    fn thinking(&self, spent: usize, matched: usize) -> Phase {
        let is_spent = self.budget.is_some_and(|budget| spent >= budget);
        if is_spent && matched == 0 { Phase::Closing(0) } else { Phase::Thinking { spent, matched } }
    }

    fn after_thinking(&self) -> Phase {
        match self.answer_phase() {
            Phase::Grammar => Phase::Gap(GAP_TOKENS),
            other => other,
        }
    }

    fn after(&mut self, phase: Phase, token: u32) -> Result<Phase, String> {
        let vocabulary = self.vocabulary.clone();
        let bytes = vocabulary.tokenizer.bytes(token);
        Ok(match phase {
            Phase::MayOpen if token == vocabulary.opening[0] => self.after(Phase::Opening(0), token)?,
            Phase::Opening(done) if done + 1 < vocabulary.opening.len() => Phase::Opening(done + 1),
            Phase::Opening(_) => self.thinking(0, 0),
            Phase::Gap(left) if vocabulary.line_breaks.contains(&token) => {
                if left > 1 {
                    Phase::Gap(left - 1)
                } else {
                    Phase::Grammar
                }
            }
            Phase::MayOpen | Phase::Gap(_) => self.after(self.answer_phase(), token)?,
            Phase::Thinking { spent, matched } => match watch(vocabulary.reasoning_close, matched, bytes) {
                Ok(_) => self.after_thinking(),
                Err(matched) => self.thinking(spent + 1, matched),
            },
            Phase::Closing(done) if done + 1 < vocabulary.closing.len() => Phase::Closing(done + 1),
            Phase::Closing(_) => self.after_thinking(),
            Phase::Prose(matched) => {
                let trigger = self.answer.as_ref().and_then(|answer| answer.trigger).unwrap_or_default();
                match watch(trigger, matched, bytes) {
                    // A token that ends the marker may go on with text that no call begins with.
                    Ok(rest) if self.try_feed(&vocabulary.trie.greedy_tokenize(rest))? => Phase::Grammar,
                    Ok(_) => Phase::Prose(0),
                    Err(matched) => Phase::Prose(matched),
                }
            }
            Phase::Grammar => {
                self.feed(&[token])?;
                Phase::Grammar
            }
            Phase::Free => Phase::Free,
        })
    }

    fn feed(&mut self, tokens: &[u32]) -> Result<(), String> {
        self.fed += tokens.len();
        let Some(answer) = &mut self.answer else { return Ok(()) };
        answer.matcher.consume_tokens(tokens).map_err(|error| error.to_string())
    }

    fn try_feed(&mut self, tokens: &[u32]) -> Result<bool, String> {
        let Some(answer) = self.answer.as_mut().filter(|_| !tokens.is_empty()) else { return Ok(true) };
        let is_valid = answer.matcher.validate_tokens(tokens).map_err(|error| error.to_string())? == tokens.len();
        if is_valid {
            self.feed(tokens)?;
        }
        Ok(is_valid)
    }
}

/// The bytes after `marker` if `bytes` complete it, or else how much of it they end with. No marker holds its first
/// byte twice, so a mismatch can only start it afresh.
fn watch<'a>(marker: &str, mut matched: usize, bytes: &'a [u8]) -> Result<&'a [u8], usize> {
    let marker = marker.as_bytes();
    for (at, byte) in bytes.iter().enumerate() {
        matched =
            if marker.get(matched) == Some(byte) { matched + 1 } else { usize::from(marker.first() == Some(byte)) };
        if matched == marker.len() {
            return Ok(&bytes[at + 1..]);
        }
    }
    Err(matched)
}

fn with(mut mask: Vec<u32>, tokens: &[u32]) -> Arc<[u32]> {
    for &token in tokens {
        let word = token as usize / 32;
        mask.resize(mask.len().max(word + 1), 0);
        mask[word] |= 1 << (token % 32);
    }
    mask.into()
}
