//! Files as people really save them.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::support::{Server, assert_mentions, copy_folder, testdata, tiny_model, verbatim};

const TEXT_FILES: [&str; 6] = [
    "config.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
];

fn chat_model(folder: &Path) -> String {
    copy_folder(testdata().join("text").to_str().unwrap(), folder);
    copy_folder(&tiny_model("llama"), folder)
}

#[test]
fn marks_line_ends_key_order_strays_and_spaces_change_no_reply() {
    let scratch = tempfile::tempdir().unwrap();
    let (plain, edited) = (scratch.path().join("plain"), scratch.path().join("My Models/llama (é)"));
    let models = [chat_model(&plain), chat_model(&edited)];
    for name in TEXT_FILES {
        let mut text = fs::read_to_string(edited.join(name)).unwrap();
        if let Ok(mut json) = serde_json::from_str::<Value>(&text) {
            json.sort_all_objects();
            let reversed: Value = json.as_object().unwrap().clone().into_iter().rev().collect();
            text = format!("{reversed:#}\n");
        }
        fs::write(edited.join(name), format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap();
    }
    for stray in [".DS_Store", "._model.safetensors", "._config.json", "config.json.bak", "notes.json", "Thumbs.db"] {
        fs::write(edited.join(stray), [0, 5, 22, 7]).unwrap();
    }
    let request = json!({
        "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8, "seed": 1, "logprobs": true,
        "return_token_ids": true,
    });
    let [plain, edited] = models.map(|model| Server::start(&[&model]).post("/v1/chat/completions", &request));
    for field in ["prompt_token_ids", "choices", "system_fingerprint"] {
        assert!(!plain[field].is_null());
        assert_eq!(plain[field], edited[field], "{field}");
    }
}

#[test]
fn utf_16_is_refused_by_name() {
    let scratch = tempfile::tempdir().unwrap();
    let model = chat_model(scratch.path());
    let in_utf_16 = |name: &str, text: &str, arguments: &[&str]| {
        let bytes: Vec<u8> = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        fs::write(scratch.path().join(name), bytes).unwrap();
        let message = verbatim(1, arguments);
        assert_mentions(&message, name);
        assert_mentions(&message, "UTF-8");
        fs::write(scratch.path().join(name), text).unwrap();
    };
    // The index is read in UTF-16 too.
    for name in TEXT_FILES.into_iter().filter(|name| !name.contains("index")) {
        let text = fs::read_to_string(scratch.path().join(name)).unwrap();
        in_utf_16(name, &text, &["run", &model, "--prompt", "Hello", "--backend", "cpu"]);
    }
    in_utf_16("keys.txt", "key", &["serve", &model, "--port", "0", "--api-key-file", &format!("{model}/keys.txt")]);
    in_utf_16("receipt.json", "{}", &["replay", &format!("{model}/receipt.json")]);
}
