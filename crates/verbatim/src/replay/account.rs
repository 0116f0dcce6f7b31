//! A receipt spelled out as text. A confirmed reply is only as good as its prompt and its rules, so the reader sees them.

use serde::Serialize;
use verbatim_chat::{Call, Chat, Format, Rules, ToolChoice};
use verbatim_core::{Receipt, RecordedFinish, RecordedPicture};

/// A longer list of biases is cut to the strongest.
const MAX_SHOWN_BIASES: usize = 16;

#[derive(Serialize)]
pub struct Account {
    /// Where the weights were read from.
    pub model: String,
    pub fingerprint: Option<String>,
    pub seed: u64,
    pub sampling: String,
    pub prompt: String,
    pub reasoning: String,
    pub text: String,
    pub calls: Vec<Call>,
    /// Each rule that limited the reply, or pushed it.
    pub forced_by: Vec<String>,
    /// Why the reply is not whole, if it is not.
    pub cut_short: Option<&'static str>,
}

impl Account {
    /// `stops` are the request's stop strings.
    pub fn new(model: &str, receipt: &Receipt, stops: &[String], chat: &Chat) -> Self {
        let (reasoning, text, calls) = match receipt.reply.clone() {
            Some(reply) => (reply.reasoning, reply.text, reply.calls),
            None => (String::new(), chat.decode(&receipt.token_ids), Vec::new()),
        };
        let mut forced_by = receipt.rules.as_ref().map(rules).unwrap_or_default();
        forced_by.extend(bias(&receipt.sampling.logit_bias, chat));
        forced_by.extend(ends(&receipt.sampling.end_token_ids, chat));
        forced_by.extend(bans(receipt, chat));
        if !stops.is_empty() {
            forced_by.push(format!("the stop strings {stops:?}"));
        }
        Self {
            model: model.to_owned(),
            fingerprint: receipt.setup.as_ref().map(|setup| setup.fingerprint.clone()),
            seed: receipt.seed,
            sampling: sampling(receipt),
            prompt: prompt_text(&receipt.prompt_token_ids, &receipt.prompt_pictures, chat),
            reasoning,
            text,
            calls,
            forced_by,
            cut_short: cut_short(receipt),
        }
    }
}

/// With a word on each picture in place of its run of placeholders.
pub fn prompt_text(tokens: &[u32], pictures: &[RecordedPicture], chat: &Chat) -> String {
    let (mut text, mut shown) = (String::new(), 0);
    for &RecordedPicture { start, width, height, .. } in pictures {
        let Some((before, placeholder)) = tokens.get(shown..start).zip(tokens.get(start)) else { break };
        text += &format!("{}[a picture of {width} x {height}]", chat.decode(before));
        shown = start + tokens[start..].iter().take_while(|&token| token == placeholder).count();
    }
    text + &chat.decode(&tokens[shown..])
}

/// The settings that are not neutral.
fn sampling(receipt: &Receipt) -> String {
    let sampling = &receipt.sampling;
    let settings = [
        ("top_k", sampling.top_k as f32, 0.0),
        ("top_p", sampling.top_p, 1.0),
        ("min_p", sampling.min_p, 0.0),
        ("repetition_penalty", sampling.repetition_penalty, 1.0),
        ("presence_penalty", sampling.presence_penalty, 0.0),
        ("frequency_penalty", sampling.frequency_penalty, 0.0),
    ];
    let set = settings.iter().filter(|(_, value, neutral)| value != neutral);
    set.fold(format!("temperature {}", sampling.temperature), |text, (name, value, _)| {
        format!("{text}, {name} {value}")
    })
}

fn rules(rules: &Rules) -> Vec<String> {
    let mut described = Vec::from_iter(rules.format.as_ref().map(|format| match format {
        Format::JsonSchema(schema) => format!("the JSON schema {schema}"),
        Format::Regex(pattern) => format!("the regular expression {pattern}"),
        Format::Choice(choices) => format!("a choice among {choices:?}"),
        Format::Lark(grammar) => format!("the grammar {grammar}"),
    }));
    described.extend(rules.thinking_budget.map(|budget| format!("a thinking budget of {budget} tokens")));
    if rules.tools.is_empty() {
        return described;
    }
    described.extend(match &rules.tool_choice {
        ToolChoice::Auto => None,
        ToolChoice::None => Some("a ban on calls".to_owned()),
        ToolChoice::Required => Some("a required call".to_owned()),
        ToolChoice::Named(name) => Some(format!("a required call to {name}")),
    });
    if rules.single_call {
        described.push("a limit of one call".to_owned());
    }
    if rules.only_listed_tools {
        let names: Vec<&str> = rules.tools.iter().map(|tool| tool.name.as_str()).collect();
        described.push(format!("a limit to the tools {names:?}"));
    }
    for tool in &rules.tools {
        let is_enforced = match &rules.tool_choice {
            ToolChoice::Auto => tool.strict,
            ToolChoice::None => false,
            ToolChoice::Required => true,
            ToolChoice::Named(name) => *name == tool.name,
        };
        if let Some(schema) = tool.parameters.as_ref().filter(|_| is_enforced) {
            described.push(format!("the schema of {}, {schema}", tool.name));
        }
    }
    described
}

fn bias(logit_bias: &[(u32, f32)], chat: &Chat) -> Option<String> {
    let mut strongest = logit_bias.to_vec();
    strongest.sort_by(|(_, first), (_, second)| second.abs().total_cmp(&first.abs()));
    let show = |&(token, bias): &(u32, f32)| format!("{:?} {bias:+?}", chat.token_text(token));
    let mut shown: Vec<String> = strongest.iter().take(MAX_SHOWN_BIASES).map(show).collect();
    if strongest.len() > MAX_SHOWN_BIASES {
        shown.push(format!("and {} more", strongest.len() - MAX_SHOWN_BIASES));
    }
    (!shown.is_empty()).then(|| format!("a logit bias: {}", shown.join(", ")))
}

fn bans(receipt: &Receipt, chat: &Chat) -> Vec<String> {
    let sampling = &receipt.sampling;
    let allowed: Vec<String> = sampling.allowed_token_ids.iter().map(|&token| chat.token_text(token)).collect();
    let banned: Vec<String> = sampling.banned_sequences.iter().map(|tokens| chat.decode(tokens)).collect();
    let lists = [("a limit to the tokens", allowed), ("a ban on", banned)];
    let lists = lists.iter().filter(|(_, items)| !items.is_empty()).map(|(what, items)| format!("{what} {items:?}"));
    let least = (sampling.min_tokens > 0).then(|| format!("a length of at least {} tokens", sampling.min_tokens));
    lists.chain(least).collect()
}

/// How the end tokens differ from the model's own.
fn ends(end_tokens: &[u32], chat: &Chat) -> Vec<String> {
    let lacking = |of: &[u32], from: &[u32]| -> Vec<String> {
        of.iter().filter(|token| !from.contains(token)).map(|&token| chat.token_text(token)).collect()
    };
    let changes = [
        ("ignoring the end tokens", lacking(chat.end_tokens(), end_tokens)),
        ("the stop tokens", lacking(end_tokens, chat.end_tokens())),
    ];
    changes.iter().filter(|(_, tokens)| !tokens.is_empty()).map(|(what, tokens)| format!("{what} {tokens:?}")).collect()
}

fn cut_short(receipt: &Receipt) -> Option<&'static str> {
    match receipt.reply.as_ref().map(|reply| reply.finish) {
        Some(RecordedFinish::Complete | RecordedFinish::Calls) => None,
        Some(RecordedFinish::Limit) if receipt.token_ids.is_empty() => None,
        Some(RecordedFinish::Limit) => Some("by the token limit"),
        Some(RecordedFinish::ContextFull) => Some("by the end of the context"),
        Some(RecordedFinish::Interrupted) => Some("by its caller"),
        Some(RecordedFinish::Aborted) => Some("by its server's operator"),
        None if receipt.token_ids.last().is_some_and(|last| receipt.sampling.end_token_ids.contains(last)) => None,
        None => Some("before an end token"),
    }
}
