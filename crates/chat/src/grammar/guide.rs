//! Follows a reply token by token, and says which tokens may come next.
//!
//! Free text costs no mask: reasoning, and prose before a call, are only watched for the marker that ends them.

use std::sync::Arc;

use super::parser::Parser;
use super::vocabulary::Vocabulary;
use crate::{Opening, harmony};

/// Line-break tokens that may stand between reasoning and a constrained answer.
const GAP_TOKENS: u8 = 2;
const PROSE: Phase = Phase::Prose { marker: 0, lead: 0 };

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
    /// Prose that ends with so many bytes of the trigger's marker, and of its lead.
    Prose {
        marker: usize,
        lead: usize,
    },
    /// The grammar is in the header of one of Harmony's messages.
    Header,
    /// In the free body of one that announces a call, with so many bytes of its end.
    Preamble(usize),
    Grammar,
    Free,
}

/// What ends free prose and starts the grammar of calls.
#[derive(Clone, Copy)]
pub(super) struct Trigger {
    /// The grammar is of what follows it.
    pub(super) marker: &'static str,
    /// The beginning of that grammar, which starts a call even with no marker before it.
    pub(super) lead: Option<&'static str>,
}

/// The grammar of the answer.
#[derive(Clone)]
pub(super) struct Answer {
    pub(super) parser: Parser,
    pub(super) free: FreeText,
}

/// The text that a grammar is not shown.
#[derive(Clone, Copy)]
pub(super) enum FreeText {
    None,
    Until(Trigger),
    /// In Harmony, the bodies of reasoning and of a preamble, and that of the `answer` unless it has a format.
    Bodies {
        answer: bool,
    },
}

/// All that it says, failures included, depends only on its rules and on the tokens that it has consumed.
///
/// It cannot go back. To try drafts, clone it: that is free until one of the two consumes a token of the grammar.
#[derive(Clone)]
pub struct Guide {
    vocabulary: Arc<Vocabulary>,
    answer: Option<Answer>,
    budget: Option<usize>,
    phase: Phase,
    /// What has come of the current header. The grammar bounds it.
    header: Vec<u8>,
}

impl Guide {
    pub(super) fn new(
        vocabulary: Arc<Vocabulary>,
        opening: Opening,
        budget: Option<usize>,
        answer: Option<Answer>,
    ) -> Self {
        let mut guide = Self { vocabulary, answer, budget, phase: Phase::Free, header: Vec::new() };
        guide.phase = match opening {
            Opening::Thinking => guide.thinking(0, 0),
            Opening::MayThink if !guide.vocabulary.opening.is_empty() => Phase::MayOpen,
            _ => guide.answer_phase(),
        };
        guide
    }

    /// A bit for each token that may come next, in words of 32; `None` allows all. An error is the fault of the
    /// request's grammar, and is worded for its author.
    pub fn allowed(&self) -> Result<Option<Arc<[u32]>>, String> {
        let vocabulary = &self.vocabulary;
        let whole_answer = matches!(self.answer_phase(), Phase::Grammar | Phase::Header);
        let also: &[u32] = match self.phase {
            Phase::Thinking { .. } | Phase::Preamble(_) if whole_answer => {
                return Ok(Some(vocabulary.all_but_end.clone()));
            }
            Phase::Closing(done) => return Ok(Some(with(Vec::new(), &vocabulary.closing[done..=done]))),
            Phase::Opening(done) => return Ok(Some(with(Vec::new(), &vocabulary.opening[done..=done]))),
            Phase::MayOpen if whole_answer => &vocabulary.opening[..1],
            Phase::Gap(_) => &vocabulary.line_breaks,
            Phase::Grammar | Phase::Header => &[],
            _ => return Ok(None),
        };
        let Some(answer) = &self.answer else { return Ok(None) };
        let next =
            answer.parser.next().map_err(|reason| format!("the grammar cannot be followed further: {reason}"))?;
        Ok(Some(if also.is_empty() { next.mask.clone() } else { with(next.mask.to_vec(), also) }))
    }

    /// Consumes an allowed token, which is not an end token. This is where the next mask is computed, and if that
    /// fails, [`allowed`](Self::allowed) says so.
    pub fn consume(&mut self, token: u32) {
        self.phase = self.after(self.phase, token);
    }

    /// The tokens that must come next.
    pub fn forced(&self) -> Vec<u32> {
        match (self.phase, &self.answer) {
            (Phase::Closing(done), _) => self.vocabulary.closing[done..].to_vec(),
            (Phase::Grammar, Some(answer)) => answer.parser.next().map(|next| next.forced.to_vec()).unwrap_or_default(),
            (Phase::Header, Some(answer)) => {
                // The grammar goes straight on to the end of a free body.
                let is_in_header = |token: &&u32| self.vocabulary.tokenizer.bytes(**token) != harmony::BODY.as_bytes();
                answer
                    .parser
                    .next()
                    .map(|next| next.forced.iter().take_while(is_in_header).copied().collect())
                    .unwrap_or_default()
            }
            _ => Vec::new(),
        }
    }

    /// Whether a clone to try drafts on costs less than they can save.
    pub fn takes_drafts(&self) -> bool {
        let answer = self.answer.as_ref().filter(|_| matches!(self.phase, Phase::Grammar | Phase::Header));
        answer.is_none_or(|answer| answer.parser.next().is_ok_and(|next| next.is_cheap_to_copy))
    }

    fn answer_phase(&self) -> Phase {
        match self.answer.as_ref().map(|answer| answer.free) {
            Some(FreeText::Until(_)) => PROSE,
            Some(FreeText::Bodies { .. }) => Phase::Header,
            Some(FreeText::None) => Phase::Grammar,
            None => Phase::Free,
        }
    }

    fn thinking(&self, spent: usize, matched: usize) -> Phase {
        let is_spent = self.budget.is_some_and(|budget| spent >= budget);
        if is_spent && matched == 0 { Phase::Closing(0) } else { Phase::Thinking { spent, matched } }
    }

    fn after_thinking(&mut self) -> Phase {
        match self.answer_phase() {
            Phase::Header => self.after_body(),
            Phase::Grammar => Phase::Gap(GAP_TOKENS),
            other => other,
        }
    }

    fn after(&mut self, phase: Phase, token: u32) -> Phase {
        let vocabulary = self.vocabulary.clone();
        let bytes = vocabulary.tokenizer.bytes(token);
        match phase {
            Phase::MayOpen if token == vocabulary.opening[0] => self.after(Phase::Opening(0), token),
            Phase::Opening(done) if done + 1 < vocabulary.opening.len() => Phase::Opening(done + 1),
            Phase::Opening(_) => self.thinking(0, 0),
            Phase::Gap(left) if vocabulary.line_breaks.contains(&token) => {
                if left > 1 {
                    Phase::Gap(left - 1)
                } else {
                    Phase::Grammar
                }
            }
            Phase::MayOpen | Phase::Gap(_) => self.after(self.answer_phase(), token),
            Phase::Thinking { spent, matched } => match watch(vocabulary.reasoning_close, matched, bytes) {
                Ok(_) => self.after_thinking(),
                Err(matched) => self.thinking(spent + 1, matched),
            },
            Phase::Closing(done) if done + 1 < vocabulary.closing.len() => Phase::Closing(done + 1),
            Phase::Closing(_) => self.after_thinking(),
            Phase::Prose { marker, lead } => self.after_prose(marker, lead, bytes),
            Phase::Header => self.after_header(token, bytes),
            Phase::Preamble(matched) => {
                watch(harmony::END, matched, bytes).map_or_else(Phase::Preamble, |_| self.after_body())
            }
            Phase::Grammar => {
                if let Some(answer) = &mut self.answer {
                    answer.parser.consume(&[token]);
                }
                Phase::Grammar
            }
            Phase::Free => Phase::Free,
        }
    }

    fn after_header(&mut self, token: u32, bytes: &[u8]) -> Phase {
        let Some(Answer { parser, free: FreeText::Bodies { answer } }) = &mut self.answer else { return Phase::Free };
        parser.consume(&[token]);
        self.header.extend_from_slice(bytes);
        if watch(harmony::BODY, 0, &self.header).is_err() {
            return Phase::Header;
        }
        let (is_answer_free, header) = (*answer, std::mem::take(&mut self.header));
        let is = |kind: &str| header.ends_with(kind.as_bytes()) && watch(harmony::RECIPIENT, 0, &header).is_err();
        if is(harmony::ANALYSIS) {
            self.thinking(0, 0)
        } else if is(harmony::PREAMBLE) {
            Phase::Preamble(0)
        } else if is(harmony::FINAL) && is_answer_free {
            Phase::Free
        } else {
            Phase::Grammar
        }
    }

    /// Shows the grammar the end of a free body, which the reply has just written.
    fn after_body(&mut self) -> Phase {
        if let Some(answer) = &mut self.answer {
            answer.parser.consume(&self.vocabulary.trie.greedy_tokenize(harmony::END.as_bytes()));
        }
        Phase::Header
    }

    fn after_prose(&mut self, marker: usize, lead: usize, bytes: &[u8]) -> Phase {
        let Some(Answer { parser, free: FreeText::Until(trigger) }) = &mut self.answer else { return Phase::Free };
        let whole_lead = trigger.lead.map_or(Err(0), |text| Ok([text.as_bytes(), watch(text, lead, bytes)?].concat()));
        let call_so_far = match (watch(trigger.marker, marker, bytes), whole_lead) {
            (Ok(rest), _) => rest.to_vec(),
            (_, Ok(begun)) => begun,
            (Err(marker), Err(lead)) => return Phase::Prose { marker, lead },
        };
        // A token that ends the marker may go on with text that no call begins with.
        if parser.try_consume(&self.vocabulary.trie.greedy_tokenize(&call_so_far)) { Phase::Grammar } else { PROSE }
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
