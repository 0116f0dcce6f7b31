//! Compiles a reply's [`Rules`] into a [`Guide`], through llguidance.

mod guide;
mod lark;
mod values;

use std::sync::Arc;

use llguidance::toktrie::{TokEnv, TokRxInfo, TokTrie, TokenizerEnv};
use llguidance::{Matcher, ParserFactory};
use serde_json::Value;

use self::guide::Answer;
pub use self::guide::Guide;
use self::lark::{ANY_TEXT, Lark, quoted, without};
use crate::dialect::CallSyntax;
use crate::tokenizer::Tokenizer;
use crate::{Chat, Error, Format, Result, Rules, Tool, ToolChoice};

/// The tokens as grammars see them.
pub(crate) struct Vocabulary {
    tokenizer: Arc<Tokenizer>,
    trie: TokTrie,
    all_but_end: Arc<[u32]>,
    line_breaks: Vec<u32>,
    /// What opens reasoning. Empty unless the template has reasoning, and the marker begins with a token of its own.
    opening: Vec<u32>,
    reasoning_close: &'static str,
    /// What ends reasoning when its budget is spent. Never empty.
    closing: Vec<u32>,
}

impl TokenizerEnv for Vocabulary {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    /// The tokenizer's own cut where it spells exactly these bytes, which it may not for a fragment.
    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        let spells = |tokens: &Vec<u32>| tokens.iter().flat_map(|&token| self.trie.token(token)).eq(bytes);
        let own = std::str::from_utf8(bytes).ok().and_then(|text| self.tokenizer.encode(text, false).ok());
        own.filter(spells).unwrap_or_else(|| self.trie.greedy_tokenize(bytes))
    }
}

/// Built on first use: it takes a moment, and many servers never see a grammar.
pub(crate) struct Compiler {
    vocabulary: Arc<Vocabulary>,
    factory: ParserFactory,
}

impl Compiler {
    fn new(chat: &Chat) -> Result<Self> {
        let tokenizer = chat.tokenizer.clone().ok_or(Error::NoTokenizer)?;
        let (size, end_tokens) = (tokenizer.vocabulary() as u32, chat.end_tokens());
        let &first_end = end_tokens.first().ok_or(Error::Format("the model names no end token".into()))?;
        let word = |token: u32| match chat.is_visible(token) && !end_tokens.contains(&token) {
            true => tokenizer.bytes(token).to_vec(),
            false => [&[TokTrie::SPECIAL_TOKEN_MARKER], tokenizer.bytes(token)].concat(),
        };
        let words: Vec<Vec<u8>> = (0..size).map(word).collect();
        let mut all_but_end = vec![u32::MAX; words.len().div_ceil(32)];
        end_tokens.iter().for_each(|&token| all_but_end[token as usize / 32] &= !(1 << (token % 32)));
        let mut vocabulary = Vocabulary {
            trie: TokTrie::from(&TokRxInfo::new(size, first_end), &words).with_eos_tokens(end_tokens),
            all_but_end: all_but_end.into(),
            line_breaks: (0..size).filter(|&token| matches!(tokenizer.bytes(token), b"\n" | b"\n\n")).collect(),
            opening: Vec::new(),
            reasoning_close: chat.dialect.reasoning.close,
            closing: Vec::new(),
            tokenizer,
        };
        let opener = vocabulary.tokenizer.id(chat.dialect.reasoning_opener());
        let opening = vocabulary.tokenize(chat.dialect.reasoning.open);
        if chat.dialect.reasons && opening.first() == opener.as_ref() {
            vocabulary.opening = opening;
        }
        vocabulary.closing = vocabulary.tokenize(&format!("\n{}", vocabulary.reasoning_close));
        if vocabulary.closing.is_empty() {
            return Err(Error::Format("the tokenizer cannot spell ASCII text".into()));
        }
        let vocabulary = Arc::new(vocabulary);
        let environment: TokEnv = vocabulary.clone();
        let mut factory = ParserFactory::new_simple(&environment).map_err(|error| Error::Format(error.to_string()))?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self { vocabulary, factory })
    }

    /// Also computes the first mask, which is where a grammar that matches nothing shows.
    fn compile(&self, build: impl FnOnce(&mut Lark) -> Result<String, String>) -> Result<Matcher, String> {
        let mut lark = Lark::default();
        let start = build(&mut lark)?;
        let mut matcher = Matcher::new(self.factory.create_parser(lark.finish(&start)));
        matcher.compute_mask_or_eos().map_err(|error| error.to_string().trim().to_owned())?;
        Ok(matcher)
    }

    fn answer(&self, syntax: CallSyntax, rules: &Rules) -> Result<Answer> {
        let whole = |matcher| Answer { matcher, trigger: None };
        let is_free = rules.tool_choice == ToolChoice::Auto && rules.format.is_none();
        if rules.tools.is_empty() || rules.tool_choice == ToolChoice::None {
            return match &rules.format {
                Some(format) => self.format(format).map(whole),
                None => self.compile(|lark| Ok(lark.terminal(&no_call(syntax)))).map(whole).map_err(Error::ToolChoice),
            };
        }
        let trigger = syntax.markers().filter(|_| is_free).map(|markers| markers.open);
        Ok(Answer { matcher: self.calls(syntax, rules, trigger.is_some())?, trigger })
    }

    fn format(&self, format: &Format) -> Result<Matcher> {
        self.compile(|lark| Ok(lark.format(format))).map_err(|problem| match format {
            Format::JsonSchema(schema) => Error::Format(located(problem, schema)),
            _ => Error::Format(problem),
        })
    }

    /// A tool that is not strict follows its schema when a call is forced and the schema can be enforced.
    fn calls(&self, syntax: CallSyntax, rules: &Rules, after_marker: bool) -> Result<Matcher> {
        let is_forced = rules.tool_choice != ToolChoice::Auto;
        let is_offered = |tool: &&Tool| !matches!(&rules.tool_choice, ToolChoice::Named(name) if *name != tool.name);
        let mut tools: Vec<(&Tool, bool)> =
            rules.tools.iter().filter(is_offered).map(|tool| (tool, tool.strict || is_forced)).collect();
        let compile = |tools: &[(&Tool, bool)]| self.compile(|lark| reply(lark, syntax, rules, tools, after_marker));
        if let Ok(matcher) = compile(&tools) {
            return Ok(matcher);
        }
        rules.format.as_ref().filter(|_| !is_forced).map(|format| self.format(format)).transpose()?;
        for (tool, checked) in tools.iter_mut().filter(|(_, checked)| *checked) {
            match self.compile(|lark| lark.call(syntax, tool, true)) {
                Err(problem) if tool.strict => {
                    let problem = located(problem, tool.parameters.as_ref().unwrap_or(&Value::Null));
                    return Err(Error::Tool { name: tool.name.clone(), problem });
                }
                outcome => *checked = outcome.is_ok(),
            }
        }
        let strict_only = || tools.iter().map(|&(tool, _)| (tool, tool.strict)).collect::<Vec<_>>();
        compile(&tools).or_else(|_| compile(&strict_only())).map_err(Error::ToolChoice)
    }
}

/// The start rule of a reply that has calls, or may have.
fn reply(
    lark: &mut Lark,
    syntax: CallSyntax,
    rules: &Rules,
    tools: &[(&Tool, bool)],
    after_marker: bool,
) -> Result<String, String> {
    let calls: Result<Vec<_>, _> = tools.iter().map(|&(tool, checked)| lark.call(syntax, tool, checked)).collect();
    let single = rules.single_call || matches!(rules.tool_choice, ToolChoice::Named(_));
    let calls = lark.calls_after_marker(syntax, &calls?, single);
    if after_marker {
        return Ok(calls);
    }
    let calls = format!("{} {calls}", syntax.markers().map(|markers| quoted(markers.open)).unwrap_or_default());
    Ok(match &rules.format {
        _ if rules.tool_choice != ToolChoice::Auto => calls,
        Some(format) => format!("{calls} | {}", lark.format(format)),
        None => format!("{calls} | {}", lark.terminal(r"/\s*([^{\s](?s:.*))?/")),
    })
}

/// Any text with no call in it.
fn no_call(syntax: CallSyntax) -> String {
    match syntax.markers() {
        Some(markers) => without(ANY_TEXT, markers.open),
        None => format!(r#"{ANY_TEXT} & ~/\s*\{{\s*"name"(?s:.*)/"#),
    }
}

/// Adds to a message the path of the first keyword of `schema` that it quotes.
fn located(problem: String, schema: &Value) -> String {
    fn find(problem: &str, schema: &Value, path: &str) -> Option<String> {
        match schema {
            Value::Object(fields) => fields.iter().find_map(|(key, value)| {
                let path = format!("{path}/{key}");
                if problem.contains(&quoted(key)) { Some(path) } else { find(problem, value, &path) }
            }),
            Value::Array(items) => {
                items.iter().enumerate().find_map(|(index, item)| find(problem, item, &format!("{path}/{index}")))
            }
            _ => None,
        }
    }
    let problem = problem.lines().next().unwrap_or_default();
    find(problem, schema, "#").map_or_else(|| problem.to_owned(), |path| format!("{problem} (at {path})"))
}

impl Chat {
    /// What enforces `rules`, or `None` if they leave the reply free. This compiles, so keep it off busy threads.
    pub fn guide(&self, rules: &Rules) -> Result<Option<Guide>> {
        if !rules.is_binding() {
            return Ok(None);
        }
        let compiler = self.compiler.get_or_init(|| Compiler::new(self)).as_ref().map_err(Error::clone)?;
        let answer = rules.binds_answer().then(|| compiler.answer(self.dialect.calls, rules)).transpose()?;
        Ok(Some(Guide::new(compiler.vocabulary.clone(), rules.opening, rules.budget(), answer)))
    }
}
