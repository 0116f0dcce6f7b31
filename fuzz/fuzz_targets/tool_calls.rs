//! A model's reply, a byte a token, in each family's syntax for reasoning and calls. The first byte sets the scene.

#![no_main]

use std::path::Path;
use std::sync::{Arc, LazyLock};

use serde_json::json;
use verbatim_chat::{Chat, Opening, Piece, Reader, Rules, Tool};

static CHATS: LazyLock<[Arc<Chat>; 8]> = LazyLock::new(|| {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    ["tagged", "bare", "xml", "gemma", "glm", "harmony", "mistral", "mistral-list"].map(|syntax| {
        let template = root.join(format!("crates/server/tests/api/templates/{syntax}.jinja"));
        Arc::new(Chat::load(&root.join("testdata/text"), Some(&template), 256).unwrap())
    })
});

static TOOL: LazyLock<Tool> = LazyLock::new(|| {
    let properties = json!({
        "s": {"type": "string"}, "n": {"type": "number"}, "b": {"type": "boolean"}, "o": {"type": "object"},
        "a": {"type": "array"}, "u": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    });
    let parameters = Some(json!({"type": "object", "properties": properties}));
    Tool { name: "f".to_owned(), description: None, parameters, strict: false }
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((&scene, reply)) = bytes.split_first() else { return };
    let [syntax, opening, ended_by_model, stops] =
        [scene & 3 | scene >> 4 & 4, scene >> 2 & 3, scene >> 4 & 1, scene >> 7].map(usize::from);
    let opening = [Opening::Answer, Opening::MayThink, Opening::Thinking][opening % 3];
    let rules = Rules { opening, tools: vec![TOOL.clone()], ..Rules::default() };
    let mut reader = Reader::new(Arc::clone(&CHATS[syntax]), &rules, &["END".to_owned()][..stops], false);
    let mut pieces = Vec::new();
    for &byte in reply {
        if !reader.is_stopped() {
            reader.push(byte.into(), &mut pieces);
        }
    }
    let summary = reader.finish(ended_by_model == 1, &mut pieces);

    let mut calls = 0;
    for piece in &pieces {
        let (Piece::Reasoning(text) | Piece::Text(text) | Piece::Call(text) | Piece::Arguments(text)) = piece;
        calls += usize::from(matches!(piece, Piece::Call(_)));
        assert!(!text.is_empty() && (calls > 0 || !matches!(piece, Piece::Arguments(_))), "{pieces:?}");
    }
    assert_eq!(calls, summary.calls);
});
