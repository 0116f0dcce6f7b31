//! What the writers of all the APIs share. Whatever has an entry for each token is serialised straight from the reply,
//! since a tree of it would take many times the memory of its text.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Serialize, Serializer};
use serde_json::value::RawValue;
use serde_json::{Value, json};
use verbatim_chat::Chat;
use verbatim_core::{Profile, Prompt, Reply, fresh_seed};
use verbatim_engine::Scored;

use super::Fields;
use crate::Result;

pub(crate) fn to_bytes(json: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    append(&mut bytes, json);
    bytes
}

fn append(bytes: &mut Vec<u8>, json: &impl Serialize) {
    serde_json::to_writer(bytes, json).expect("every key is a string, and a vector takes any write");
}

pub(super) fn unix_time() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs())
}

/// Server-sent events that are yet to be written.
#[derive(Default)]
pub struct Events(pub Vec<u8>);

impl Events {
    pub(super) fn data(&mut self, data: &impl Serialize) {
        self.0.extend_from_slice(b"data: ");
        append(&mut self.0, data);
        self.0.extend_from_slice(b"\n\n");
    }

    /// An event that is named after its `type`, and also has `fields`.
    pub(super) fn typed(&mut self, name: &str, fields: impl Serialize) {
        self.0.extend_from_slice(format!("event: {name}\n").as_bytes());
        self.data(&merge(Field("type", name), fields));
    }

    pub(super) fn done(&mut self) {
        self.0.extend_from_slice(b"data: [DONE]\n\n");
    }
}

/// A list whose items are made as it is written.
pub(super) struct List<I>(pub(super) I);

impl<I: Iterator<Item: Serialize> + Clone> Serialize for List<I> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.clone())
    }
}

/// An object with one field.
pub(super) struct Field<T>(pub(super) &'static str, pub(super) T);

impl<T: Serialize> Serialize for Field<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map([(self.0, &self.1)])
    }
}

#[derive(Serialize)]
pub(super) struct Merged<A, B> {
    #[serde(flatten)]
    first: A,
    #[serde(flatten)]
    second: B,
}

/// An object with the fields of both, of which either may be `None`.
pub(super) fn merge<A: Serialize, B: Serialize>(first: A, second: B) -> Merged<A, B> {
    Merged { first, second }
}

/// JSON has no minus infinity, which is the processed logprob of a token that cannot be drawn. vLLM writes this for it.
pub(super) fn finite(logprob: f32) -> f64 {
    if logprob == f32::NEG_INFINITY { -9999.0 } else { logprob.into() }
}

pub(super) fn ids(tokens: &[Scored]) -> impl Serialize {
    List(tokens.iter().map(|scored| scored.token))
}

/// What every reply says about itself, and the request's say in how tokens are written.
pub(super) struct Header {
    pub(super) id: String,
    pub(super) created: u64,
    /// The served id or the adapter's name, whichever was asked for.
    pub(super) model: String,
    pub(super) logprobs: bool,
    /// How many of the likeliest tokens go with each logprob. The reply may hold more, for `prompt_logprobs`.
    pub(super) top_logprobs: usize,
    pub(super) token_ids: bool,
    /// Whether a chat or completions stream ends with a chunk of usage alone. The other APIs always give theirs.
    pub(super) include_usage: bool,
    names_tokens_by_id: bool,
    fingerprint: String,
    chat: Arc<Chat>,
}

#[derive(Serialize)]
struct Logprob<'a> {
    token: String,
    /// Widened, so that a client which reads doubles gets exactly the model's value.
    logprob: f64,
    bytes: Cow<'a, [u8]>,
}

#[derive(Serialize)]
struct Signature<'a> {
    system_fingerprint: &'a str,
    speculative: Value,
    verbatim: OwnFields<'a>,
}

#[derive(Serialize)]
struct OwnFields<'a> {
    seed: u64,
    seeds: Vec<u64>,
    token_sha256: String,
    time_to_first_token: f64,
    tokens_per_second: f64,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    ended_in_reasoning: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    receipt: Option<&'a RawValue>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    receipts: &'a [Box<RawValue>],
}

impl Header {
    pub(super) fn read(profile: &Profile, body: &mut Fields, id_prefix: &str, logprobs: bool) -> Result<Self> {
        let stream_options = body.object("stream_options")?;
        Ok(Self {
            id: format!("{id_prefix}{:014x}{:014x}", fresh_seed(), fresh_seed()),
            created: unix_time(),
            model: profile.name.clone(),
            token_ids: body.or_default("return_token_ids")?,
            include_usage: stream_options.map_or(Ok(false), |mut options| options.or_default("include_usage"))?,
            names_tokens_by_id: body.or_default("return_tokens_as_token_ids")?,
            fingerprint: profile.fingerprint.clone(),
            chat: profile.chat.clone(),
            logprobs,
            top_logprobs: 0,
        })
    }

    pub(super) fn token_name(&self, token: u32) -> String {
        if self.names_tokens_by_id { format!("token_id:{token}") } else { self.chat.token_text(token) }
    }

    fn logprob(&self, token: u32, logprob: f32) -> Logprob<'_> {
        Logprob { token: self.token_name(token), logprob: finite(logprob), bytes: self.chat.token_bytes(token) }
    }

    /// As the chat API has them, if they were asked for.
    pub(super) fn chat_logprobs(&self, tokens: &[Scored]) -> Option<impl Serialize> {
        let steps = tokens.iter().map(move |scored| {
            let top =
                scored.top.iter().take(self.top_logprobs).map(move |&(token, logprob)| self.logprob(token, logprob));
            merge(self.logprob(scored.token, scored.logprob), Field("top_logprobs", List(top)))
        });
        self.logprobs.then(|| merge(Field("content", List(steps)), Field("refusal", Value::Null)))
    }

    /// As vLLM has them: for each token but the first, its own entry and those of the `top` likeliest, by id.
    pub(super) fn prompt_logprobs<'a>(&'a self, prompt: &'a Prompt, top: usize) -> impl Serialize {
        let entries = move |scored: &Scored| {
            let likeliest = &scored.top[..top.min(scored.top.len())];
            let entry = |&(token, logprob): &(u32, f32)| {
                let rank = likeliest.iter().position(|&(other, _)| other == token).map(|place| place + 1);
                // TRL sorts by rank, so a token beyond the likeliest gets the best rank that it could have.
                let rank = rank.or((top > 0).then_some(top + 1));
                (token.to_string(), json!({"logprob": logprob, "rank": rank, "decoded_token": self.token_name(token)}))
            };
            [(scored.token, scored.logprob)].iter().chain(likeliest).map(entry).collect::<Value>()
        };
        List([Value::Null].into_iter().chain(prompt.scores.iter().map(entries)))
    }

    /// Our own fields, for a whole reply or a stream's last event.
    pub(super) fn signature<'a>(&'a self, reply: &'a Reply) -> impl Serialize {
        let drafts = reply.drafts;
        Signature {
            system_fingerprint: &self.fingerprint,
            speculative: json!({"rounds": drafts.rounds, "drafted": drafts.drafted, "accepted": drafts.accepted}),
            verbatim: OwnFields {
                seed: reply.seed,
                seeds: reply.seeds(),
                token_sha256: reply.token_sha256(),
                time_to_first_token: reply.time_to_first_token,
                tokens_per_second: reply.tokens_per_second,
                ended_in_reasoning: reply.choices[0].summary.mid_thought,
                receipt: reply.receipts.first().map(AsRef::as_ref),
                receipts: &reply.receipts,
            },
        }
    }

    /// For the APIs that have no choices to hold the ids and logprobs.
    pub(super) fn signature_with_tokens<'a>(&'a self, reply: &'a Reply) -> impl Serialize {
        let (prompt, tokens) = (&reply.prompts[0].tokens, &reply.choices[0].tokens);
        let ids = self.token_ids.then(|| merge(Field("prompt_token_ids", prompt), Field("token_ids", ids(tokens))));
        let logprobs = self.chat_logprobs(tokens).map(|logprobs| Field("logprobs", logprobs));
        merge(self.signature(reply), merge(ids, logprobs))
    }
}
