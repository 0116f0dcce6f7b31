//! `verbatim replay`: its flags, and how findings are printed.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Result, bail};
use clap::Args;
use serde_json::json;
use verbatim_chat::Call;

use super::say;
use crate::replay::{self, Account, Entry, Finding, Verdict};
use crate::{DeviceOptions, progress};

#[derive(Args)]
pub struct Command {
    /// A receipt, a reply or saved stream that holds some, a JSON Lines file or a folder of these, or `-`
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Where the weights are, if not where the receipts say
    #[arg(long)]
    model: Option<String>,
    /// Where the adapter is, if not where it was last loaded from, or with --rerun, the one to try
    #[arg(long, value_name = "DIR")]
    lora: Option<PathBuf>,
    /// The chat template that the server was given, or with --rerun, the one to try
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
    /// Send each recorded request again, to the model that is there now, and show how the replies changed
    #[arg(long)]
    rerun: bool,
    /// Print a line of JSON for each reply
    #[arg(long)]
    json: bool,
    /// Print only the verdicts and what they do not cover, without the prompts and replies
    #[arg(long, conflicts_with = "json")]
    quiet: bool,
    #[command(flatten)]
    device: DeviceOptions,
}

/// Nothing was refuted, but something could not be checked.
#[derive(Debug)]
pub struct Uncheckable(String);

impl std::fmt::Display for Uncheckable {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "cannot be checked here: {}", self.0)
    }
}

impl std::error::Error for Uncheckable {}

/// The verdicts so far.
#[derive(Default)]
struct Tally {
    counts: BTreeMap<&'static str, usize>,
    first_failure: Option<String>,
    first_uncheckable: Option<String>,
}

impl Command {
    pub fn run(self) -> Result<()> {
        let started = Instant::now();
        let entries: Vec<_> = self.paths.iter().flat_map(|path| replay::read(path)).collect();
        let bar = progress::items("replaying", entries.iter().map(Entry::choices).sum());
        let Self { model, lora, chat_template, rerun, json, quiet, device, .. } = self;

        // Findings come a model at a time, and are printed in the order of the input.
        let (mut early, mut printed, mut tally) = (BTreeMap::new(), 0, Tally::default());
        replay::run(
            entries,
            &replay::Options { model, lora, chat_template, device, rerun },
            &mut |index, findings| {
                bar.inc(findings.len() as u64);
                early.insert(index, findings);
                while let Some(findings) = early.remove(&printed) {
                    printed += 1;
                    for finding in findings {
                        tally.add(&finding);
                        let text = if json { as_json(&finding) } else { as_text(&finding, quiet) };
                        bar.suspend(|| say!("{text}"))?;
                    }
                }
                Ok(())
            },
        )?;
        drop(bar);

        let counts: Vec<String> = tally.counts.iter().map(|(name, count)| format!("{count} {name}")).collect();
        tracing::info!("{}, in {:.2} s", counts.join(", "), started.elapsed().as_secs_f64());
        match (tally.first_failure, tally.first_uncheckable) {
            (Some(failure), _) => bail!(failure),
            (None, Some(reason)) => bail!(Uncheckable(reason)),
            (None, None) => Ok(()),
        }
    }
}

impl Tally {
    fn add(&mut self, finding: &Finding) {
        *self.counts.entry(finding.verdict.name()).or_default() += 1;
        let first = match finding.verdict {
            Verdict::Confirmed(_) | Verdict::Unchanged(_) => return,
            Verdict::Uncheckable(_) => &mut self.first_uncheckable,
            Verdict::Refuted(_) | Verdict::Error(_) | Verdict::Changed(_) => &mut self.first_failure,
        };
        first.get_or_insert_with(|| reason_and_place(finding));
    }
}

fn as_json(finding: &Finding) -> String {
    let Finding { place, choice, verdict, not_covered, account, now } = finding;
    let mut line = json!({"verdict": verdict.name(), "reason": verdict.reason()});
    let parts = [json!(place), json!({"choice": choice, "not_covered": not_covered}), json!(account)];
    for (name, value) in parts.iter().filter_map(|part| part.as_object()).flatten() {
        line[name] = value.clone();
    }
    if let Some(now) = now {
        line["now"] = json!(now);
    }
    line.to_string()
}

fn reason_and_place(Finding { place, choice, verdict, .. }: &Finding) -> String {
    let line = place.line.map(|line| format!(":{line}")).unwrap_or_default();
    let id = place.custom_id.as_ref().map(|id| format!(", {id}")).unwrap_or_default();
    let choice = choice.map(|choice| format!(", choice {choice}")).unwrap_or_default();
    one_line(&format!("{} ({}{line}{id}{choice})", verdict.reason(), place.path))
}

/// The verdict, and under it all that the reader must see to trust it. Each line of that is indented, so that no text in
/// a receipt can pass for a verdict.
fn as_text(finding: &Finding, quiet: bool) -> String {
    let mut text = format!("{}: {}", finding.verdict.name(), reason_and_place(finding));
    if let Some(cause) = finding.account.as_ref().and_then(|account| account.cut_short) {
        text += &format!("; it was cut short {cause}");
    }
    let mut fields = finding.account.as_ref().filter(|_| !quiet).map(account_fields).unwrap_or_default();
    if let Some(now) = finding.now.as_ref().filter(|_| !quiet) {
        fields.extend([("now thinks", now.reasoning.clone()), ("now says", now.text.clone())]);
        fields.extend(now.calls.iter().map(|call| ("now calls", show_call(call))));
    }
    fields.extend(finding.not_covered.iter().map(|part| ("not covered", part.clone())));
    for (name, value) in fields.iter().filter(|(_, value)| !value.is_empty()) {
        for (index, line) in value.split('\n').enumerate() {
            text += &format!("\n  {:<11} | {}", if index == 0 { name } else { "" }, one_line(line));
        }
    }
    text
}

fn account_fields(account: &Account) -> Vec<(&'static str, String)> {
    let mut fields = vec![
        ("model", account.model.clone()),
        ("fingerprint", account.fingerprint.clone().unwrap_or_default()),
        ("sampling", format!("seed {}, {}", account.seed, account.sampling)),
    ];
    fields.extend(account.forced_by.iter().map(|rule| ("forced by", rule.clone())));
    fields.extend(
        [("prompt", &account.prompt), ("reasoning", &account.reasoning), ("reply", &account.text)]
            .map(|(name, text)| (name, text.clone())),
    );
    fields.extend(account.calls.iter().map(|call| ("call", show_call(call))));
    fields
}

fn show_call(call: &Call) -> String {
    format!("{}({})", call.name, call.arguments)
}

/// Spells out each character that could move the cursor, break the line or reverse the text.
fn one_line(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        let is_layout = matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if is_layout || (character.is_control() && character != '\t') {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown
}
