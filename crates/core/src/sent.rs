//! A request as it was sent, and the part of it that each of its receipts holds.

use std::fmt;

use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::value::RawValue;
use verbatim_chat::Conversation;

use crate::{Error, Job, Profile, Result, Settings};

/// The names of the cache's salt. It changes no reply, and whoever knows it can probe the sender's cache.
const SECRET_FIELDS: [&str; 2] = ["cache_salt", "extra_key"];

/// A body's fields as they were written, repeated names included, so that what is made of them reads as the body did.
#[derive(Default)]
struct Fields<'a>(Vec<(String, &'a RawValue)>);

/// A request as it was sent.
#[derive(Debug, Clone)]
pub struct Sent {
    /// The path of an HTTP route, or [`LIBRARY`](Self::LIBRARY).
    pub route: String,
    /// A JSON object.
    pub body: String,
}

/// The body of a request that came through the library.
#[derive(Serialize, Deserialize)]
struct LibraryBody<C, S> {
    conversation: C,
    settings: S,
}

#[derive(Serialize)]
struct WithPrompts<'a> {
    prompt: &'a [&'a RawValue],
    #[serde(flatten)]
    rest: &'a Fields<'a>,
}

impl Sent {
    /// The route of a conversation that came through the library.
    pub const LIBRARY: &str = "library";

    pub fn new(route: &str, body: &[u8]) -> Result<Self> {
        let body = str::from_utf8(body).map_err(|_| Error::invalid("body", "is not UTF-8"))?;
        Ok(Self { route: route.to_owned(), body: body.to_owned() })
    }

    pub(crate) fn of_library(conversation: &Conversation, settings: &Settings) -> Self {
        Self { route: Self::LIBRARY.to_owned(), body: to_json(&LibraryBody { conversation, settings }) }
    }

    /// The job of a request whose route is [`LIBRARY`](Self::LIBRARY).
    pub fn into_library_job(self, profile: &Profile) -> Result<Job> {
        let body: LibraryBody<Conversation, Settings> = parse(&self.body)?;
        Ok(Job { sent: Some(self), ..profile.chat_job(&body.conversation, body.settings, "messages")? })
    }

    /// Puts a list of prompts together again, from the bodies in their receipts. The rest is the first body's.
    pub fn join(route: &str, bodies: &[&str]) -> Result<Self> {
        let (mut prompts, mut first) = (Vec::new(), None);
        for body in bodies {
            let mut fields: Fields = parse(body)?;
            prompts.extend(fields.take_prompts()?);
            first.get_or_insert(fields);
        }
        let body = to_json(&WithPrompts { prompt: &prompts, rest: &first.unwrap_or_default() });
        Ok(Self { route: route.to_owned(), body })
    }
}

/// What the receipts of a request hold of it: no secret, and of a list of prompts only their own, since the whole list
/// in each would grow with the square of its length.
pub(crate) struct SentParts {
    pub(crate) route: String,
    /// The body, less any list of prompts.
    shared: String,
    /// Empty unless the request lists several.
    prompts: Vec<Box<RawValue>>,
}

impl SentParts {
    /// Divides a request that has `prompts` prompts.
    pub(crate) fn new(sent: Sent, prompts: usize) -> Result<Self> {
        let mut fields: Fields = parse(&sent.body)?;
        let count = fields.0.len();
        fields.0.retain(|(name, _)| !SECRET_FIELDS.contains(&name.as_str()));
        let listed = if prompts > 1 { fields.take_prompts()? } else { Vec::new() };
        if prompts > 1 && listed.len() != prompts {
            return Err(Error::invalid("prompt", format!("must list {prompts} prompts")));
        }
        let prompts = listed.into_iter().map(RawValue::to_owned).collect();
        let shared = if fields.0.len() < count { to_json(&fields) } else { sent.body };
        Ok(Self { route: sent.route, shared, prompts })
    }

    /// About the length of [`body`](Self::body).
    pub(crate) fn bytes(&self, prompt: usize) -> usize {
        self.shared.len() + self.prompts.get(prompt).map_or(0, |own| own.get().len())
    }

    pub(crate) fn body(&self, prompt: usize) -> String {
        let Some(own) = self.prompts.get(prompt) else { return self.shared.clone() };
        to_json(&WithPrompts { prompt: &[own], rest: &parse(&self.shared).expect("it was written from fields") })
    }
}

impl<'a> Fields<'a> {
    /// Of a repeated name, the last that is not null counts.
    fn take_prompts(&mut self) -> Result<Vec<&'a RawValue>> {
        let given = self.0.extract_if(.., |(name, _)| name == "prompt").map(|(_, prompts)| prompts.get());
        parse(given.filter(|&prompts| prompts != "null").last().ok_or_else(|| Error::invalid("prompt", "is required"))?)
    }
}

impl Serialize for Fields<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(name, value)| (name, value)))
    }
}

impl<'a> Deserialize<'a> for Fields<'a> {
    fn deserialize<D: Deserializer<'a>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'a> Visitor<'a> for Fields<'a> {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'a>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(field) = map.next_entry()? {
            self.0.push(field);
        }
        Ok(self)
    }
}

fn parse<'a, T: Deserialize<'a>>(json: &'a str) -> Result<T> {
    serde_json::from_str(json).map_err(|error| Error::invalid("body", error))
}

fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("a request is plain data")
}

#[cfg(test)]
mod tests {
    use super::{Sent, SentParts};

    fn parts(body: &str, prompts: usize) -> SentParts {
        SentParts::new(Sent::new("/", body.as_bytes()).unwrap(), prompts).unwrap()
    }

    #[test]
    fn a_receipt_holds_the_body_as_sent_but_for_secrets_and_other_prompts() {
        let plain = "{ \"z\": 1.0,\n \"prompt\": [1, 2] }";
        assert_eq!(parts(plain, 1).body(0), plain);
        assert_eq!(parts(r#"{"cache\u005fsalt": "s", "a": {"z": 1, "b": 2}}"#, 1).body(0), r#"{"a":{"z": 1, "b": 2}}"#);

        let list = parts(r#"{"n": 2, "prompt": ["a", [1, 2]]}"#, 2);
        let bodies = [list.body(0), list.body(1)];
        assert_eq!(bodies, [r#"{"prompt":["a"],"n":2}"#, r#"{"prompt":[[1, 2]],"n":2}"#]);
        assert_eq!(Sent::join("/", &[&bodies[0], &bodies[1]]).unwrap().body, r#"{"prompt":["a",[1, 2]],"n":2}"#);

        let repeated = parts(r#"{"n": 2, "prompt": ["a", "b"], "n": null, "prompt": null}"#, 2);
        assert_eq!(repeated.body(1), r#"{"prompt":["b"],"n":2,"n":null}"#);
    }
}
