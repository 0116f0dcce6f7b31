//! What chat and completions share: an envelope around a list of choices.

use serde_json::{Value, json};
use verbatim_core::{Finish, Profile, Reply, Update};
use verbatim_engine::Scored;

use super::{Events, Fields, Header, Wire, openai_error};
use crate::{Error, Result};

/// The fields of a choice that differ between the two.
pub(super) trait Shape: Send {
    const ID_PREFIX: &str;
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;

    fn whole(&self, reply: &Reply, choice: usize) -> Value;

    /// `is_first` holds for each choice's first chunk, which comes after any scores of its prompt.
    fn chunk(&mut self, reply: &Reply, update: &Update, is_first: bool) -> Value;

    /// A chunk that adds nothing.
    fn empty(&self) -> Value;

    /// Where the prompt's ids go.
    fn holder_of_prompt_ids(envelope: &mut Value, place: usize) -> &mut Value;
}

pub(super) struct Choices<S> {
    shape: S,
    header: Header,
    include_usage: bool,
    /// Whether to say which tokens came from drafts.
    drafted: bool,
    begun: Vec<bool>,
}

impl<S: Shape> Choices<S> {
    pub(super) fn read(profile: &Profile, body: &mut Fields, shape: S) -> Result<Box<Self>> {
        body.refuse(&["prompt_logprobs", "include_stop_str_in_output"])?;
        Ok(Box::new(Self {
            shape,
            header: Header::read(profile, body, S::ID_PREFIX)?,
            include_usage: body.object("stream_options")?.or_default("include_usage")?,
            drafted: body.or_default("return_drafted")?,
            begun: Vec::new(),
        }))
    }

    fn envelope(&self, object: &str, choices: Vec<Value>) -> Value {
        let Header { id, created, model, .. } = &self.header;
        let mut envelope = json!({"id": id, "object": object, "created": created, "model": model});
        envelope["choices"] = choices.into();
        envelope
    }

    fn complete(&self, mut choice: Value, index: usize, tokens: &[Scored], finish: Option<Finish>) -> Value {
        choice["index"] = index.into();
        choice["finish_reason"] = finish
            .map(|finish| match finish {
                Finish::Complete => "stop",
                Finish::Calls => "tool_calls",
                Finish::Limit | Finish::ContextFull => "length",
            })
            .into();
        if self.header.token_ids {
            choice["token_ids"] = tokens.iter().map(|scored| scored.token).collect();
        }
        if self.drafted {
            choice["drafted"] = tokens.iter().map(|scored| scored.drafted).collect();
        }
        choice
    }

    fn add_prompt_ids(&self, envelope: &mut Value, place: usize, reply: &Reply, choice: usize) {
        if self.header.token_ids {
            S::holder_of_prompt_ids(envelope, place)["prompt_token_ids"] =
                reply.prompt_of(choice).tokens.clone().into();
        }
    }

    fn sign(&self, envelope: &mut Value, reply: &Reply) {
        envelope["usage"] = json!({
            "prompt_tokens": reply.prompt_tokens,
            "completion_tokens": reply.completion_tokens(),
            "total_tokens": reply.prompt_tokens + reply.completion_tokens(),
            "prompt_tokens_details": {"cached_tokens": reply.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": reply.reasoning_tokens()},
        });
        self.header.sign(envelope, reply);
    }
}

impl<S: Shape> Wire for Choices<S> {
    fn whole(&self, reply: &Reply) -> Value {
        let choices = reply.choices.iter().enumerate();
        let choices = choices
            .map(|(index, choice)| self.complete(self.shape.whole(reply, index), index, &choice.tokens, choice.finish));
        let mut envelope = self.envelope(S::OBJECT, choices.collect());
        (0..reply.choices.len()).for_each(|choice| self.add_prompt_ids(&mut envelope, choice, reply, choice));
        self.sign(&mut envelope, reply);
        envelope
    }

    fn open(&mut self, reply: &Reply, _out: &mut Events) {
        self.begun = vec![false; reply.choices.len()];
    }

    fn update(&mut self, update: Update, reply: &Reply, is_last: bool, out: &mut Events) {
        let is_first = !std::mem::replace(&mut self.begun[update.choice], true);
        let (chunk, choice) = (self.shape.chunk(reply, &update, is_first), &reply.choices[update.choice]);
        let chunk = self.complete(
            chunk,
            update.choice,
            &choice.tokens[update.tokens],
            choice.finish.filter(|_| update.finished),
        );
        let mut envelope = self.envelope(S::CHUNK_OBJECT, vec![chunk]);
        if is_first {
            self.add_prompt_ids(&mut envelope, 0, reply, update.choice);
        }
        if !is_last {
            return out.data(&envelope);
        }
        if self.include_usage {
            out.data(&std::mem::replace(&mut envelope, self.envelope(S::CHUNK_OBJECT, Vec::new())));
        }
        self.sign(&mut envelope, reply);
        out.data(&envelope);
        out.done();
    }

    fn beat(&mut self, reply: &Reply, out: &mut Events) {
        let unfinished = reply.choices.iter().position(|choice| choice.finish.is_none()).unwrap_or(0);
        out.data(&self.envelope(S::CHUNK_OBJECT, vec![self.complete(self.shape.empty(), unfinished, &[], None)]));
    }

    fn fail(&mut self, error: &Error, out: &mut Events) {
        out.data(&openai_error(error));
        out.done();
    }
}
