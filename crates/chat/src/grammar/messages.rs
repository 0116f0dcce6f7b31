//! The grammar of a reply in [Harmony](crate::harmony). It leaves out the bodies that are free text: the
//! [`Guide`](super::Guide) does not show it those, so they cost no masks.

use super::lark::{Lark, quoted};
use crate::harmony::{ANALYSIS, BODY, CHANNEL, CONSTRAIN, END, FINAL, FUNCTIONS, NEXT_TURN, PREAMBLE, RECIPIENT};
use crate::{Format, Opening, Rules, ToolChoice};

impl Lark {
    /// The models put the recipient on either side of the channel, and say in several ways that JSON follows.
    pub(super) fn call_header(&mut self, name: &str) -> String {
        let recipient = quoted(&format!(" {RECIPIENT}{FUNCTIONS}{name}"));
        let channel = format!(r#"{} ("commentary" | "analysis")"#, quoted(CHANNEL));
        self.terminal(&format!("({channel} {recipient} | {recipient} {channel}) {}", json_body()))
    }

    /// The start rule, given the rules of the `calls` that may be made.
    pub(super) fn messages(&mut self, rules: &Rules, calls: &[String], format: Option<&Format>) -> String {
        let may_answer = calls.is_empty() || rules.tool_choice == ToolChoice::Auto;
        let next = format!("{} {}", quoted(END), quoted(NEXT_TURN));
        let body = format.map(|format| self.format(format));
        if rules.opening == Opening::Answer {
            // The prompt ends inside the answer.
            return body.unwrap_or_else(|| format!("{next} ({})", calls.join(" | ")));
        }
        let answer = may_answer.then(|| match body {
            Some(body) => {
                format!("{} {body}", self.terminal(&format!(r#"{} "final" {}"#, quoted(CHANNEL), json_body())))
            }
            None => quoted(FINAL),
        });
        let aside = |is_allowed: bool, header: &str| match is_allowed {
            true => format!("({} {next})? ", quoted(header)),
            false => String::new(),
        };
        let reasoning = aside(rules.opening == Opening::MayThink, ANALYSIS);
        let preamble = aside(may_answer && format.is_none(), PREAMBLE);
        let last: Vec<&str> = calls.iter().chain(&answer).map(String::as_str).collect();
        format!("{reasoning}{preamble}({})", last.join(" | "))
    }
}

/// The end of a header whose body may be JSON.
fn json_body() -> String {
    format!(r#"(" json" | " "? {} "json")? {}"#, quoted(CONSTRAIN), quoted(BODY))
}
