//! The contract, with images.

use std::{fs, thread};

use serde_json::{Value, json};

use super::{
    CHAT, FAMILIES, QWEN, Seer, about, ask, bits, cached, file, metric, part, pictures, stripes, text, user, with,
};
use crate::support::{Server, assert_mentions, command, tensors_in, verbatim};

const NINE: [&str; 9] = [
    "rgb.png",
    "plain.jpg",
    "lossy.webp",
    "palette.gif",
    "exif-6.jpg",
    "alpha.png",
    "cmyk.jpg",
    "grey-16.png",
    "rgb.png",
];
const ENCODED: &str = "verbatim:pictures_encoded";

/// The requests of a conversation that gains three images a turn. The reply keeps to two tokens, so it can be drafted.
fn turns() -> Vec<Value> {
    let mut history = Vec::new();
    let turn = |names: &[&str]| {
        let [first, second, third] = [0, 1, 2].map(|index| part(&file(names[index])));
        history.push(user([first, second, text("and"), third, text("Say abababababababab")]));
        let request = with(&ask(history.clone()), json!({"max_tokens": 32, "logit_bias": {"97": 100, "98": 90}}));
        history.push(json!({"role": "assistant", "content": "aaaaaaaaaaaaaaaa"}));
        request
    };
    NINE.chunks(3).map(turn).collect()
}

/// The verdict of `replay` on each of `replies`.
fn verdicts(seer: &Seer, replies: &[Value], flags: &[&str]) -> Vec<String> {
    let saved = seer.save("replies.jsonl", String::from_iter(replies.iter().map(|reply| format!("{reply}\n"))));
    let arguments = ["replay", &saved, "--model", &seer.model, "--json", "--backend", "cpu", "--threads", "1"];
    let findings = String::from_utf8(command(&[&arguments, flags].concat()).output().unwrap().stdout).unwrap();
    let verdict = |line: &str| serde_json::from_str::<Value>(line).unwrap()["verdict"].as_str().unwrap().to_owned();
    findings.lines().map(verdict).collect()
}

#[test]
fn a_conversation_with_nine_images_is_the_same_drafted_batched_restored_and_replayed() {
    let turns = turns();
    for name in FAMILIES {
        let seer = Seer::new(name);
        let plain = seer.serve(&["--no-drafts", "--prompt-cache-gib", "0"]);
        let solo: Vec<Value> = turns.iter().map(|turn| plain.post(CHAT, turn)).collect();
        let (expected, all_pictures) = (Vec::from_iter(solo.iter().map(bits)), pictures(&solo[2]).len());
        assert_eq!(all_pictures, if name == "idefics3" { 45 } else { 9 });

        let disk = seer.scratch.path().join("cache").display().to_string();
        let chunked = |chunk| {
            seer.serve(&["--prefill-chunk", chunk, "--prefill-chunk-solo", chunk, "--prompt-cache-disk", &disk])
        };
        let server = chunked("7");
        let growing: Vec<Value> = turns.iter().map(|turn| server.post(CHAT, turn)).collect();
        assert_eq!(Vec::from_iter(growing.iter().map(bits)), expected, "{name}");
        assert!(growing.iter().any(|reply| reply["speculative"]["accepted"].as_u64() > Some(0)), "{name}: no draft");
        assert_eq!(metric(&server, ENCODED), all_pictures as f64, "{name}: an earlier image was encoded again");
        server.stop();

        let server = chunked("100");
        let restored = server.post(CHAT, &turns[2]);
        assert_eq!(bits(&restored), expected[2], "{name}");
        assert!(cached(&restored) > pictures(&restored)[all_pictures / 2]["start"].as_u64().unwrap(), "{name}");
        thread::scope(|scope| {
            for (turn, expected) in turns.iter().zip(&expected).cycle().take(5) {
                let (server, cold) = (&server, with(turn, json!({"cache": false})));
                scope.spawn(move || assert_eq!(bits(&server.post(CHAT, &cold)), *expected, "{name}"));
            }
        });

        assert_eq!(verdicts(&seer, &growing, &[]), ["confirmed"; 3], "{name}");
        assert_eq!(verdicts(&seer, &growing[2..], &["--rerun"]), ["unchanged"], "{name}");
    }
}

#[test]
fn the_cache_never_answers_for_another_image_and_a_new_image_does_not_void_it() {
    for name in FAMILIES {
        let server = Seer::new(name).serve(&[]);
        let reply = |request: &Value| {
            let (warm, cold) = (server.post(CHAT, request), server.post(CHAT, &with(request, json!({"cache": false}))));
            assert_eq!(bits(&warm), bits(&cold), "{name}");
            warm
        };
        let first = reply(&about(&file("rgb.png")));
        let start = |reply: &Value, index: usize| pictures(reply)[index]["start"].as_u64().unwrap();
        let other = reply(&about(&file("grey.png")));
        assert!(bits(&other)[2] == bits(&first)[2] && bits(&other)[0] != bits(&first)[0], "{name}");
        assert!(cached(&other) <= start(&first, 0), "{name}");

        // Another file with the same pixels, and then a new image.
        let mut later = about(&file("animated.webp"));
        later["messages"]
            .as_array_mut()
            .unwrap()
            .extend([json!({"role": "assistant", "content": "?"}), user([part(&file("alpha.png"))])]);
        assert!(cached(&reply(&later)) > start(&first, pictures(&first).len() - 1) + 9, "{name}");
    }
}

#[test]
fn a_receipt_covers_its_images() {
    let (seer, shown, other) = (Seer::new(super::GEMMA), stripes(64, 64, 1), stripes(64, 64, 2));
    let server = seer.serve(&["--prefill-chunk-solo", "16", "--prefill-chunk", "16"]);
    let receipt = |request: &Value| server.post(CHAT, request)["verbatim"]["receipt"].take();
    let (honest, of_other) = (receipt(&about(&shown)), receipt(&about(&other)));
    let taking =
        |fields: &[&str]| with(&honest, fields.iter().map(|&field| (field, of_other[field].clone())).collect());
    let receipts = [
        honest.clone(),
        taking(&["request"]),
        taking(&["prompt_pictures"]),
        taking(&["request", "prompt_pictures"]),
        with(&honest, json!({"prompt_pictures": []})),
    ];
    assert_eq!(verdicts(&seer, &receipts, &[]), ["confirmed", "refuted", "refuted", "refuted", "refuted"]);
    let saved = seer.save("receipt.json", honest.to_string());
    assert_mentions(
        &verbatim(0, &["replay", &saved, "--model", &seer.model, "--backend", "cpu"]),
        "<|image>[a picture of 384 x 384]<image|>",
    );

    seer.save("gemma4_vl/preprocessor_config.json", r#"{"max_soft_tokens": 70, "resample": 2}"#);
    assert_eq!(verdicts(&seer, &receipts[..1], &[]), ["uncheckable"]);
    assert_ne!(seer.serve(&[]).post(CHAT, &about(&shown))["system_fingerprint"], honest["setup"]["fingerprint"]);
}

/// It writes a placeholder for an earlier image, so it gives other replies.
#[test]
fn a_server_without_images_has_its_own_fingerprint_and_its_receipts_replay() {
    let seer = Seer::new(QWEN);
    let request =
        ask([user([part(&file("rgb.png"))]), json!({"role": "assistant", "content": "?"}), user([text("So?")])]);
    let replies = [&[][..], &["--no-images"]].map(|flags| seer.serve(flags).post(CHAT, &request));
    assert_ne!(replies[0]["system_fingerprint"], replies[1]["system_fingerprint"]);
    assert_eq!(replies.each_ref().map(|reply| pictures(reply).len()), [1, 0]);
    assert_eq!(verdicts(&seer, &replies, &[]), ["confirmed"; 2]);
}

/// The new folder has no tokenizer, so the server's own stays, and takes images.
#[test]
fn a_new_tower_gives_the_replies_and_the_fingerprint_of_a_fresh_start() {
    let (seer, other) = (Seer::new(QWEN), Seer::new(QWEN));
    let mut weights = fs::read(format!("{}/model.safetensors", other.model)).unwrap();
    let (_, bias) = tensors_in(&weights).remove("model.visual.merger.linear_fc2.bias").unwrap();
    weights[bias].fill(0);
    fs::write(format!("{}/model.safetensors", other.model), &weights).unwrap();
    fs::copy(format!("{}/config.json", other.model), seer.scratch.path().join("config.json")).unwrap();
    seer.save("model.safetensors", weights);

    let (request, folder) = (about(&file("rgb.png")), seer.scratch.path().to_str().unwrap());
    let served = |server: &Server| {
        let reply = server.post(CHAT, &request);
        (bits(&reply), reply["system_fingerprint"].clone())
    };
    let server = seer.serve(&["--admin-dir", folder]);
    let before = served(&server);
    server.post("/update_weights_from_disk", &json!({"model_path": folder}));
    let after = served(&server);
    assert!(before.0 != after.0 && before.1 != after.1);
    assert_eq!(after, served(&other.serve(&[])));

    let text_only = |seer: &Seer| seer.serve(&["--no-images"]).post(CHAT, &ask([user([text("So?")])]));
    assert_eq!(text_only(&seer)["system_fingerprint"], text_only(&other)["system_fingerprint"]);
}

#[test]
fn info_says_what_the_tower_takes() {
    let seer = Seer::new(QWEN);
    let info = |flags: &[&str]| -> Value {
        let arguments = [&["info", &seer.model, "--json", "--backend", "cpu", "--tp", "2"], flags].concat();
        serde_json::from_str(&verbatim(0, &arguments)).unwrap()
    };
    let (with, without) = (info(&[]), info(&["--no-images"]));
    assert!(with["images"]["parameters"].as_u64() > Some(0) && without["images"].is_null(), "{with}");
    let added = |rank: usize| {
        with["ranks"][rank]["total"].as_u64().unwrap() - without["ranks"][rank]["total"].as_u64().unwrap()
    };
    assert_eq!([added(0), added(1)], [with["images"]["memory"].as_u64().unwrap(), 0]);
}

#[test]
fn a_prompt_with_an_image_can_be_scored() {
    let seer = Seer::new(QWEN);
    let scored = seer.serve(&[]).post(CHAT, &with(&about(&file("rgb.png")), json!({"prompt_logprobs": 1})));
    assert!(scored["verbatim"]["receipt"]["prompt_logprobs_sha256"].is_string());
    assert_eq!(verdicts(&seer, &[scored], &[]), ["confirmed"]);
}
