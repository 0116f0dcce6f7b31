//! Reads a recorded request with the code that served it, and writes its reply with that code too.

use anyhow::{Context, Result};
use serde_json::Value;
use verbatim_core::{Job, Profile, Reply, Sent, Update};
use verbatim_server::api::{Events, GENERATING, Wire};

use super::input;
use super::visible::Visible;

/// Writes a reply as the request's API does.
pub struct Writer(Box<dyn Wire>);

/// The job of a request, and its writer unless it came through the library.
pub fn reread(profile: &Profile, sent: Sent) -> Result<(Job, Option<Writer>)> {
    if sent.route == Sent::LIBRARY {
        return Ok((sent.into_library_job(profile)?, None));
    }
    let route = GENERATING.iter().find(|route| route.path == sent.route);
    let route = route.with_context(|| format!("there is no route {:?}", sent.route))?;
    let (exchange, _) = route.read(profile, sent.body.as_bytes(), None)?;
    Ok((exchange.job?, Some(Writer(exchange.wire))))
}

impl Writer {
    pub fn whole(self, reply: &Reply) -> Visible {
        Visible::of_whole(serde_json::from_slice(&self.0.whole(reply)).unwrap_or(Value::Null))
    }

    /// `updates` are all those of `reply`.
    pub fn stream(mut self, reply: &Reply, updates: Vec<Update>) -> Visible {
        let (mut out, count) = (Events::default(), updates.len());
        self.0.open(reply, &mut out);
        for (index, update) in updates.into_iter().enumerate() {
            self.0.update(update, reply, index + 1 == count, &mut out);
        }
        let text = String::from_utf8_lossy(&out.0);
        Visible::of_stream(input::events(&text).filter_map(|(_, event)| event.ok()).collect())
    }
}
