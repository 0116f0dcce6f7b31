//! What chat and completions share: an envelope around a list of choices.

use serde::Serialize;
use serde_json::{Value, json};
use verbatim_core::{Finish, Reply, Update};
use verbatim_engine::Scored;

use super::write::{Field, List, ids, merge, to_bytes};
use super::{Events, Fields, Header, Wire, openai_error};
use crate::{Error, Result};

/// The fields of a choice that differ between the two.
pub(super) trait Shape: Send {
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;
    /// Whether a prompt's ids stand in each of its choices, and not in the envelope.
    const PROMPT_IDS_IN_CHOICES: bool;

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
    pub(super) fn read(body: &mut Fields, header: Header, shape: S) -> Result<Box<Self>> {
        Ok(Box::new(Self { shape, header, drafted: body.or_default("return_drafted")?, begun: Vec::new() }))
    }

    fn envelope<C>(&self, object: &'static str, choices: C) -> Envelope<'_, C> {
        let Header { id, created, model, .. } = &self.header;
        Envelope { id, object, created: *created, model, choices }
    }

    /// The fields of a choice that are the same in both.
    fn common(&self, index: usize, tokens: &[Scored], finish: Option<Finish>) -> impl Serialize {
        let reason = finish.map(|finish| match finish {
            Finish::Complete => "stop",
            Finish::Calls => "tool_calls",
            Finish::Limit | Finish::ContextFull => "length",
        });
        let ids = self.header.token_ids.then(|| Field("token_ids", ids(tokens)));
        let drafted = self.drafted.then(|| Field("drafted", List(tokens.iter().map(|scored| scored.drafted))));
        merge(merge(Field("index", index), Field("finish_reason", reason)), merge(ids, drafted))
    }

    /// The ids of a choice's prompt, if they were asked for and this `is_their_place`.
    fn prompt_ids<'a>(&self, reply: &'a Reply, choice: usize, is_their_place: bool) -> Option<Field<&'a Vec<u32>>> {
        (self.header.token_ids && is_their_place).then(|| Field("prompt_token_ids", &reply.prompt_of(choice).tokens))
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
            let prompt_ids = self.prompt_ids(reply, index, S::PROMPT_IDS_IN_CHOICES);
            merge(own, merge(self.common(index, &choice.tokens, choice.finish), prompt_ids))
        });
        let prompt_ids = self.prompt_ids(reply, 0, !S::PROMPT_IDS_IN_CHOICES);
        to_bytes(&merge(self.envelope(S::OBJECT, List(choices)), merge(prompt_ids, self.ending(reply))))
    }

    fn open(&mut self, reply: &Reply, _out: &mut Events) {
        self.begun = vec![false; reply.choices.len()];
    }

    fn update(&mut self, update: Update, reply: &Reply, is_last: bool, out: &mut Events) {
        let (index, choice) = (update.choice, &reply.choices[update.choice]);
        let is_first = !std::mem::replace(&mut self.begun[index], true);
        let own = self.shape.chunk(&self.header, reply, &update, is_first);
        let common =
            self.common(index, &choice.tokens[update.tokens.clone()], choice.finish.filter(|_| update.finished));
        let choice = merge(own, merge(common, self.prompt_ids(reply, index, is_first && S::PROMPT_IDS_IN_CHOICES)));
        let prompt_ids = self.prompt_ids(reply, index, is_first && !S::PROMPT_IDS_IN_CHOICES);
        let chunk = merge(self.envelope(S::CHUNK_OBJECT, [choice]), prompt_ids);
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
