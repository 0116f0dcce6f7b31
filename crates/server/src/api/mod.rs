//! The wire formats, with no HTTP. Each maps its requests to a [`Job`], and a [`Reply`] to its JSON and its events.

mod chat;
mod choices;
mod completions;
mod errors;
mod messages;
mod read;
mod responses;
mod tokenize;
mod write;

use serde_json::json;
use verbatim_core::{Job, Profile, Reply, Scope, Sent, Shown, Update};

use self::errors::anthropic_error;
pub use self::errors::error_body;
pub(crate) use self::errors::openai_error;
use self::read::Fields;
pub use self::read::Notes;
pub use self::read::Spellings;
pub use self::write::Events;
use self::write::Header;
pub(crate) use self::write::to_bytes;
use crate::{Error, Result};

/// A route that takes a JSON body, and what comes of reading one.
pub struct Route<T> {
    pub path: &'static str,
    /// The body's name in the [table](crate::table).
    pub object: &'static str,
    read: fn(&Profile, &mut Fields) -> Result<T>,
}

/// The routes that need the engine.
pub static GENERATING: [Route<Understood>; 4] = [
    Route { path: "/v1/chat/completions", object: "chat", read: chat::read },
    Route { path: "/v1/completions", object: "completions", read: completions::read },
    Route { path: "/v1/messages", object: "messages", read: messages::read },
    Route { path: "/v1/responses", object: "responses", read: responses::read },
];

/// The routes that are answered from the request alone, with JSON.
pub static IMMEDIATE: [Route<Vec<u8>>; 3] = [
    Route { path: "/v1/messages/count_tokens", object: "messages", read: messages::count_tokens },
    Route { path: "/tokenize", object: "tokenize", read: tokenize::tokenize },
    Route { path: "/detokenize", object: "detokenize", read: tokenize::detokenize },
];

/// What an API's own reader makes of a request.
pub struct Understood {
    job: verbatim_core::Result<Job>,
    shown: Shown,
    wire: Box<dyn Wire>,
}

/// A request that was understood. It may still have been refused, which some streams must say in their own way.
pub struct Exchange {
    pub job: verbatim_core::Result<Job>,
    pub wire: Box<dyn Wire>,
    pub is_streamed: bool,
}

impl Route<Understood> {
    /// Reads a request that came with the API key `key`. This renders and tokenises its prompt, so it may take long.
    pub fn read(&self, profile: &Profile, body: &[u8], key: Option<&[u8]>) -> Result<(Exchange, Notes)> {
        read::read(profile, body, self.object, |body| {
            // Each of the two divides the cache, so neither may stand in for the other.
            let salt = match (body.take::<String>("cache_salt")?, body.take::<String>("extra_key")?) {
                (Some(salt), Some(extra)) => Some(json!([salt, extra]).to_string()),
                (salt, extra) => salt.or(extra),
            };
            let is_streamed = body.or_default("stream")?;
            let adapter = profile.adapter_named(body.take::<String>("model")?.as_deref())?;
            let Understood { mut job, shown, wire } = (self.read)(adapter.map_or(profile, AsRef::as_ref), body)?;
            if let Ok(job) = &mut job {
                job.shown = shown;
                job.adapter = adapter.map(|adapter| adapter.name.clone());
                job.scope = Scope::new(key, salt.as_deref());
                if job.settings.receipt {
                    job.sent = Some(Sent::new(self.path, body.json().as_bytes())?);
                }
            }
            Ok(Exchange { job, wire, is_streamed })
        })
    }
}

impl Route<Vec<u8>> {
    pub fn answer(&self, profile: &Profile, body: &[u8]) -> Result<(Vec<u8>, Notes)> {
        read::read(profile, body, self.object, |body| (self.read)(profile, body))
    }
}

/// Writes one request's reply.
pub trait Wire: Send {
    /// The JSON of a finished reply.
    fn whole(&self, reply: &Reply) -> Vec<u8>;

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
