//! Gathers what is read into a [`Reply`].

use std::ops::Range;

use verbatim_chat::{Piece, Summary};
use verbatim_engine::Finish as EngineFinish;

use crate::plan::JobPlan;
use crate::reading::{Read, Run};
use crate::{Choice, Finish, Part, PartKind, Receipt, Reply, sha256};

/// What one event added to one choice.
#[derive(Debug, Default)]
pub struct Update {
    pub choice: usize,
    /// Indices into the choice's tokens.
    pub tokens: Range<usize>,
    pub deltas: Vec<Delta>,
    pub finished: bool,
}

/// More text for one part of a choice.
#[derive(Debug)]
pub struct Delta {
    /// An index into the choice's parts.
    pub part: usize,
    /// Whether the part begins here.
    pub opens: bool,
    pub text: String,
}

/// How much of a choice has been given out in updates.
#[derive(Clone, Copy, Default)]
struct Given {
    tokens: usize,
    characters: u32,
}

/// A reply in the making. It depends only on the plan and on each choice's tokens.
pub(crate) struct Transcript {
    /// Its prompts have moved to the reply.
    pub(crate) plan: JobPlan,
    pub(crate) reply: Reply,
    given: Vec<Given>,
    unfinished: usize,
    /// Makes call ids that repeat with the reply, and differ between turns.
    id_salt: String,
}

impl Transcript {
    pub(crate) fn new(mut plan: JobPlan) -> Self {
        let (prompts, seed) = (std::mem::take(&mut plan.job.prompts), plan.seeds[0]);
        let salted = prompts.iter().flat_map(|prompt| &prompt.tokens).map(|&token| u64::from(token)).chain([seed]);
        let id_salt = if plan.rules.tools.is_empty() { String::new() } else { sha256(salted.map(u64::to_le_bytes)) };
        let choice = |index| Choice { seed: plan.seeds[index / plan.choices_per_prompt], ..Choice::default() };
        let reply = Reply {
            prompt_tokens: prompts.iter().map(|prompt| prompt.tokens.len()).sum(),
            choices: (0..plan.choices()).map(choice).collect(),
            prompts,
            seed,
            ..Reply::default()
        };
        Self { given: vec![Given::default(); plan.choices()], unfinished: plan.choices(), id_salt, reply, plan }
    }

    pub(crate) fn is_done(&self) -> bool {
        self.unfinished == 0
    }

    pub(crate) fn apply(&mut self, read: Read) -> Option<Update> {
        match read {
            Read::Started { cached_tokens } => self.reply.cached_tokens += cached_tokens,
            Read::PromptScores { prompt, scores } => self.reply.prompts[prompt].scores.extend(scores),
            Read::Tokens { choice, run } => return Some(self.extend(choice, run)),
            Read::Finished { choice, reason, drafts, pieces, summary } => {
                self.reply.drafts += drafts;
                return Some(self.finish(choice, &reason, pieces, summary));
            }
        }
        None
    }

    fn extend(&mut self, index: usize, run: Run) -> Update {
        let choice = &mut self.reply.choices[index];
        choice.tokens.extend(run.tokens);
        choice.offsets.extend(run.offsets);
        let deltas = self.record(index, run.pieces);
        self.update(index, deltas, false)
    }

    fn finish(&mut self, index: usize, reason: &EngineFinish, pieces: Vec<Piece>, summary: Summary) -> Update {
        let deltas = self.record(index, pieces);
        let prompt_tokens = self.reply.prompt_of(index).tokens.len();
        let choice = &mut self.reply.choices[index];
        let length = choice.tokens.len();
        let is_complete = *reason == EngineFinish::EndToken || summary.stop.is_some();
        let is_full =
            prompt_tokens + length >= self.plan.profile.context && self.plan.job.settings.max_tokens != Some(length);
        choice.finish = Some(match is_complete {
            true if summary.calls > 0 && !summary.broken_call => Finish::Calls,
            true => Finish::Complete,
            false if is_full => Finish::ContextFull,
            false => Finish::Limit,
        });
        choice.interrupted = !is_complete && *reason == EngineFinish::Stopped;
        choice.aborted = !is_complete && *reason == EngineFinish::Aborted;
        choice.summary = summary;
        choice.gather_message();
        self.unfinished -= 1;
        self.update(index, deltas, true)
    }

    /// A token that has an offset is given out only when the text has reached it, since a stop string may yet cut the
    /// text short of there. It then points at the text's end.
    fn update(&mut self, index: usize, deltas: Vec<Delta>, finished: bool) -> Update {
        let (choice, given) = (&mut self.reply.choices[index], &mut self.given[index]);
        let (start, mut end) = (given.tokens, choice.tokens.len());
        if !choice.offsets.is_empty() {
            given.characters += deltas.iter().map(|delta| delta.text.chars().count() as u32).sum::<u32>();
            let placed = start + choice.offsets[start..].partition_point(|&offset| offset <= given.characters);
            if finished {
                choice.offsets[placed..].fill(given.characters);
            } else {
                end = placed;
            }
        }
        given.tokens = end;
        Update { choice: index, tokens: start..end, deltas, finished }
    }

    fn record(&mut self, choice: usize, pieces: Vec<Piece>) -> Vec<Delta> {
        let parts = &mut self.reply.choices[choice].parts;
        let mut deltas: Vec<Delta> = Vec::new();
        for piece in pieces {
            let (kind, text) = match piece {
                Piece::Reasoning(text) => (Some(PartKind::Reasoning), text),
                Piece::Text(text) => (Some(PartKind::Text), text),
                Piece::Arguments(text) => (None, text),
                Piece::Call(name) => {
                    let index = parts.iter().filter(|part| matches!(part.kind, PartKind::Call { .. })).count();
                    let digest = sha256([format!("{} {choice} {index}", self.id_salt)]);
                    (Some(PartKind::Call { index, id: format!("call_{}", &digest[..24]), name }), String::new())
                }
            };
            let new_kind = kind.filter(|kind| parts.last().is_none_or(|last| last.kind != *kind));
            let opens = new_kind.is_some();
            parts.extend(new_kind.map(|kind| Part { kind, text: String::new() }));
            let part = parts.len() - 1;
            parts[part].text.push_str(&text);
            match deltas.last_mut() {
                Some(last) if !opens => last.text.push_str(&text),
                _ => deltas.push(Delta { part, opens, text }),
            }
        }
        deltas
    }

    /// Writes the receipt of a choice that has finished, if receipts were asked for.
    pub(crate) fn write_receipt(&mut self, choice: usize) {
        if self.plan.sent.is_some() {
            let receipt = Receipt::new(&self.plan, &self.reply, choice);
            self.reply.receipts.resize_with(self.reply.choices.len(), Box::default);
            self.reply.receipts[choice] = serde_json::value::to_raw_value(&receipt).expect("a receipt is plain data");
        }
    }
}
