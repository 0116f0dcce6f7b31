//! A constrained reply, or its failure, depends on the request alone.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::receipts::replay;
use crate::support::{Server, assert_mentions, text_model};

const WORDS: u64 = 3000;
const MAX_TOKENS: usize = 40;
const PAGE: u64 = 64;
/// It leaves the model of [`wordy_model`] some twenty pages.
const TIGHT_MEMORY_GIB: &str = "0.002";

/// SplitMix64's output function.
fn hash(seed: u64) -> u64 {
    let mixed = seed.wrapping_add(1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    let mixed = (mixed ^ (mixed >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    mixed ^ (mixed >> 31)
}

fn edit_json(path: &Path, edit: impl FnOnce(&mut Value)) {
    let mut value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    edit(&mut value);
    fs::write(path, value.to_string()).unwrap();
}

/// The tiny Llama with made-up words after its bytes, since a mask's work grows with the vocabulary. Its weights no
/// longer fit, so it takes random ones.
fn wordy_model(folder: &Path) -> String {
    let model = text_model(folder);
    edit_json(&folder.join("config.json"), |config| config["vocab_size"] = (256 + WORDS).into());
    edit_json(&folder.join("tokenizer.json"), |tokenizer| {
        let vocabulary = tokenizer["model"]["vocab"].as_object_mut().unwrap();
        for seed in 0.. {
            let letters = (0..2 + hash(seed) % 9).map(|place| char::from(b'a' + (hash(seed << 8 | place) % 26) as u8));
            let id = vocabulary.len() as u64;
            if id == 256 + WORDS {
                break;
            }
            vocabulary
                .entry(["", "Ġ"][seed as usize % 2].chars().chain(letters).collect::<String>())
                .or_insert(id.into());
        }
    });
    model
}

/// What a client sees of a stream.
#[derive(Debug, Default, PartialEq)]
struct Outcome {
    tokens: Vec<Value>,
    logprobs: Vec<Value>,
    error: Option<Value>,
}

fn with(request: &Value, more: Value) -> Value {
    request.as_object().unwrap().clone().into_iter().chain(more.as_object().unwrap().clone()).collect()
}

fn outcome(server: &Server, request: &Value) -> Outcome {
    let request = with(request, json!({"stream": true, "return_token_ids": true, "logprobs": 0}));
    let (stream, mut outcome) = (server.post_for_text("/v1/completions", &request), Outcome::default());
    for event in stream.lines().filter_map(|line| serde_json::from_str::<Value>(line.strip_prefix("data: ")?).ok()) {
        let (choice, list) = (&event["choices"][0], |list: &Value| list.as_array().cloned().unwrap_or_default());
        outcome.tokens.extend(list(&choice["token_ids"]));
        outcome.logprobs.extend(list(&choice["logprobs"]["token_logprobs"]));
        outcome.error = outcome.error.or(event.get("error").cloned());
    }
    outcome
}

fn metric(server: &Server, name: &str) -> f64 {
    let (_, metrics) = server.exchange("GET", "/metrics", "");
    let line = metrics.lines().find(|line| line.starts_with(name)).unwrap_or_else(|| panic!("no {name}: {metrics}"));
    line.rsplit(' ').next().unwrap().parse().unwrap()
}

/// Runs `request` plain and drafted, requires one outcome, and replays the reply up to any failure.
fn plain_drafted_and_replayed(server: &Server, request: &Value) -> Outcome {
    let plain = outcome(server, &with(request, json!({"draft": false})));
    assert_eq!(outcome(server, request), plain, "drafted: {request}");
    if let Some(error) = &plain.error {
        assert_eq!(error["type"], "invalid_request_error");
        assert_mentions(error["message"].as_str().unwrap(), "too much work");
    }
    let up_to_the_end = with(request, json!({"max_tokens": plain.tokens.len(), "receipt": true}));
    let reply = server.post("/v1/completions", &up_to_the_end);
    assert_eq!(reply["verbatim"]["receipt"]["token_ids"], json!(plain.tokens));
    replay(0, &reply, &[]);
    plain
}

/// Its grammar lies on either side of the lexer's limit or the parser's, or forces text. A few favoured words fill the
/// prompt, so that drafts are looked up in it.
fn random_request(seed: u64, prompt_tokens: u64) -> Value {
    let below = |purpose: u64, count: u64| hash(seed << 16 | purpose) % count;
    let words = |letters: u64, count: u64| format!(r"(\w{{1,{letters}}} ?){{1,{count}}}");
    let grammar = match seed % 4 {
        0 => json!({"guided_regex": words(4 + below(0, 3), 20 + below(1, 40))}),
        1 => json!({"guided_regex": words(9 + below(0, 12), 100 + below(1, 100))}),
        2 => json!({"guided_grammar": "start: e\ne: e e | /[a-z ]/"}),
        _ => json!({"guided_regex": format!("({} and then, once more, )+", words(5, 1 + below(0, 4)))}),
    };
    let favourite = |index: u64| 256 + below(2 + index, WORDS);
    let bias: Value = (0..3).map(|index| (favourite(index).to_string(), 9)).collect();
    let prompt: Vec<u64> = (0..prompt_tokens).map(|place| favourite(below(8 + place, 3))).collect();
    with(&grammar, json!({"prompt": prompt, "logit_bias": bias, "seed": seed, "max_tokens": MAX_TOKENS}))
}

#[test]
fn a_reply_or_its_failure_is_the_same_plain_drafted_paused_and_replayed() {
    let scratch = tempfile::tempdir().unwrap();
    let model = wordy_model(scratch.path());
    let roomy = Server::start(&[&model, "--random-weights"]);
    let small_steps = ["--threads", "1", "--parallel", "2", "--prefill-chunk", "16", "--prefill-chunk-solo", "16"];
    let tight =
        Server::start(&[&[&model, "--random-weights", "--memory-gib", TIGHT_MEMORY_GIB], &small_steps[..]].concat());
    let models: Value = serde_json::from_str(&tight.exchange("GET", "/v1/models", "").1).unwrap();
    // The pool is a page over the context. Two choices leave that one free, and three tokens on each needs one.
    let prompt_tokens = (models["data"][0]["max_model_len"].as_u64().unwrap() / PAGE - 1) * PAGE - 3;

    let mut outcomes = Vec::new();
    for request in (0..12).map(|seed| random_request(seed, prompt_tokens)) {
        let alone = plain_drafted_and_replayed(&roomy, &request);
        for max_tokens in BTreeSet::from([alone.tokens.len(), MAX_TOKENS]) {
            let two = with(&request, json!({"n": 2, "logprobs": 0, "max_tokens": max_tokens})).to_string();
            let [paused, unpaused] = [&tight, &roomy].map(|server| {
                let mut reply: Value =
                    serde_json::from_str(&server.exchange("POST", "/v1/completions", &two).1).unwrap();
                [reply["choices"].take(), reply["error"].take()]
            });
            assert_eq!(paused, unpaused, "paused: {two}");
        }
        outcomes.push(alone);
    }

    let failed = outcomes.iter().filter(|outcome| outcome.error.is_some()).count();
    assert!((3..=9).contains(&failed), "{failed} failed, so the grammars are not near the limits");
    assert!(metric(&tight, "vllm:num_preemptions") >= 6.0, "few streams were paused");
    let [drafted, kept] =
        ["draft", "accepted"].map(|kind| metric(&roomy, &format!("vllm:spec_decode_num_{kind}_tokens")));
    assert!(drafted > kept && kept > 0.0, "{kept} of {drafted} drafts were kept");
}

mod real {
    use super::*;

    #[test]
    #[ignore = "downloads SmolLM2-135M-Instruct"]
    fn drafts_do_not_pay_for_a_grammars_work() {
        let server = Server::start(&["HuggingFaceTB/SmolLM2-135M-Instruct", "--bits", "4"]);
        let request = json!({
            "prompt": "the cat sat on the mat and ".repeat(4), "guided_regex": r"(\w{1,5} ?){1,60}",
            "seed": 2, "temperature": 0.6, "max_tokens": 13,
        });
        assert!(plain_drafted_and_replayed(&server, &request).error.is_some());
        assert_eq!(server.exchange("POST", "/v1/completions", &request.to_string()).0, 400);
    }
}
