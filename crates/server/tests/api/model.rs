//! A checkpoint folder with a byte-level tokenizer, and a server whose model says what the test tells it to.

use std::path::{Path, PathBuf};
use std::sync::{Arc, RwLock};

use serde_json::{Value, json};
use tempfile::TempDir;
use verbatim_chat::Chat;
use verbatim_core::{Profile, Service};
use verbatim_engine::{Engine, scripted};
use verbatim_server::{Options, Server};

use crate::client::{Connection, Response};

pub const CHAT: &str = "/v1/chat/completions";
pub const COMPLETIONS: &str = "/v1/completions";

/// Ids below 256 are bytes. These follow, and then the added tokens.
const MERGED: [&str; 3] = ["ab", "xE", "Dy"];
const SPECIAL: [&str; 11] = [
    "<s>",
    "<|end|>",
    "<|assistant|>",
    "<|user|>",
    "<|system|>",
    "<|tool|>",
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|\"|>",
];
const NOT_SPECIAL: [&str; 4] = ["<think>", "</think>", "<tool_call>", "</tool_call>"];
pub const START: u32 = 259;
pub const END: u32 = 260;
const ASSISTANT: u32 = 261;
/// With some ids that the tokenizer lacks, as real models have.
pub const VOCABULARY: usize = 280;

fn tokenizer() -> Value {
    let is_printable = |byte: &u32| matches!(byte, 33..=126 | 161..=172 | 174..=255);
    let (printable, others): (Vec<u32>, Vec<u32>) = (0..256).partition(is_printable);
    let letters = printable.iter().zip(printable.clone()).chain(others.iter().zip(256..));
    let bytes = letters.map(|(&byte, letter)| (char::from_u32(letter).unwrap().to_string(), byte));
    let vocabulary: Value = bytes.chain(MERGED.map(str::to_owned).into_iter().zip(256..)).collect();
    let added = SPECIAL.iter().chain(&NOT_SPECIAL).zip(START..).map(|(text, id)| {
        json!({"id": id, "content": text, "special": SPECIAL.contains(text),
               "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
    });
    let byte_level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    let layout = json!([{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
    json!({
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": 16, "strategy": "LongestFirst", "stride": 0},
        "added_tokens": added.collect::<Value>(),
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "post_processor": {"type": "TemplateProcessing", "single": layout, "pair": layout,
                           "special_tokens": {"<s>": {"id": "<s>", "ids": [START], "tokens": ["<s>"]}}},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": MERGED.map(|pair| [&pair[..1], &pair[1..]])},
    })
}

pub fn templates() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/api/templates")
}

pub fn folder(template: &str) -> TempDir {
    let folder = tempfile::Builder::new().prefix("a model").tempdir().unwrap();
    let write = |name: &str, text: String| std::fs::write(folder.path().join(name), text).unwrap();
    write("tokenizer.json", tokenizer().to_string());
    write("tokenizer_config.json", json!({"bos_token": {"content": "<s>"}, "eos_token": "<|end|>"}).to_string());
    write("chat_template.jinja", template.to_owned());
    folder
}

/// From what follows the last assistant marker, or from the whole history if it has none.
type Script = Arc<dyn Fn(&[u32]) -> u32 + Send + Sync>;

pub struct Model {
    pub server: Server,
    pub service: Service,
    pub engine: Engine,
    pub chat: Arc<Chat>,
    script: Arc<RwLock<Script>>,
}

impl Model {
    /// With one of the templates in the folder beside this file.
    pub fn new(template: &str) -> Self {
        Self::with(template, 8192, &Options::default())
    }

    pub fn with(template: &str, context: usize, options: &Options) -> Self {
        let template = std::fs::read_to_string(templates().join(template).with_extension("jinja")).unwrap();
        Self::load(folder(&template).path(), &verbatim_engine::Options::for_gpu(context), options)
    }

    pub fn load(folder: &Path, engine_options: &verbatim_engine::Options, options: &Options) -> Self {
        let script: Arc<RwLock<Script>> = Arc::new(RwLock::new(Arc::new(|_| END)));
        let current = script.clone();
        let engine_options = verbatim_engine::Options { parallel: 8, ..engine_options.clone() };
        let engine = scripted::start(VOCABULARY, &engine_options, move |history| {
            let script = current.read().unwrap().clone();
            script(history.rsplit(|&token| token == ASSISTANT).next().unwrap())
        });
        let chat = || Chat::load(folder, None, VOCABULARY).unwrap();
        let profile = Profile::new(chat(), engine.facts().plan.context, VOCABULARY);
        let profile = Profile { name: "scripted".into(), fingerprint: "print".into(), ..profile };
        let service = Service::new(engine.clone(), profile).unwrap();
        let server = Server::start(service.clone(), &Options { port: 0, ..options.clone() }).unwrap();
        Self { server, service, engine, chat: Arc::new(chat()), script }
    }

    pub fn follows(&self, script: impl Fn(&[u32]) -> u32 + Send + Sync + 'static) -> &Self {
        *self.script.write().unwrap() = Arc::new(script);
        self
    }

    /// `tokens` and then the end token. They include whatever the prompt puts after the assistant marker.
    pub fn picks(&self, tokens: Vec<u32>) -> &Self {
        self.follows(move |so_far| tokens.get(so_far.len()).copied().unwrap_or(END))
    }

    pub fn says(&self, text: &str) -> &Self {
        self.picks(self.encode(text))
    }

    pub fn encode(&self, text: &str) -> Vec<u32> {
        self.chat.encode_with(text, false).unwrap()
    }

    pub fn connect(&self) -> Connection {
        Connection::open(self.server.address())
    }

    pub fn get(&self, path: &str) -> Response {
        self.connect().send(&format!("GET {path}"), &[], "").receive()
    }

    pub fn post(&self, path: &str, body: &Value) -> Response {
        self.connect().send(&format!("POST {path}"), &["Content-Type: application/json"], &body.to_string()).receive()
    }

    pub fn ok(&self, path: &str, body: &Value) -> Value {
        let response = self.post(path, body);
        assert_eq!(response.status, 200, "{}", response.body);
        response.json()
    }

    /// The error of a request that must get a 400.
    pub fn refusal(&self, path: &str, body: &Value) -> Value {
        let response = self.post(path, body);
        assert_eq!(response.status, 400, "{body} got {}", response.body);
        response.json()["error"].take()
    }

    pub fn events(&self, path: &str, body: &Value) -> Vec<Value> {
        self.post(path, &with(body, json!({"stream": true}))).events()
    }

    /// The text of the prompt that a request leads to.
    pub fn prompt(&self, path: &str, body: &Value) -> String {
        let body = with(body, json!({"return_token_ids": true, "max_tokens": 1, "max_output_tokens": 1}));
        self.chat.decode(&serde_json::from_value::<Vec<u32>>(self.ok(path, &body)["prompt_token_ids"].take()).unwrap())
    }
}

pub fn with(body: &Value, more: Value) -> Value {
    body.as_object().unwrap().clone().into_iter().chain(more.as_object().unwrap().clone()).collect()
}

/// A chat request with one question.
pub fn ask(more: Value) -> Value {
    with(&json!({"messages": [{"role": "user", "content": "hi"}]}), more)
}
