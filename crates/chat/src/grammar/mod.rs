//! Compiles a reply's [`Rules`] into a [`Guide`], through llguidance.
//!
//! A schema is first tried as it is. If that fails it is [rewritten](rewrite), and if that fails too, the keywords at
//! fault are [found](prune): they are named in the refusal, or left out where the schema need not hold. For the call
//! syntaxes that are not JSON it is always rewritten, since [`values`] knows each keyword in one spelling only.

mod combined;
mod fault;
mod guide;
mod lark;
mod limits;
mod messages;
mod parser;
mod prune;
mod rewrite;
mod values;
mod vocabulary;

use std::sync::Arc;

use llguidance::api::GrammarInit;
use llguidance::toktrie::{InferenceCapabilities, TokEnv};
use llguidance::{Logger, ParserFactory};
use serde_json::Value;

use self::fault::{Fault, TOO_LARGE, in_plain_words, with_line_and_column};
pub use self::guide::Guide;
use self::guide::{Answer, FreeText, Trigger};
use self::lark::{ANY_TEXT, Lark, arguments_schema, quoted, without};
use self::limits::Size;
use self::parser::Parser;
use self::prune::{prune, relax};
use self::rewrite::rewritten;
use self::vocabulary::Vocabulary;
use crate::dialect::CallSyntax;
use crate::{Chat, Edition, Error, Format, Opening, Result, Rules, Tool, ToolChoice};

/// llguidance recurses once for each link in a chain of references or rules, and the limits allow tens of thousands.
/// Only the pages that are reached take memory.
const COMPILER_STACK_BYTES: usize = 256 << 20;
/// How many keywords that a call syntax cannot spell are left out of one schema before the whole schema is.
const MAX_RELAXED_KEYWORDS: usize = 64;
/// A reply of the first edition may owe its masks to work that rejected drafts paid for, so its replay is given more.
const FIRST_EDITION_FUEL_FACTOR: u64 = 16;

impl Chat {
    /// What enforces `rules`, or `None` if they leave the reply free. This compiles, so keep it off busy threads.
    pub fn guide(&self, rules: &Rules) -> Result<Option<Guide>> {
        if !rules.is_binding() {
            return Ok(None);
        }
        let compiler = self.compiler.get_or_init(|| Compiler::new(self)).as_ref().map_err(Error::clone)?;
        let syntax = match (self.dialect.calls, rules.edition) {
            (CallSyntax::Glm | CallSyntax::Mistral | CallSyntax::MistralList | CallSyntax::Harmony, Edition::First) => {
                CallSyntax::TaggedJson
            }
            (syntax, _) => syntax,
        };
        let job = Job { factory: &compiler.factory, syntax, rules };
        let binds_answer = match (syntax, rules.opening) {
            // The prompt ends inside the answer, which only a format or a forced call can bind.
            (CallSyntax::Harmony, Opening::Answer) => rules.format.is_some() || rules.must_call(),
            // Only the grammar of headers can tell where reasoning begins.
            (CallSyntax::Harmony, _) => true,
            _ => rules.binds_answer(),
        };
        let answer = binds_answer.then(|| on_a_deep_stack(|| job.answer())).transpose()?;
        Ok(Some(Guide::new(compiler.vocabulary.clone(), rules.opening, rules.budget(), answer)))
    }
}

fn on_a_deep_stack<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().name("grammar compiler".into()).stack_size(COMPILER_STACK_BYTES);
        let running = thread.spawn_scoped(scope, work);
        let running = running.map_err(|error| Error::Format(format!("the compiler cannot start: {error}")))?;
        running.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// Built on first use: it takes a moment, and many servers never see a grammar. Requests leave nothing in it.
pub(crate) struct Compiler {
    vocabulary: Arc<Vocabulary>,
    factory: ParserFactory,
}

impl Compiler {
    fn new(chat: &Chat) -> Result<Self> {
        let vocabulary = Arc::new(Vocabulary::new(chat)?);
        let environment: TokEnv = vocabulary.clone();
        let mut factory = ParserFactory::new_simple(&environment).map_err(|error| Error::Format(error.to_string()))?;
        factory.limits_mut().verbose_errors = false;
        Ok(Self { vocabulary, factory })
    }
}

/// A tool that may be called.
struct Offer<'a> {
    tool: &'a Tool,
    /// What its arguments must follow. `None` allows any object.
    schema: Option<Value>,
}

/// Whether a schema that cannot be enforced whole is refused, or enforced as far as it can be.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Rigour {
    Whole,
    InPart,
}

/// The compiling of one request's rules.
struct Job<'a> {
    factory: &'a ParserFactory,
    syntax: CallSyntax,
    rules: &'a Rules,
}

impl Job<'_> {
    fn is_first_edition(&self) -> bool {
        self.rules.edition == Edition::First
    }

    /// Whether arguments are in a syntax that is not JSON, and their schemas are to be rewritten for it.
    fn respells_calls(&self) -> bool {
        matches!(self.syntax, CallSyntax::Xml | CallSyntax::Gemma | CallSyntax::Glm) && !self.is_first_edition()
    }

    fn answer(&self) -> Result<Answer> {
        let rules = self.rules;
        let may_call = !rules.tools.is_empty() && rules.tool_choice != ToolChoice::None;
        let format = rules.format.as_ref().filter(|_| !may_call || rules.tool_choice == ToolChoice::Auto);
        let mut size = Size::default();
        if let Some(format) = format.filter(|_| !self.is_first_edition()) {
            size.add_format(format).map_err(format_error)?;
        }
        if self.syntax == CallSyntax::Harmony {
            let offers = if may_call { self.offers(size)? } else { Vec::new() };
            let is_past_headers = rules.opening == Opening::Answer && format.is_some();
            let free = if is_past_headers { FreeText::None } else { FreeText::Bodies { answer: format.is_none() } };
            return Ok(Answer { parser: self.calls(offers, format.cloned(), false)?, free });
        }
        if !may_call {
            let parser = match format {
                Some(format) => self.format(format)?.1,
                None => self.compile(|lark| Ok(lark.terminal(&no_call(self.syntax)))).map_err(choice_error)?,
            };
            return Ok(Answer { parser, free: FreeText::None });
        }
        let is_free = rules.tool_choice == ToolChoice::Auto && format.is_none();
        let lead = self.syntax.unmarked_lead().filter(|_| !self.is_first_edition());
        let trigger = self.syntax.markers().filter(|_| is_free).map(|markers| Trigger { marker: markers.open, lead });
        let parser = self.calls(self.offers(size)?, format.cloned(), trigger.is_some())?;
        Ok(Answer { parser, free: trigger.map_or(FreeText::None, FreeText::Until) })
    }

    /// Also computes the first mask, which is where a grammar that matches nothing shows.
    fn compile(&self, build: impl FnOnce(&mut Lark) -> Result<String, Fault>) -> Result<Parser, Fault> {
        let mut lark = Lark::new(self.rules.edition);
        let start = build(&mut lark)?;
        let explain = if lark.holds_foreign_lark() { with_line_and_column } else { in_plain_words };
        let mut limits = self.factory.limits().clone();
        if self.is_first_edition() {
            limits.step_lexer_fuel *= FIRST_EDITION_FUEL_FACTOR;
        }
        let (grammar, silent) = (GrammarInit::Serialized(lark.finish(&start)), Logger::new(0, 0));
        let parser =
            self.factory.create_parser_from_init_ext(grammar, silent, InferenceCapabilities::default(), limits);
        let parser = parser.map_err(|error| explain(&error.to_string()))?;
        if self.is_first_edition() {
            return Ok(Parser::new(parser, usize::MAX)?);
        }
        limits::check_first_row(parser.parser.stats().all_items, parser.limits.max_items_in_row)?;
        let max_row_items = limits::max_row_items(parser.parser.grammar())?;
        Ok(Parser::new(parser, max_row_items)?)
    }

    /// The format as it can be enforced, and its parser.
    fn format(&self, format: &Format) -> Result<(Format, Parser)> {
        let Format::JsonSchema(schema) = format else {
            return Ok((format.clone(), self.compile(|lark| Ok(lark.format(format))).map_err(format_error)?));
        };
        let compile = |schema: &Value| self.compile(|lark| Ok(lark.json(schema, true)));
        let (schema, parser) = self.fit(schema, Rigour::Whole, false, compile).map_err(format_error)?;
        Ok((Format::JsonSchema(schema), parser))
    }

    /// A tool that is not strict follows its schema when a call is forced, if the strict ones leave room in the limits.
    fn offers(&self, mut size: Size) -> Result<Vec<Offer<'_>>> {
        let choice = &self.rules.tool_choice;
        let is_offered = |tool: &&Tool| !matches!(choice, ToolChoice::Named(name) if *name != tool.name);
        let mut offers: Vec<Offer> =
            self.rules.tools.iter().filter(is_offered).map(|tool| Offer { tool, schema: None }).collect();
        if !self.is_first_edition() {
            limits::check_tool_count(offers.len()).map_err(choice_error)?;
        }
        let (strict, others): (Vec<_>, Vec<_>) = offers.iter_mut().partition(|offer| offer.tool.strict);
        for offer in strict.into_iter().chain(others.into_iter().filter(|_| *choice != ToolChoice::Auto)) {
            let counted = self.counted(arguments_schema(offer.tool), &mut size);
            offer.schema = match counted {
                Err(fault) if offer.tool.strict => return Err(tool_error(offer.tool, fault)),
                counted => counted.ok(),
            };
        }
        Ok(offers)
    }

    /// A tool's schema as it is first tried, once it has been added to `size`.
    fn counted(&self, mut schema: Value, size: &mut Size) -> Result<Value, Fault> {
        if self.respells_calls() {
            Size::default().add_schema(&schema)?;
            schema = rewritten(&schema, true);
        }
        if !self.is_first_edition() {
            size.add_schema(&schema)?;
        }
        Ok(schema)
    }

    fn calls(&self, mut offers: Vec<Offer>, format: Option<Format>, after_marker: bool) -> Result<Parser> {
        let compile = |offers: &[Offer], format: Option<&Format>| {
            self.compile(|lark| self.reply(lark, offers, format, after_marker))
        };
        if let Ok(parser) = compile(&offers, format.as_ref()) {
            return Ok(parser);
        }
        let format = format.map(|format| self.format(&format)).transpose()?.map(|(format, _)| format);
        for Offer { tool, schema } in &mut offers {
            let Some(written) = schema.take().map(|_| arguments_schema(tool)) else { continue };
            let rigour = if tool.strict { Rigour::Whole } else { Rigour::InPart };
            let alone = |schema: &Value| self.compile(|lark| lark.call(self.syntax, &tool.name, Some(schema)));
            match self.fit(&written, rigour, self.respells_calls(), alone) {
                Ok((fitted, _)) => *schema = Some(fitted),
                Err(fault) if tool.strict => return Err(tool_error(tool, fault)),
                Err(_) => {}
            }
        }
        if let Ok(parser) = compile(&offers, format.as_ref()) {
            return Ok(parser);
        }
        for offer in offers.iter_mut().filter(|offer| !offer.tool.strict) {
            offer.schema = None;
        }
        compile(&offers, format.as_ref()).map_err(choice_error)
    }

    /// The nearest thing to `written` that `compile` takes, and its parser.
    fn fit(
        &self,
        written: &Value,
        rigour: Rigour,
        spelled: bool,
        compile: impl Fn(&Value) -> Result<Parser, Fault>,
    ) -> Result<(Value, Parser), Fault> {
        let as_written = (!spelled).then(|| compile(written));
        if let Some(outcome) = as_written.filter(|outcome| outcome.is_ok() || self.is_first_edition()) {
            return outcome.map(|parser| (written.clone(), parser));
        }
        let mut schema = rewritten(written, spelled);
        Size::default().add_schema(&schema)?;
        let fault = match compile(&schema) {
            Ok(parser) => return Ok((schema, parser)),
            Err(fault) if fault.place.is_none() && fault.reason == TOO_LARGE => return Err(fault),
            Err(fault) => fault,
        };
        let mut faults = prune(&mut schema);
        if rigour == Rigour::Whole {
            faults.insert(if fault.place.is_some() { 0 } else { faults.len() }, fault.clone());
            return Err(faults.into_iter().find_map(|fault| fault.placed_in(written)).unwrap_or(fault));
        }
        for _ in 0..MAX_RELAXED_KEYWORDS {
            match compile(&schema) {
                Ok(parser) => return Ok((schema, parser)),
                Err(Fault { place: Some(place), .. }) if relax(&mut schema, &place) => {}
                Err(_) => break,
            }
        }
        Err(fault)
    }

    /// The start rule of a reply that has calls, or may have.
    fn reply(
        &self,
        lark: &mut Lark,
        offers: &[Offer],
        format: Option<&Format>,
        after_marker: bool,
    ) -> Result<String, Fault> {
        let (syntax, rules) = (self.syntax, self.rules);
        let call = |offer: &Offer| lark.call(syntax, &offer.tool.name, offer.schema.as_ref());
        let calls: Vec<String> = offers.iter().map(call).collect::<Result<_, _>>()?;
        if syntax == CallSyntax::Harmony {
            return Ok(lark.messages(rules, &calls, format));
        }
        let single = rules.single_call || matches!(rules.tool_choice, ToolChoice::Named(_));
        let calls = lark.calls_after_marker(syntax, &calls, single);
        if after_marker {
            return Ok(calls);
        }
        let calls = format!("{} {calls}", syntax.markers().map(|markers| quoted(markers.open)).unwrap_or_default());
        Ok(match format {
            _ if rules.tool_choice != ToolChoice::Auto => calls,
            Some(format) => format!("{calls} | {}", lark.format(format)),
            None => format!("{calls} | {}", lark.terminal(r"/\s*([^{\s](?s:.*))?/")),
        })
    }
}

fn format_error(fault: Fault) -> Error {
    Error::Format(fault.to_string())
}

fn tool_error(tool: &Tool, fault: Fault) -> Error {
    Error::Tool { name: tool.name.clone(), problem: fault.to_string() }
}

fn choice_error(fault: Fault) -> Error {
    Error::ToolChoice(format!("the tools cannot be enforced together: {fault}"))
}

/// Any text with no call in it.
fn no_call(syntax: CallSyntax) -> String {
    match syntax.markers() {
        Some(markers) => without(ANY_TEXT, markers.open),
        None => format!(r#"{ANY_TEXT} & ~/\s*\{{\s*"name"(?s:.*)/"#),
    }
}
