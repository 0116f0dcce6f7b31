//! Checkpoint folders with small tokenizers, and ways to drive what is read from them.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use serde_json::{Value, json};
use tempfile::TempDir;
use verbatim_chat::{Call, Chat, Conversation, Guide, Message, Tool};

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
/// Of a model whose tokenizer has no words. It has some ids that the tokenizer lacks, as real models do.
pub const VOCABULARY: usize = 280;

/// SplitMix64.
pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, count: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        ((mixed ^ (mixed >> 31)) % count as u64) as usize
    }

    pub fn pick<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.below(items.len())]
    }
}

fn added_tokens(texts: &[&str], special: &[&str], first_id: usize) -> Value {
    let token = |(text, id): (&&str, usize)| {
        json!({"id": id, "content": text, "special": special.contains(text),
               "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
    };
    texts.iter().zip(first_id..).map(token).collect()
}

fn start_token(id: usize) -> Value {
    let layout = json!([{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
    json!({"type": "TemplateProcessing", "single": layout, "pair": layout,
           "special_tokens": {"<s>": {"id": "<s>", "ids": [id], "tokens": ["<s>"]}}})
}

/// Ids below 256 are bytes. Then come `words` made-up words, which only a model can pick, and the added tokens.
pub fn byte_level(words: usize) -> Value {
    let is_printable = |byte: &u32| matches!(byte, 33..=126 | 161..=172 | 174..=255);
    let (printable, others): (Vec<u32>, Vec<u32>) = (0..256).partition(is_printable);
    let letters = printable.iter().zip(printable.clone()).chain(others.iter().zip(256..));
    let bytes = letters.map(|(&byte, letter)| (char::from_u32(letter).unwrap().to_string(), byte));
    let (mut random, mut made_up) = (Random(1), BTreeSet::new());
    while made_up.len() < words {
        let space = random.pick(&["", "Ġ"]).chars();
        let word =
            space.chain((0..2 + random.below(9)).map(|_| char::from(random.pick(b"abcdefghijklmnopqrstuvwxyz"))));
        made_up.insert(word.collect::<String>());
    }
    let level = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": false});
    json!({
        "version": "1.0",
        "added_tokens": added_tokens(&[&SPECIAL[..], &NOT_SPECIAL].concat(), &SPECIAL, 256 + words),
        "pre_tokenizer": level,
        "decoder": level,
        "post_processor": start_token(256 + words),
        "model": {"type": "BPE", "vocab": bytes.chain(made_up.into_iter().zip(256..)).collect::<Value>(), "merges": []},
    })
}

/// As Llama 2's: ids below 256 are bytes, and from 256 come `▁`, `a`, `b`, `▁a`, `▁b`, `<s>` and `<|end|>`.
pub fn sentence_piece() -> Value {
    let pieces = (0..256).map(|byte| format!("<0x{byte:02X}>")).chain(["▁", "a", "b", "▁a", "▁b"].map(str::to_owned));
    let replace = |from: &str, to: &str| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
    json!({
        "version": "1.0",
        "added_tokens": added_tokens(&SPECIAL[..2], &SPECIAL, 261),
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, replace(" ", "▁")]},
        "decoder": {"type": "Sequence", "decoders": [
            replace("▁", " "), {"type": "ByteFallback"}, {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ]},
        "post_processor": start_token(261),
        "model": {"type": "BPE", "byte_fallback": true, "vocab": pieces.zip(0..).collect::<Value>(),
                  "merges": [["▁", "a"], ["▁", "b"]]},
    })
}

/// A folder with the byte-level tokenizer, in which `files` are added or replaced. A string is written as it is.
pub fn folder(files: &[(&str, Value)]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let usual = [
        ("tokenizer.json", byte_level(0)),
        ("tokenizer_config.json", json!({"bos_token": "<s>", "eos_token": "<|end|>"})),
    ];
    for (name, contents) in usual.iter().chain(files) {
        let path = folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, contents.as_str().map_or_else(|| contents.to_string(), str::to_owned)).unwrap();
    }
    folder
}

pub fn load(files: &[(&str, Value)]) -> verbatim_chat::Result<Chat> {
    Chat::load(folder(files).path(), None, VOCABULARY)
}

/// One of the server tests' templates, which have a syntax of calls each.
pub fn template(name: &str) -> String {
    let templates = Path::new(env!("CARGO_MANIFEST_DIR")).join("../server/tests/api/templates");
    std::fs::read_to_string(templates.join(name).with_extension("jinja")).unwrap()
}

pub fn with_source(source: &str) -> Arc<Chat> {
    Arc::new(load(&[("chat_template.jinja", source.into())]).unwrap())
}

pub fn chat(name: &str) -> Arc<Chat> {
    with_source(&template(name))
}

/// With the template `name`, whose `marks` are special tokens. The first of them is the end token.
pub fn with_marks(name: &str, marks: &[&str]) -> Arc<Chat> {
    let mut tokenizer = byte_level(0);
    let special = [&["<s>"], marks].concat();
    tokenizer["added_tokens"] = added_tokens(&special, &special, 256);
    let files = [
        ("tokenizer.json", tokenizer),
        ("tokenizer_config.json", json!({"eos_token": marks[0]})),
        ("chat_template.jinja", template(name).into()),
    ];
    Arc::new(load(&files).unwrap())
}

pub fn conversation(messages: impl Into<Vec<Message>>) -> Conversation {
    Conversation { messages: messages.into(), ..Conversation::default() }
}

pub fn tool(name: &str, parameters: Value) -> Tool {
    Tool { name: name.into(), description: None, parameters: Some(parameters), strict: false }
}

/// An assistant's turn of calls, each given as its id and name.
pub fn calling(calls: &[(&str, &str)]) -> Message {
    let call = |&(id, name): &(&str, &str)| Call { id: id.into(), name: name.into(), arguments: "{}".into() };
    Message { calls: calls.iter().map(call).collect(), ..Message::assistant("") }
}

pub fn allows(mask: &Option<Arc<[u32]>>, token: u32) -> bool {
    mask.as_ref().is_none_or(|words| words.get(token as usize / 32).is_some_and(|word| word >> (token % 32) & 1 == 1))
}

/// Whether the guide lets a reply be `text` and then end.
pub fn accepts(chat: &Chat, guide: &Guide, text: &str) -> bool {
    let mut guide = guide.clone();
    for token in chat.encode_with(text, false).unwrap() {
        if !allows(&guide.allowed().unwrap(), token) {
            return false;
        }
        guide.consume(token);
    }
    allows(&guide.allowed().unwrap(), chat.end_tokens()[0])
}
