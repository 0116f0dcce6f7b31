//! Reads a recorded request with the code that served it, and writes its reply with that code too.

use anyhow::{Context, Result};
use serde_json::Value;
use verbatim_core::{Job, Profile, Reply, Sent, Update};
use verbatim_server::api::{Events, GENERATING, Wire};

use super::claim::Form;
use super::scan::{Scanned, Scanner};
use super::visible::Visible;

/// Writes a reply as the request's API does.
pub struct Writer {
    wire: Box<dyn Wire>,
    is_streamed: bool,
}

/// What the server writes, in the form in which a reply was saved.
pub struct Rewritten {
    pub visible: Visible,
    /// Whether that form leaves out events of the stream.
    pub is_partial: bool,
}

/// The job of a request, and its writer unless it came through the library.
pub fn reread(profile: &Profile, sent: Sent) -> Result<(Job, Option<Writer>)> {
    if sent.route == Sent::LIBRARY {
        return Ok((sent.into_library_job(profile)?, None));
    }
    let route = GENERATING.iter().find(|route| route.path == sent.route);
    let route = route.with_context(|| format!("there is no route {:?}", sent.route))?;
    let (exchange, _) = route.read(profile, sent.body.as_bytes(), None)?;
    Ok((exchange.job?, Some(Writer { wire: exchange.wire, is_streamed: exchange.is_streamed })))
}

impl Writer {
    /// `updates` are all those of `reply`.
    pub fn write(self, form: Form, reply: &Reply, mut updates: Vec<Update>) -> Rewritten {
        match form {
            Form::Stream => Rewritten { visible: Visible::of_stream(self.events(reply, updates)), is_partial: false },
            Form::LastEvent(choice) if self.is_streamed => {
                // Which choice ends last is a matter of timing.
                updates.sort_by_key(|update| Some(update.choice) == choice);
                let mut events = self.events(reply, updates);
                Rewritten { visible: Visible::of_object(events.pop().into()), is_partial: !events.is_empty() }
            }
            Form::Whole | Form::LastEvent(_) => {
                let whole = serde_json::from_slice(&self.wire.whole(reply)).unwrap_or(Value::Null);
                Rewritten { visible: Visible::of_object(whole), is_partial: false }
            }
        }
    }

    fn events(mut self, reply: &Reply, updates: Vec<Update>) -> Vec<Value> {
        let (mut out, count) = (Events::default(), updates.len());
        self.wire.open(reply, &mut out);
        for (index, update) in updates.into_iter().enumerate() {
            self.wire.update(update, reply, index + 1 == count, &mut out);
        }
        let event = |(_, scanned)| match scanned {
            Scanned::Value(event) => Some(event),
            Scanned::Done | Scanned::Broken(_) => None,
        };
        Scanner::new(&String::from_utf8_lossy(&out.0)).filter_map(event).collect()
    }
}
