//! JSON text, read without building a tree of it, which would take up to forty times its size.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;

use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use crate::{Error, Result};

const MAX_DEPTH: usize = 128;

/// The text of a body, ready for [`root`].
pub(super) fn text(body: &[u8]) -> Result<Cow<'_, str>> {
    let mut text = verbatim_checkpoint::decode_text(body).ok_or_else(|| Error::invalid("body", "is not UTF-8"))?;
    replace_lone_surrogates(&mut text);
    Ok(text)
}

/// The body's object, once all of it is known to be valid.
pub(super) fn root(text: &str) -> Result<&RawValue> {
    if measure(text).depth > MAX_DEPTH {
        return Err(Error::invalid("body", format!("is nested more than {MAX_DEPTH} deep")));
    }
    serde_json::from_str(text).map_err(|error| Error::invalid("body", format!("is not valid JSON: {error}")))
}

/// JavaScript clients cut strings between the halves of a surrogate pair. A lone half becomes U+FFFD.
fn replace_lone_surrogates(json: &mut Cow<str>) {
    const ESCAPE_BYTES: usize = "\\u0000".len();
    let unit = |json: &str, at: usize| {
        let digits = json.get(at..at + ESCAPE_BYTES)?.strip_prefix("\\u")?;
        u16::from_str_radix(digits, 16).ok()
    };
    let mut at = 0;
    while let Some(distance) = json.get(at..).and_then(|rest| rest.find('\\')) {
        at += distance;
        at += match unit(json, at) {
            Some(0xD800..0xDC00) if matches!(unit(json, at + ESCAPE_BYTES), Some(0xDC00..0xE000)) => 2 * ESCAPE_BYTES,
            Some(0xD800..0xE000) => {
                json.to_mut().replace_range(at..at + ESCAPE_BYTES, "\\ufffd");
                ESCAPE_BYTES
            }
            _ => 2,
        };
    }
}

pub(super) struct Size {
    pub(super) depth: usize,
    /// At least as many as a tree of it would have.
    pub(super) values: usize,
}

/// It takes any text, and is right for valid JSON.
pub(super) fn measure(json: &str) -> Size {
    let mut size = Size { depth: 0, values: 1 };
    let (mut depth, mut in_string, mut is_escaped) = (0_usize, false, false);
    for &byte in json.as_bytes() {
        match byte {
            _ if is_escaped => is_escaped = false,
            b'\\' => is_escaped = true,
            b'"' => in_string = !in_string,
            _ if in_string => {}
            b',' => size.values += 1,
            b'[' | b'{' => {
                depth += 1;
                size = Size { depth: size.depth.max(depth), values: size.values + 1 };
            }
            b']' | b'}' => depth = depth.saturating_sub(1),
            _ => {}
        }
    }
    size
}

/// Shows `visit` each entry of an object that is not null. Any other value has no entries.
pub(super) fn entries<'a>(object: &'a RawValue, visit: impl FnMut(&str, &'a RawValue)) {
    struct Entries<F>(F);

    #[derive(Deserialize)]
    struct Key<'a>(#[serde(borrow)] Cow<'a, str>);

    impl<'a, F: FnMut(&str, &'a RawValue)> Visitor<'a> for Entries<F> {
        type Value = ();

        fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
            formatter.write_str("an object")
        }

        fn visit_map<A: MapAccess<'a>>(mut self, mut map: A) -> Result<(), A::Error> {
            while let Some((Key(name), value)) = map.next_entry::<Key, Option<&RawValue>>()? {
                if let Some(value) = value {
                    (self.0)(&name, value);
                }
            }
            Ok(())
        }
    }

    // The text is valid, so this fails only for another kind of value.
    _ = object.deserialize_map(Entries(visit));
}

/// The items of a list, or `None` if there are more than `most`.
pub(super) fn items(list: &RawValue, most: usize) -> Option<Vec<&RawValue>> {
    struct Items(usize);

    impl<'a> Visitor<'a> for Items {
        type Value = Vec<&'a RawValue>;

        fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
            formatter.write_str("a list")
        }

        fn visit_seq<A: SeqAccess<'a>>(self, mut list: A) -> Result<Self::Value, A::Error> {
            let mut items = Vec::new();
            while let Some(item) = list.next_element()? {
                if items.len() == self.0 {
                    return Err(serde::de::Error::custom("too many items"));
                }
                items.push(item);
            }
            Ok(items)
        }
    }

    list.deserialize_seq(Items(most)).ok()
}

/// A value that takes no more than a few times the memory of its text.
pub(crate) trait Plain: Sized {
    /// Completes "must be", in the client's terms and not in Rust's.
    const EXPECTED: &str;

    fn read(json: &RawValue) -> Option<Self>;
}

impl Plain for String {
    const EXPECTED: &str = "a string";

    fn read(json: &RawValue) -> Option<Self> {
        serde_json::from_str(json.get()).ok()
    }
}

impl Plain for bool {
    const EXPECTED: &str = "true or false";

    fn read(json: &RawValue) -> Option<Self> {
        json.get().parse().ok()
    }
}

impl Plain for f32 {
    const EXPECTED: &str = "a number";

    /// Through a double, which is what the client had.
    fn read(json: &RawValue) -> Option<Self> {
        json.get().parse::<f64>().ok().map(|number| number as f32)
    }
}

/// Also as `40.0` or `4e1`, which is how some languages write every number.
impl Plain for i128 {
    const EXPECTED: &str = "a whole number";

    fn read(json: &RawValue) -> Option<Self> {
        let as_float = || json.get().parse::<f64>().ok().filter(|number| number.fract() == 0.0);
        json.get().parse().ok().or_else(|| as_float().map(|number| number as i128))
    }
}

impl Plain for usize {
    const EXPECTED: &str = "a whole number, 0 or more";

    fn read(json: &RawValue) -> Option<Self> {
        i128::read(json).filter(|&number| number >= 0).map(|number| number.try_into().unwrap_or(usize::MAX))
    }
}

/// A count, or `None` for no limit.
#[derive(Clone, Copy)]
pub(crate) struct Limit(pub(crate) Option<usize>);

impl Plain for Limit {
    const EXPECTED: &str = "a whole number, 0 or more, or -1 for no limit";

    fn read(json: &RawValue) -> Option<Self> {
        if i128::read(json)? == -1 { Some(Self(None)) } else { usize::read(json).map(|count| Self(Some(count))) }
    }
}

impl Plain for Vec<u32> {
    const EXPECTED: &str = "a list of token ids";

    fn read(json: &RawValue) -> Option<Self> {
        #[derive(Deserialize)]
        #[serde(try_from = "f64")]
        struct Id(u32);

        impl TryFrom<f64> for Id {
            type Error = &'static str;

            fn try_from(number: f64) -> Result<Self, Self::Error> {
                if f64::from(number as u32) == number { Ok(Self(number as u32)) } else { Err("not a token id") }
            }
        }

        let ids: Vec<Id> = serde_json::from_str(json.get()).ok()?;
        Some(ids.into_iter().map(|Id(id)| id).collect())
    }
}

impl Plain for BTreeMap<u32, f32> {
    const EXPECTED: &str = "an object with token ids as its keys and numbers as its values";

    fn read(json: &RawValue) -> Option<Self> {
        serde_json::from_str(json.get()).ok()
    }
}
