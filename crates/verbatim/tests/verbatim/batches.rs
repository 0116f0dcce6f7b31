//! `verbatim batch`.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;
use std::{fs, thread};

use serde_json::{Value, json};

use crate::support::{COMPLETIONS, Server, assert_mentions, command, essence, rollout, tiny_model, verbatim};

struct Files {
    input: String,
    output: String,
    model: String,
    _scratch: tempfile::TempDir,
}

impl Files {
    fn new(lines: impl IntoIterator<Item = String>) -> Self {
        let scratch = tempfile::tempdir().unwrap();
        let [input, output] = ["in.jsonl", "out.jsonl"].map(|name| scratch.path().join(name).display().to_string());
        fs::write(&input, Vec::from_iter(lines).join("\r\n")).unwrap();
        Self { input, output, model: tiny_model("llama"), _scratch: scratch }
    }

    fn arguments(&self) -> Vec<&str> {
        vec!["batch", &self.model, "--backend", "cpu", "--input", &self.input, "--output", &self.output]
    }

    /// By their lines in the input, none of which may come twice.
    fn results(&self) -> BTreeMap<u64, Value> {
        let mut results = BTreeMap::new();
        for line in fs::read_to_string(&self.output).unwrap().lines() {
            let result: Value = serde_json::from_str(line).unwrap();
            assert!(results.insert(result["verbatim"]["line"].as_u64().unwrap(), result).is_none());
        }
        results
    }
}

fn line(id: impl ToString, body: Value) -> String {
    json!({"custom_id": id.to_string(), "method": "POST", "url": COMPLETIONS, "body": body}).to_string()
}

#[test]
fn each_line_gets_the_servers_reply_or_an_error_of_its_own() {
    let good = rollout(1, json!({"receipt": true}));
    let files = Files::new([
        format!("\u{feff}{}", line("good", good.clone())),
        String::new(),
        "{\"custom_id\": ".to_owned(),
        line("good", good.clone()),
        line("cold", rollout(1, json!({"temperature": -1}))),
        line("lost", good.clone()).replace(COMPLETIONS, "/v1/embeddings"),
    ]);
    verbatim(0, &files.arguments());
    let results = files.results();
    let served = Server::start(&[&files.model]).post(COMPLETIONS, &good);
    assert_eq!(essence(&results[&1]["response"]["body"]), essence(&served));
    crate::receipts::replay(0, &results[&1], &[]);
    for (line, cause) in [(3, "no JSON"), (4, "same custom_id"), (5, "temperature"), (6, "url")] {
        assert_mentions(results[&line]["error"]["message"].as_str().unwrap(), cause);
    }
    assert_eq!((results.len(), &results[&5]["response"]["status_code"]), (5, &json!(400)));
}

#[test]
fn after_a_kill_it_goes_on_with_no_line_lost_or_doubled() {
    let files = Files::new((0..400).map(|seed| line(seed, rollout(seed, json!({"max_tokens": 60})))));
    let size = || Path::new(&files.output).metadata().map_or(0, |file| file.len());
    for _ in 0..2 {
        let (before, mut run) = (size(), command(&files.arguments()).stderr(Stdio::null()).spawn().unwrap());
        while size() < before + 20_000 && run.try_wait().unwrap().is_none() {
            thread::sleep(Duration::from_millis(1));
        }
        run.kill().unwrap();
        assert_eq!(run.wait().unwrap().code(), None, "it ended before it was killed");
        // As if the kill had come during a write.
        fs::File::options().write(true).open(&files.output).unwrap().set_len(size() - 100).unwrap();
    }
    let other_weights = [&files.arguments()[..], &["--bits", "4"]].concat();
    assert_mentions(&verbatim(1, &other_weights), "was begun by");
    verbatim(0, &files.arguments());
    let replies =
        || files.results().into_values().map(|result| essence(&result["response"]["body"])).collect::<Vec<_>>();
    let resumed = replies();
    fs::remove_file(&files.output).unwrap();
    verbatim(0, &files.arguments());
    assert!(resumed.len() == 400 && resumed == replies());
}

#[test]
fn a_file_that_is_not_its_output_is_left_as_it_is() {
    let files = Files::new([line("a", rollout(1, json!({})))]);
    verbatim(0, &files.arguments());
    let own = fs::read_to_string(&files.output).unwrap();
    fs::write(&files.input, line("a", rollout(2, json!({})))).unwrap();
    let openai = r#"{"id":"batch_req_1","custom_id":"a"}"#;
    for (text, cause) in [("notes", "not the output"), (openai, "not the output"), (&own, "another input")] {
        fs::write(&files.output, text).unwrap();
        assert_mentions(&verbatim(1, &files.arguments()), cause);
        assert_eq!(fs::read_to_string(&files.output).unwrap(), text);
    }
}

#[test]
fn an_input_in_utf_16_is_refused_by_name() {
    let files = Files::new([]);
    let text = format!("\u{feff}{}\r\n", line("a", rollout(1, json!({}))));
    fs::write(&files.input, Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes))).unwrap();
    assert_mentions(&verbatim(1, &files.arguments()), "UTF-16");
    assert!(!Path::new(&files.output).exists());
}

/// The cache has room for only a few of the prompts, which come round in turn.
#[test]
fn lines_are_ordered_to_share_their_beginnings() {
    let prompt = |index: u64| [vec![3 + index % 40; 260], vec![index]].concat();
    let files = Files::new((0..240).map(|index| line(index, json!({"prompt": prompt(index), "max_tokens": 1}))));
    verbatim(0, &[&files.arguments()[..], &["--parallel", "1", "--prompt-cache-gib", "0.001"]].concat());
    let cached = |result: &Value| result["response"]["body"]["usage"]["prompt_tokens_details"]["cached_tokens"] != 0;
    let hits = files.results().values().filter(|result| cached(result)).count();
    assert!(hits >= 190, "{hits} of a possible 200");
}
