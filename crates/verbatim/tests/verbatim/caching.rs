//! The prompt cache with real recurrent and sliding state, in memory and on disk.

use std::sync::mpsc;
use std::time::Duration;
use std::{fs, thread};

use serde_json::{Value, json};
use verbatim_contract::random_tokens;
use verbatim_engine::{DiskCache, Engine, Event, Reply, Request};
use verbatim_program::PAGE_TOKENS;

use crate::drafting::{Device, Pair, VOCABULARY, bits, request};
use crate::support::{Server, tiny_model};

const SYSTEM: usize = 100;
const MESSAGE: usize = 40;
const GENERATION_PROMPT: [u32; 3] = [3, 4, 5];
const REASONING: usize = 70;
const ANSWER: usize = 10;

fn text(seed: u64, length: usize) -> Vec<u32> {
    random_tokens(seed, length, VOCABULARY)
}

/// A turn as a chat template renders it.
fn turn(history: &[u32], message: u64) -> Request {
    let prompt = [history, &text(message, MESSAGE), &GENERATION_PROMPT].concat();
    let snapshots = vec![SYSTEM, history.len(), history.len() + MESSAGE];
    Request { snapshots, ..request(&prompt, 3.0, REASONING + ANSWER) }
}

/// The replies of `engine` and of one with no cache, which must be equal, and the prompt tokens that the first computed.
fn as_if_cold(engine: &Engine, cold: &Engine, ask: impl Fn() -> Request) -> ([Reply; 2], usize) {
    let replies = [engine, cold].map(|engine| engine.complete(ask()).unwrap());
    assert_eq!((bits(&replies[0].choices[0]), 0), (bits(&replies[1].choices[0]), replies[1].cached_tokens));
    let computed = ask().prompt.tokens.len() - replies[0].cached_tokens;
    (replies, computed)
}

fn without_cache(device: &mut Device, pair: &Pair) -> Engine {
    let options = device.options.clone();
    (device.options.prompt_cache_bytes, device.options.disk_cache) = (Some(0), None);
    let engine = device.start(pair);
    device.options = options;
    engine
}

fn every_turn_reuses_the_cache(mut device: Device) {
    let new_tokens = MESSAGE + GENERATION_PROMPT.len();
    for pair in ["qwen3_5", "nemotron_h", "gemma4", "gemma4-e4b"].map(Pair::alone) {
        let (engine, cold) = (device.start(&pair), without_cache(&mut device, &pair));
        for (seed, drops_reasoning) in [(100, false), (200, true)] {
            let mut history = text(seed, SYSTEM);
            for message in seed + 1..seed + 6 {
                let (_, computed) = as_if_cold(&engine, &cold, || turn(&history, message + 10));
                let rewritten = if drops_reasoning { GENERATION_PROMPT.len() + ANSWER } else { 1 };
                assert!(history.len() == SYSTEM || computed <= rewritten + new_tokens, "{}: {computed}", pair.name);
                engine.complete(request(&text(message + 20, 20), 0.0, 5)).unwrap();

                let ([edited, _], computed) = as_if_cold(&engine, &cold, || turn(&history, message));
                assert!(computed <= new_tokens, "{}: {computed} after an edit", pair.name);
                let (_, computed) = as_if_cold(&engine, &cold, || turn(&history, message));
                assert!(computed <= GENERATION_PROMPT.len(), "{}: {computed} on a repeat", pair.name);

                history = turn(&history, message).prompt.tokens.to_vec();
                history.truncate(history.len() - usize::from(drops_reasoning));
                history.extend(&edited.choices[0].ids()[if drops_reasoning { REASONING } else { 0 }..]);
            }
        }
    }
}

/// A drafter with the wrong state would change no reply, but it would be right at other tokens.
fn conversations_resume_after_a_restart(mut device: Device) {
    for pair in Pair::all() {
        let folder = tempfile::tempdir().unwrap();
        let disk = DiskCache { folder: folder.path().to_owned(), max_bytes: 1 << 30, weights: pair.name.clone() };
        device.options.disk_cache = Some(disk);
        let (cold, mut history) = (without_cache(&mut device, &pair), text(0, SYSTEM));
        for message in 1..4 {
            let (replies, computed) = as_if_cold(&device.start(&pair), &cold, || turn(&history, message));
            assert!(message == 1 || computed == 1 + MESSAGE + GENERATION_PROMPT.len(), "{}: {computed}", pair.name);
            assert_eq!(replies[0].choices, replies[1].choices, "{}", pair.name);
            history = [turn(&history, message).prompt.tokens.to_vec(), replies[0].choices[0].ids()].concat();
        }
    }
}

#[test]
fn cpu_every_turn_reuses_the_cache() {
    every_turn_reuses_the_cache(Device::cpu());
}

#[test]
fn cpu_conversations_resume_after_a_restart() {
    conversations_resume_after_a_restart(Device::cpu());
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_every_turn_reuses_the_cache() {
    every_turn_reuses_the_cache(Device::cuda());
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_conversations_resume_after_a_restart() {
    conversations_resume_after_a_restart(Device::cuda());
}

#[test]
fn a_stream_holds_what_the_plan_says() {
    for pair in ["gemma4", "qwen3_5"].map(Pair::alone) {
        let (engine, (sender, held)) = (Device::cpu().start(&pair), mpsc::channel());
        let (watched, tokens) = (engine.clone(), 30 * PAGE_TOKENS);
        let sink = move |event| {
            if matches!(event, Event::Tokens { .. }) {
                sender.send(watched.statistics().running_bytes).unwrap();
            }
        };
        let _ticket = engine.submit(request(&text(1, tokens - 130), 0.0, 130), Box::new(sink)).unwrap();
        let (plan, most) = (&engine.facts().plan, held.iter().max().unwrap());
        let predicted = tokens * plan.bytes_per_token + plan.bytes_per_stream;
        assert!(most.abs_diff(predicted) <= predicted / 20, "{}: {most} bytes, not {predicted}", pair.name);
    }
}

/// Dropping a server kills it with no warning, here as its first file appears or a little later.
#[test]
fn a_server_killed_while_saving_leaves_a_cache_that_changes_no_reply() {
    let (model, folder) = (tiny_model("qwen3_5"), tempfile::tempdir().unwrap());
    let ask = |server: &Server, seed| -> Value {
        let body = json!({"prompt": text(seed, 3000), "max_tokens": 8, "seed": 1, "logprobs": 1, "ignore_eos": true});
        server.post("/v1/completions", &body)
    };
    let files = || fs::read_dir(folder.path()).unwrap().count();
    let start = || Server::start(&[&model, "--prompt-cache-disk", folder.path().to_str().unwrap()]);
    let mut replies = Vec::new();
    for (seed, micros) in (0..).zip([0, 500, 2000]) {
        let (server, before) = (start(), files());
        replies.push(ask(&server, seed));
        while files() == before {
            thread::sleep(Duration::from_micros(100));
        }
        thread::sleep(Duration::from_micros(micros));
    }
    let server = start();
    replies.push(ask(&server, 3));
    server.stop();
    let (server, mut cached) = (start(), 0);
    for (seed, cold) in (0..).zip(replies) {
        let again = ask(&server, seed);
        assert_eq!(again["choices"], cold["choices"]);
        cached = again["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap();
    }
    assert_eq!(cached, 2999, "the last server was given time to save");
}
