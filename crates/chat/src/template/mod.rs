//! Jinja set up as transformers sets it up, with bounded work and no access to files.

mod python;
mod source;

use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::TimeZone;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, ValueKind};
use minijinja::{Environment, ErrorKind, State, Value};

pub(crate) use self::python::dumps;
use crate::{Error, Result};

const NAME: &str = "chat template";
/// A unit is about one instruction, or 64 bytes made.
const FUEL: u64 = 20_000_000;
/// The template argument, as `YYYY-MM-DD`, that `strftime_now` uses in place of the clock.
const PINNED_DATE: &str = "today";
/// The variable, in seconds since 1970, that is the clock otherwise. No template can spell its name.
pub(crate) const CLOCK: &str = "the clock";

pub(crate) struct Template(Environment<'static>);

impl Template {
    pub(crate) fn compile(source: &str) -> Result<Self, minijinja::Error> {
        let mut jinja = Environment::new();
        jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        jinja.set_fuel(Some(FUEL));
        jinja.set_recursion_limit(250);
        jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        jinja.set_formatter(|out, state, value| match value.kind() {
            ValueKind::String => minijinja::escape_formatter(out, state, value),
            _ => minijinja::escape_formatter(out, state, &python::text(value)?.into()),
        });
        jinja.add_function("raise_exception", |message: String| -> Result<(), minijinja::Error> {
            Err(minijinja::Error::new(ErrorKind::InvalidOperation, message))
        });
        jinja.add_function("strftime_now", strftime_now);
        jinja.add_filter("tojson", python::to_json);
        jinja.add_filter("string", python::text);
        jinja.add_filter("trim", trim);
        jinja.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
        jinja.add_test("sequence", |value: &Value| {
            matches!(value.kind(), ValueKind::Seq | ValueKind::Map | ValueKind::String | ValueKind::Undefined)
        });
        jinja.add_template_owned(NAME, source::prepared(source))?;
        Ok(Self(jinja))
    }

    pub(crate) fn reads_clock(&self) -> bool {
        self.0.get_template(NAME).is_ok_and(|template| template.source().contains("strftime_now"))
    }

    pub(crate) fn render(&self, variables: &serde_json::Map<String, serde_json::Value>) -> Result<String> {
        let rendered = self.0.get_template(NAME).and_then(|template| template.render(Serde(variables)));
        rendered.map_err(|error| Error::Template(error.to_string()))
    }
}

fn trim(value: &Value, characters: Option<&str>) -> Result<String, minijinja::Error> {
    let unwanted = |character| characters.map_or(python::is_space(character), |listed| listed.contains(character));
    Ok(python::text(value)?.trim_matches(unwanted).to_owned())
}

/// In UTC, so that the prompt does not depend on where the server runs.
fn strftime_now(state: &State, format: &str) -> Result<String, minijinja::Error> {
    let now = match state.lookup(PINNED_DATE).as_ref().and_then(Value::as_str) {
        Some(date) => date.parse::<Date>().and_then(|date| date.to_zoned(TimeZone::UTC)),
        None => {
            let clock = state.lookup(CLOCK).and_then(|seconds| seconds.as_i64());
            clock.map_or_else(|| Ok(Timestamp::now()), Timestamp::from_second).map(|now| now.to_zoned(TimeZone::UTC))
        }
    };
    now.and_then(|now| jiff::fmt::strtime::format(format, &now))
        .map_err(|error| minijinja::Error::new(ErrorKind::InvalidOperation, error.to_string()))
}
