//! The wire formats. Each maps its requests to a [`Job`], and a [`Reply`] to its JSON and its events.

pub(crate) mod chat;
mod choices;
mod common;
pub(crate) mod completions;
mod fields;
pub(crate) mod messages;
pub(crate) mod responses;
pub(crate) mod tokenize;

use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::{Value, json};
use verbatim_core::{Job, Profile, Reply, Update, fresh_seed};

pub(crate) use self::fields::Fields;
use crate::{Error, Result};

/// A request that was understood. It may still have been refused, which some streams must say in their own way.
pub(crate) struct Exchange {
    pub(crate) job: verbatim_core::Result<Job>,
    pub(crate) wire: Box<dyn Wire>,
}

/// Writes one request's reply.
pub(crate) trait Wire: Send {
    fn whole(&self, reply: &Reply) -> Value;

    /// Begins a stream.
    fn open(&mut self, _reply: &Reply, _out: &mut Events) {}

    /// `reply` includes the update, and is complete if it `is_last`.
    fn update(&mut self, update: Update, reply: &Reply, is_last: bool, out: &mut Events);

    /// Breaks a silence with a real event, since some clients do not count comments.
    fn beat(&mut self, reply: &Reply, out: &mut Events);

    /// Ends a stream.
    fn fail(&mut self, error: &Error, out: &mut Events);

    /// Whether a streaming client is told of this refusal through [`fail`](Self::fail), and not by a status.
    fn refuses_in_stream(&self, _error: &Error) -> bool {
        false
    }
}

/// Server-sent events that are yet to be written.
#[derive(Default)]
pub(crate) struct Events(pub(crate) Vec<u8>);

impl Events {
    fn data(&mut self, data: &Value) {
        self.0.extend_from_slice(b"data: ");
        serde_json::to_writer(&mut self.0, data).expect("a value always serialises");
        self.0.extend_from_slice(b"\n\n");
    }

    /// An event that is named after its `type`.
    fn typed(&mut self, data: &Value) {
        self.0.extend_from_slice(format!("event: {}\n", data["type"].as_str().unwrap_or_default()).as_bytes());
        self.data(data);
    }

    fn done(&mut self) {
        self.0.extend_from_slice(b"data: [DONE]\n\n");
    }
}

/// What every reply says about itself.
struct Header {
    id: String,
    created: u64,
    model: String,
    fingerprint: String,
    token_ids: bool,
}

impl Header {
    fn read(profile: &Profile, body: &mut Fields, id_prefix: &str) -> Result<Self> {
        Ok(Self {
            id: format!("{id_prefix}{:014x}{:014x}", fresh_seed(), fresh_seed()),
            created: unix_time(),
            model: body.take("model")?.unwrap_or_else(|| profile.name.clone()),
            fingerprint: profile.fingerprint.clone(),
            token_ids: body.or_default("return_token_ids")?,
        })
    }

    /// Adds our own fields to a whole reply, or to a stream's last event.
    fn sign(&self, json: &mut Value, reply: &Reply) {
        let drafts = reply.drafts;
        json["system_fingerprint"] = self.fingerprint.as_str().into();
        json["speculative"] = json!({"rounds": drafts.rounds, "drafted": drafts.drafted, "accepted": drafts.accepted});
        json["verbatim"] = json!({
            "seed": reply.seed,
        "seeds": reply.seeds(),
            "token_sha256": reply.token_sha256(),
            "time_to_first_token": reply.time_to_first_token,
            "tokens_per_second": reply.tokens_per_second,
        });
        if reply.choices[0].summary.mid_thought {
            json["verbatim"]["ended_in_reasoning"] = true.into();
        }
        if let Some(first) = reply.receipts.first() {
            json["verbatim"]["receipt"] = json!(first);
            json["verbatim"]["receipts"] = json!(reply.receipts);
        }
    }

    /// For the APIs that have no choices to hold the ids.
    fn sign_with_ids(&self, json: &mut Value, reply: &Reply) {
        self.sign(json, reply);
        if self.token_ids {
            json["prompt_token_ids"] = reply.prompts[0].tokens.clone().into();
            json["token_ids"] = reply.choices[0].tokens.iter().map(|scored| scored.token).collect();
        }
    }
}

fn unix_time() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_secs())
}

pub(crate) fn openai_error(error: &Error) -> Value {
    let (kind, code) = match (error, error.status()) {
        (Error::TooLong { .. }, _) => ("invalid_request_error", Some("context_length_exceeded")),
        (_, 401) => ("invalid_request_error", Some("invalid_api_key")),
        (_, 429) => ("rate_limit_error", Some("rate_limit_exceeded")),
        (_, 500..) => ("server_error", None),
        _ => ("invalid_request_error", None),
    };
    let field = if let Error::Invalid { field, .. } = error { Some(field) } else { None };
    json!({"error": {"message": error.to_string(), "type": kind, "param": field, "code": code}})
}

pub(crate) fn anthropic_error(error: &Error) -> Value {
    let kind = match error.status() {
        401 => "authentication_error",
        403 => "permission_error",
        404 => "not_found_error",
        413 => "request_too_large",
        429 => "rate_limit_error",
        503 => "overloaded_error",
        500.. => "api_error",
        _ => "invalid_request_error",
    };
    // Clients match this wording to know that they should compact.
    let message = match error {
        Error::TooLong { prompt, context } => format!("prompt is too long: {prompt} tokens > {context} maximum"),
        other => other.to_string(),
    };
    json!({"type": "error", "error": {"type": kind, "message": message}})
}
