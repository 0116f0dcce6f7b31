//! A served model without its engine.

use std::collections::BTreeMap;
use std::sync::Arc;

use verbatim_chat::{Chat, Conversation, Rules, SamplingDefaults};
use verbatim_engine::{LoadedAdapter, Penalties};
use verbatim_program::Sampler;

use crate::{Echo, Error, Input, Job, MAX_PROMPTS, Prompt, Provenance, Result, Settings};

/// The temperature and top-p of a person's chat with a checkpoint that names no sampling. At the neutral 1 and 1, which
/// the APIs keep, models wander.
const CHAT_SAMPLING: (f32, f32) = (0.7, 0.9);

/// A served model without its engine: all that it takes to read a request and to write its reply.
#[derive(Clone)]
pub struct Profile {
    pub chat: Arc<Chat>,
    /// What clients call the model.
    pub name: String,
    pub fingerprint: String,
    /// Most tokens in a prompt and its reply together.
    pub context: usize,
    pub vocabulary: usize,
    /// These come after a request's own settings, and before the checkpoint's.
    pub sampling: SamplingDefaults,
    /// The time that templates are given in place of the present, in seconds since 1970.
    pub clock: Option<i64>,
    /// What receipts say of the model.
    pub provenance: Provenance,
    /// The one that its provenance names, where there is an engine.
    pub adapter: Option<LoadedAdapter>,
    /// The same model under each adapter that has a name. With `None`, it answers to any name.
    pub adapters: Option<BTreeMap<String, Arc<Self>>>,
}

impl Profile {
    /// A profile with no names, and with the checkpoint's own sampling.
    pub fn new(chat: Chat, context: usize, vocabulary: usize) -> Self {
        Self {
            chat: Arc::new(chat.with_context(context)),
            name: String::new(),
            fingerprint: String::new(),
            context,
            vocabulary,
            sampling: SamplingDefaults::default(),
            clock: None,
            provenance: Provenance::default(),
            adapter: None,
            adapters: None,
        }
    }

    pub fn takes_images(&self) -> bool {
        self.chat.preprocessor().is_some()
    }

    /// The profile of the adapter that a request's `model` names, or `None` if the request is for this one.
    pub fn adapter_named(&self, model: Option<&str>) -> Result<Option<&Arc<Self>>> {
        let Some((adapters, model)) = self.adapters.as_ref().zip(model) else { return Ok(None) };
        if model == self.name {
            return Ok(None);
        }
        adapters.get(model).map(Some).ok_or_else(|| Error::unknown_model(model))
    }

    pub(crate) fn for_job(self: Arc<Self>, job: &Job) -> Result<Arc<Self>> {
        Ok(self.adapter_named(job.adapter.as_deref())?.cloned().unwrap_or(self))
    }

    /// The job that answers a conversation. `field` is the request's name for the messages.
    pub fn chat_job(&self, conversation: &Conversation, settings: Settings, field: &str) -> Result<Job> {
        if conversation.messages.is_empty() {
            return Err(Error::invalid(field, "must not be empty"));
        }
        let prompt = match self.clock {
            Some(clock) => self.chat.prompt_at(conversation, clock),
            None => self.chat.prompt(conversation),
        };
        let prompt = prompt.map_err(|error| self.refusal(error, field))?;
        Ok(Job {
            prompts: vec![Prompt { tokens: prompt.tokens, images: prompt.images, ..Prompt::default() }],
            branch_points: prompt.branch_points,
            rules: prompt.rules,
            clock: prompt.clock,
            settings,
            ..Job::default()
        })
    }

    /// The job that continues each of `inputs`. With `add_special`, a text gets the tokenizer's start token. With
    /// `echo`, the reply repeats the prompts.
    pub fn text_job(
        &self,
        inputs: Vec<Input>,
        add_special: bool,
        echo: bool,
        rules: Rules,
        settings: Settings,
    ) -> Result<Job> {
        let count = inputs.len();
        if !(1..=MAX_PROMPTS).contains(&count) {
            return Err(Error::invalid("prompt", format!("lists {count} prompts, and may list 1 to {MAX_PROMPTS}")));
        }
        let prompt = |(index, input)| {
            self.prompt(input, add_special, echo, &settings).map_err(|error| error.of_prompt(index, count))
        };
        let prompts = inputs.into_iter().enumerate().map(prompt).collect::<Result<_>>()?;
        Ok(Job { prompts, rules, settings, is_completion: true, ..Job::default() })
    }

    fn prompt(&self, input: Input, add_special: bool, echo: bool, settings: &Settings) -> Result<Prompt> {
        let (tokens, text) = match input {
            Input::Tokens(tokens) => (tokens, None),
            Input::Text(text) => {
                let tokens = self.chat.encode_with(&text, add_special);
                (tokens.map_err(|error| self.refusal(error, "prompt"))?, Some(text))
            }
        };
        self.check_prompt(&tokens, settings)?;
        let echo = echo.then(|| match text {
            // Finding the offsets tokenises the text again, and only logprobs show them.
            Some(text) if !settings.score_prompt => Echo::new(text, &[]),
            Some(text) => {
                let offsets = self.chat.text_offsets(&text, &tokens);
                Echo::new(text, &offsets)
            }
            None => {
                let (text, offsets) = self.chat.decode_with_offsets(&tokens);
                Echo::new(text, &offsets)
            }
        });
        Ok(Prompt { tokens, echo, ..Prompt::default() })
    }

    /// The engine would refuse these too, but only after the job has cost a grammar, and with no index.
    pub(crate) fn check_prompt(&self, tokens: &[u32], settings: &Settings) -> Result<()> {
        if tokens.is_empty() {
            return Err(Error::invalid("prompt", "must not be empty"));
        }
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= self.vocabulary) {
            let problem = format!("has token {token}, and the model has {} tokens", self.vocabulary);
            return Err(Error::invalid("prompt", problem));
        }
        if tokens.len() + usize::from(settings.max_tokens != Some(0)) > self.context {
            return Err(Error::TooLong { prompt: tokens.len(), context: self.context, index: None });
        }
        Ok(())
    }

    /// Blames the field that the error is about, which is `text_field` unless it says otherwise.
    pub fn refusal(&self, error: verbatim_chat::Error, text_field: &str) -> Error {
        let field = match error {
            verbatim_chat::Error::TooLong { tokens } => {
                return Error::TooLong { prompt: tokens, context: self.context, index: None };
            }
            verbatim_chat::Error::Image { name: Some(name), problem } => return Error::invalid(name, problem),
            verbatim_chat::Error::ReservedArgument(_) => "chat_template_kwargs",
            verbatim_chat::Error::Format(_) => "response_format",
            verbatim_chat::Error::Tool { .. } => "tools",
            verbatim_chat::Error::ToolChoice(_) => "tool_choice",
            _ => text_field,
        };
        Error::invalid(field, error)
    }

    /// The sampler of a request's first choice, with the defaults filled in.
    pub fn sampler(&self, settings: &Settings, seed: u64) -> Sampler {
        let (own, checkpoint) = (self.sampling, self.chat.sampling_defaults());
        Sampler {
            temperature: settings.temperature.or(own.temperature).or(checkpoint.temperature).unwrap_or(1.0),
            top_k: settings.top_k.or(own.top_k).or(checkpoint.top_k).unwrap_or(0),
            top_p: settings.top_p.or(own.top_p).or(checkpoint.top_p).unwrap_or(1.0),
            min_p: settings.min_p.or(own.min_p).or(checkpoint.min_p).unwrap_or(0.0),
            seed,
            choice: 0,
        }
    }

    /// The temperature and top-p that the terminal and the page ask for, unless their user says otherwise.
    pub fn chat_sampling(&self) -> (f32, f32) {
        let SamplingDefaults { temperature, top_k, top_p, min_p, .. } = self.chat.sampling_defaults();
        let names_none = temperature.or(top_p).or(min_p).is_none() && top_k.is_none();
        let usual = if names_none { CHAT_SAMPLING } else { (temperature.unwrap_or(1.0), top_p.unwrap_or(1.0)) };
        (self.sampling.temperature.unwrap_or(usual.0), self.sampling.top_p.unwrap_or(usual.1))
    }

    /// A request's penalties, with the defaults filled in.
    pub fn penalties(&self, settings: &Settings) -> Penalties {
        let default = self.sampling.repetition_penalty.or(self.chat.sampling_defaults().repetition_penalty);
        Penalties {
            repetition: settings.repetition_penalty.or(default).unwrap_or(1.0),
            presence: settings.presence_penalty,
            frequency: settings.frequency_penalty,
        }
    }
}
