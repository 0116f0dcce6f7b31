//! Files as people really save them.

use std::fs;
use std::os::unix::fs::symlink;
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

pub fn chat_model(folder: &Path) -> String {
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
    assert_same_reply(models);
}

#[track_caller]
fn assert_same_reply(models: [String; 2]) {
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
fn utf_16_changes_no_reply() {
    let scratch = tempfile::tempdir().unwrap();
    let models = ["plain", "wide"].map(|name| chat_model(&scratch.path().join(name)));
    for (name, to_bytes) in TEXT_FILES.into_iter().zip([u16::to_le_bytes, u16::to_be_bytes].into_iter().cycle()) {
        let path = Path::new(&models[1]).join(name);
        let text = format!("\u{feff}{}", fs::read_to_string(&path).unwrap());
        fs::write(path, text.encode_utf16().flat_map(to_bytes).collect::<Vec<_>>()).unwrap();
    }
    assert_same_reply(models);
}

#[test]
fn pythons_bare_infinity_is_served_in_every_settings_file() {
    let scratch = tempfile::tempdir().unwrap();
    let models = [("quoted", r#"{"__float__": "Infinity"}"#), ("bare", "Infinity")].map(|(name, infinity)| {
        let model = chat_model(&scratch.path().join(name));
        for file in ["config.json", "generation_config.json", "tokenizer_config.json", "model.safetensors.index.json"] {
            let path = Path::new(&model).join(file);
            let text = fs::read_to_string(&path).unwrap();
            fs::write(path, text.replacen('{', &format!(r#"{{"_limit": [0.0, {infinity}], "#), 1)).unwrap();
        }
        model
    });
    assert_same_reply(models);
}

#[test]
fn a_file_that_cannot_be_read_is_named_and_never_taken_for_absent() {
    for name in TEXT_FILES.into_iter().chain(["additional_chat_templates/tool_use.jinja"]) {
        let scratch = tempfile::tempdir().unwrap();
        let (model, path) = (chat_model(scratch.path()), scratch.path().join(name));
        let assert_refused = |cause: &str| {
            let message = verbatim(1, &["run", &model, "--prompt", "Hello", "--backend", "cpu"]);
            assert_mentions(&message, &format!("{name}: {cause}"));
        };
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, b"{\"caf\xe9\": 1}").unwrap();
        assert_refused("it is not UTF-8");
        fs::remove_file(&path).unwrap();
        symlink("../blobs/deleted", &path).unwrap();
        assert_refused("it is a link to ../blobs/deleted, which does not exist");
    }
}
