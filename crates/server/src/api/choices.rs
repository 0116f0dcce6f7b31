//! What chat and completions share: an envelope around a list of choices.

use serde::Serialize;
use serde_json::{Value, json};
use verbatim_core::{Choice, Reply, Settings, Shown, Update};
use verbatim_engine::Scored;

use super::read::settings::top_logprobs;
use super::write::{Field, List, ids, merge, to_bytes};
use super::{Events, Fields, Header, Wire, openai_error};
use crate::{Error, Result};

/// The fields of a choice that differ between the two.
pub(super) trait Shape: Send {
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;
    /// Whether a prompt's ids and logprobs stand in each of its choices, and not in the envelope.
    const PROMPT_IN_CHOICES: bool;

    fn whole<'a>(&self, header: &'a Header, reply: &'a Reply, choice: usize) -> impl Serialize;

    /// `is_first` holds for each choice's first chunk, which comes after any scores of its prompt.
    fn chunk<'a>(&self, header: &'a Header, reply: &'a Reply, update: &Update, is_first: bool) -> impl Serialize;

    /// A chunk that adds nothing.
    fn empty(&self) -> Value;
}

pub(super) struct Choices<S> {
    shape: S,
    header: Header,
    /// Whether to say which tokens came from drafts.
    drafted: bool,
    /// If the prompt is to be scored: how many of the likeliest tokens go with each of its own.
    prompt_logprobs: Option<usize>,
    begun: Vec<bool>,
}

#[derive(Serialize)]
struct Envelope<'a, C> {
    id: &'a str,
    object: &'static str,
    created: u64,
    model: &'a str,
    choices: C,
}

impl<S: Shape> Choices<S> {
    /// Adds to `settings` what it takes to score the prompt, if that is asked for.
    pub(super) fn read(body: &mut Fields, mut header: Header, shape: S, settings: &mut Settings) -> Result<Box<Self>> {
        header.top_logprobs = settings.top_logprobs;
        settings.logprob_tokens = body.or_default("logprob_token_ids")?;
        if !settings.logprob_tokens.is_empty() {
            (header.logprobs, header.top_logprobs) = (true, settings.logprob_tokens.len());
        }
        let prompt_logprobs = top_logprobs(body, "prompt_logprobs")?;
        settings.score_prompt |= prompt_logprobs.is_some();
        settings.top_logprobs = settings.top_logprobs.max(prompt_logprobs.unwrap_or(0));
        let drafted = body.or_default("return_drafted")?;
        Ok(Box::new(Self { shape, header, drafted, prompt_logprobs, begun: Vec::new() }))
    }

    pub(super) fn shown(&self) -> Shown {
        Shown { logprobs: self.header.logprobs || self.prompt_logprobs.is_some(), prompt_ids: self.header.token_ids }
    }

    fn envelope<C>(&self, object: &'static str, choices: C) -> Envelope<'_, C> {
        let Header { id, created, model, .. } = &self.header;
        Envelope { id, object, created: *created, model, choices }
    }

    /// The fields of a choice that are the same in both. It is given itself once it has `finished`.
    fn common(&self, index: usize, tokens: &[Scored], finished: Option<&Choice>) -> impl Serialize {
        let reason = finished.and_then(Choice::finish_reason);
        let ids = self.header.token_ids.then(|| Field("token_ids", ids(tokens)));
        let drafted = self.drafted.then(|| Field("drafted", List(tokens.iter().map(|scored| scored.drafted))));
        merge(merge(Field("index", index), Field("finish_reason", reason)), merge(ids, drafted))
    }

    /// The ids and logprobs of a choice's prompt, as far as they were asked for, if this `is_their_place`.
    fn prompt_fields<'a>(&'a self, reply: &'a Reply, choice: usize, is_their_place: bool) -> Option<impl Serialize> {
        let prompt = reply.prompt_of(choice);
        let ids = self.header.token_ids.then_some(Field("prompt_token_ids", &prompt.tokens));
        let logprobs =
            self.prompt_logprobs.map(|top| Field("prompt_logprobs", self.header.prompt_logprobs(prompt, top)));
        is_their_place.then(|| merge(ids, logprobs))
    }

    fn ending<'a>(&'a self, reply: &'a Reply) -> impl Serialize {
        let usage = json!({
            "prompt_tokens": reply.prompt_tokens,
            "completion_tokens": reply.completion_tokens(),
            "total_tokens": reply.prompt_tokens + reply.completion_tokens(),
            "prompt_tokens_details": {"cached_tokens": reply.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": reply.reasoning_tokens()},
        });
        merge(Field("usage", usage), self.header.signature(reply))
    }
}

impl<S: Shape> Wire for Choices<S> {
    fn whole(&self, reply: &Reply) -> Vec<u8> {
        let choices = reply.choices.iter().enumerate().map(|(index, choice)| {
            let own = self.shape.whole(&self.header, reply, index);
            let prompt = self.prompt_fields(reply, index, S::PROMPT_IN_CHOICES);
            merge(own, merge(self.common(index, &choice.tokens, Some(choice)), prompt))
        });
        let prompt = self.prompt_fields(reply, 0, !S::PROMPT_IN_CHOICES);
        to_bytes(&merge(self.envelope(S::OBJECT, List(choices)), merge(prompt, self.ending(reply))))
    }

    fn open(&mut self, reply: &Reply, _out: &mut Events) {
        self.begun = vec![false; reply.choices.len()];
    }

    fn update(&mut self, update: Update, reply: &Reply, is_last: bool, out: &mut Events) {
        let (index, choice) = (update.choice, &reply.choices[update.choice]);
        let is_first = !std::mem::replace(&mut self.begun[index], true);
        let own = self.shape.chunk(&self.header, reply, &update, is_first);
        let common = self.common(index, &choice.tokens[update.tokens.clone()], update.finished.then_some(choice));
        let choice = merge(own, merge(common, self.prompt_fields(reply, index, is_first && S::PROMPT_IN_CHOICES)));
        let prompt = self.prompt_fields(reply, index, is_first && !S::PROMPT_IN_CHOICES);
        let chunk = merge(self.envelope(S::CHUNK_OBJECT, [choice]), prompt);
        if !is_last {
            return out.data(&chunk);
        }
        if self.header.include_usage {
            out.data(&chunk);
            out.data(&merge(self.envelope(S::CHUNK_OBJECT, json!([])), self.ending(reply)));
        } else {
            out.data(&merge(chunk, self.ending(reply)));
        }
        out.done();
    }

    fn beat(&mut self, reply: &Reply, out: &mut Events) {
        let unfinished = reply.choices.iter().position(|choice| choice.finish.is_none()).unwrap_or(0);
        out.data(&self.envelope(S::CHUNK_OBJECT, [merge(self.shape.empty(), self.common(unfinished, &[], None))]));
    }

    fn fail(&mut self, error: &Error, out: &mut Events) {
        out.data(&openai_error(error));
        out.done();
    }
}
