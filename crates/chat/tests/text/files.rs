//! The settings beside the weights. The expected ids are those of transformers 5.27.

use serde_json::{Value, json};
use verbatim_chat::{Chat, Conversation, Message};

use crate::support::{VOCABULARY, byte_level, conversation, folder, load, sentence_piece, template, tool};

fn refusal(files: &[(&str, Value)]) -> String {
    load(files).err().unwrap_or_else(|| panic!("{files:?} was taken")).to_string()
}

#[test]
fn tokens_that_are_listed_only_beside_the_tokenizer_exist() {
    let listed = json!({"272": {"content": "<b>", "special": true}, "271": {"content": "<a>", "lstrip": true}});
    for files in [
        vec![("tokenizer_config.json", json!({"added_tokens_decoder": listed}))],
        vec![("added_tokens.json", json!({"<b>": 272, "<a>": 271}))],
        vec![("tokenizer_config.json", json!({"pad_token": "<a>", "additional_special_tokens": ["<b>"]}))],
        vec![("special_tokens_map.json", json!({"unk_token": {"content": "<a>"}, "extra_special_tokens": ["<b>"]}))],
    ] {
        let chat = load(&files).unwrap();
        assert_eq!(chat.encode_with("x<a><b>", false).unwrap(), [120, 271, 272], "{files:?}");
        assert_eq!([chat.token_text(271), chat.token_text(272)], ["<a>", "<b>"]);
    }
    let config = [("tokenizer_config.json", json!({"added_tokens_decoder": listed}))];
    assert_eq!(load(&config).unwrap().encode_with("x <a>", false).unwrap(), [120, 271]);
    let no_room = Chat::load(folder(&config).path(), None, 272).unwrap();
    assert_eq!(no_room.encode_with("<a><b>", false).unwrap(), [271, 60, 98, 62]);
}

#[test]
fn llamas_class_decides_where_spaces_go() {
    for (settings, expected) in [
        (json!({"tokenizer_class": "PreTrainedTokenizerFast"}), [259, 261, 260]),
        (json!({"tokenizer_class": "LlamaTokenizer", "legacy": true}), [259, 261, 260]),
        (json!({"tokenizer_class": "LlamaTokenizer", "legacy": false}), [259, 261, 258]),
        (json!({"tokenizer_class": "LlamaTokenizerFast", "add_prefix_space": false}), [257, 261, 258]),
    ] {
        let chat = load(&[("tokenizer.json", sentence_piece()), ("tokenizer_config.json", settings.clone())]).unwrap();
        assert_eq!(chat.encode_with("a<s>b", false).unwrap(), expected, "{settings}");
    }
}

#[test]
fn greedy_decoding_and_suppressed_tokens_are_the_publishers_to_ask_for() {
    let settings =
        json!({"do_sample": false, "temperature": 0.7, "suppress_tokens": [9, 3, 9999], "bad_words_ids": [[5]]});
    for file in ["generation_config.json", "config.json"] {
        let chat = load(&[(file, settings.clone())]).unwrap();
        assert_eq!((chat.sampling_defaults().temperature, chat.suppressed_tokens()), (Some(0.0), &[3, 5, 9][..]));
    }
    let newer = json!({"do_sample": true, "temperature": 0.7, "num_beams": 1, "typical_p": 1.0, "max_new_tokens": 9});
    let chat = load(&[("config.json", settings), ("generation_config.json", newer)]).unwrap();
    assert_eq!((chat.sampling_defaults().temperature, chat.suppressed_tokens()), (Some(0.7), &[][..]));
}

#[test]
fn a_setting_that_would_change_results_is_refused_by_name() {
    for (file, key, value) in [
        ("generation_config.json", "num_beams", json!(4)),
        ("generation_config.json", "typical_p", json!(0.9)),
        ("generation_config.json", "no_repeat_ngram_size", json!(3)),
        ("generation_config.json", "forced_bos_token_id", json!(0)),
        ("generation_config.json", "begin_suppress_tokens", json!([1])),
        ("generation_config.json", "bad_words_ids", json!([[1, 2]])),
        ("generation_config.json", "suppress_tokens", json!("all")),
        ("generation_config.json", "do_sample", json!("no")),
        ("generation_config.json", "eos_token_id", json!("</s>")),
        ("tokenizer_config.json", "split_special_tokens", json!(true)),
        ("tokenizer_config.json", "add_prefix_space", json!(true)),
        ("tokenizer_config.json", "added_tokens_decoder", json!({"x": {}})),
    ] {
        let message = refusal(&[(file, json!({key: value, "tokenizer_class": "Qwen2Tokenizer"}))]);
        assert!(message.contains(&format!("{file}: `{key}` is {value}")), "{message}");
    }
    let (mut random_cuts, mut word_pieces) = (byte_level(0), byte_level(0));
    random_cuts["model"]["dropout"] = 0.1.into();
    word_pieces["decoder"] = json!({"type": "WordPiece", "prefix": "##", "cleanup": true});
    assert!(refusal(&[("tokenizer.json", random_cuts)]).contains("`model.dropout`"));
    assert!(refusal(&[("tokenizer.json", word_pieces)]).contains("`decoder`"));
}

#[test]
fn an_unknown_setting_of_generation_is_warned_of() {
    let settings = json!({"presence_penalty": 1.5, "use_cache": true, "_from_model_config": true, "eos_token_id": 7.0});
    let chat = load(&[("generation_config.json", settings)]).unwrap();
    assert!(matches!(chat.warnings(), [warning] if warning.ends_with(r#"unknown settings ["presence_penalty"]"#)));
    assert_eq!(chat.end_tokens(), [7, 257]);
}

#[test]
fn the_tool_use_template_is_chosen_when_there_are_tools() {
    let (default, tool_use) = (template("plain"), template("xml"));
    let listed = json!([{"name": "tool_use", "template": tool_use}, {"name": "default", "template": default}]);
    for files in [
        vec![("tokenizer_config.json", json!({"chat_template": listed}))],
        vec![("chat_template.jinja", default.into()), ("additional_chat_templates/tool_use.jinja", tool_use.into())],
    ] {
        let (chat, talk) = (load(&files).unwrap(), conversation([Message::user("hi")]));
        assert!(chat.render(&talk).unwrap().ends_with("<|user|>hi<|end|><|assistant|>"));
        let prompt = chat.render(&Conversation { tools: vec![tool("f", json!({}))], ..talk }).unwrap();
        assert!(prompt.starts_with("<|system|>[\n {\n  \"type\"") && chat.warnings().is_empty(), "{prompt}");
    }
}

#[test]
fn a_syntax_of_calls_that_cannot_be_read_is_warned_of_and_replaced() {
    let turns =
        "{{ tools }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}CALL{% endfor %}{% endfor %}";
    for call in [
        "[CALLING]{{ c.function.name }}[WITH]{{ c.function.arguments | tojson }}",
        r#"<tool_call>{{ c.function.name }}<arg>{{ c.function["arguments"] | tojson }}</tool_call>"#,
    ] {
        let chat = load(&[("chat_template.jinja", turns.replace("CALL", call).into())]).unwrap();
        assert!(matches!(chat.warnings(), [warning] if warning.contains("chat_template.jinja")), "{call}");
        let talk = Conversation { tools: vec![tool("f", json!({}))], ..conversation([Message::user("hi")]) };
        assert!(chat.render(&talk).unwrap().contains("You can call these tools"));
    }
    for known in ["plain", "tagged", "xml", "gemma", "bare", "glm"] {
        assert!(load(&[("chat_template.jinja", template(known).into())]).unwrap().warnings().is_empty(), "{known}");
    }
}

#[test]
fn a_given_template_that_shows_no_message_fails_at_once() {
    for source in ["", " \n", "chatml"] {
        let folder = folder(&[("mine.jinja", source.into())]);
        let error = Chat::load(folder.path(), Some(&folder.path().join("mine.jinja")), VOCABULARY).err().unwrap();
        assert!(error.to_string().contains("mine.jinja: the chat template is empty, or prints no message"), "{error}");
    }
}
