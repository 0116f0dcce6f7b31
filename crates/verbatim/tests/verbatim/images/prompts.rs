//! Where images stand in a prompt.

use std::{env, fs};

use serde_json::{Value, json};

use super::{CHAT, FAMILIES, Seer, about, ask, bits, file, part, pictures, png, stripes, text, user, with};
use crate::support::{Server, assert_mentions, testdata};

const PLACEHOLDERS: [&str; 3] = ["<|image_pad|>", "<|image|>", "<image>"];

fn prompt_text(server: &Server, reply: &Value) -> String {
    let tokens = &reply["verbatim"]["receipt"]["prompt_token_ids"];
    server.post("/detokenize", &json!({"tokens": tokens}))["prompt"].as_str().unwrap().to_owned()
}

fn calls(ids: &[&str]) -> Value {
    let call = |id: &&str| json!({"id": id, "type": "function", "function": {"name": "look", "arguments": "{}"}});
    json!({"role": "assistant", "tool_calls": Value::from_iter(ids.iter().map(call))})
}

fn result(id: &str, parts: impl IntoIterator<Item = Value>) -> Value {
    with(&user(parts), json!({"role": "tool", "tool_call_id": id}))
}

#[test]
fn prompts_have_the_ids_that_transformers_gives() {
    let text_side = env::var_os("VERBATIM_VISION_TEXT").map_or(testdata().join("vision-text"), Into::into);
    for name in FAMILIES {
        let server = Seer::with_text_side(name, &text_side).serve(&[]);
        let cases = fs::read_to_string(text_side.join(name).join("prompts.jsonl")).unwrap();
        assert!(cases.lines().count() >= 5);
        for line in cases.lines() {
            let mut case: Value = serde_json::from_str(line).unwrap();
            let messages = case["messages"].as_array_mut().unwrap().iter_mut();
            for part in messages.filter_map(|message| message["content"].as_array_mut()).flatten() {
                if let Ok([width, height]) = serde_json::from_value::<[u32; 2]>(part["image"].clone()) {
                    part["image"] = json!(stripes(width, height, 1));
                }
            }
            let runs: Vec<(u32, usize)> = serde_json::from_value(case["runs"].take()).unwrap();
            let expected: Value = runs.into_iter().flat_map(|(token, count)| vec![token; count]).collect();
            assert_eq!(server.post("/tokenize", &json!({"messages": case["messages"]}))["tokens"], expected, "{line}");
        }
    }
}

#[test]
fn a_tools_images_reach_the_model_alike_through_every_api_and_are_counted() {
    let [question, shot, other_shot] = ["rgb.png", "lossy.webp", "plain.jpg"].map(file);
    let block = |image: &verbatim::Image| {
        let data = image.to_data_url().split_once(',').unwrap().1.to_owned();
        json!({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}})
    };
    let input = |image| json!({"type": "input_image", "image_url": image, "detail": "auto"});
    let chat =
        |shot| ask([user([part(&question), text("Go.")]), calls(&["a"]), result("a", [text("Here"), part(shot)])]);
    let messages = ask([
        user([block(&question), text("Go.")]),
        json!({"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]}),
        user([json!({"type": "tool_result", "tool_use_id": "a", "content": [text("Here"), block(&shot)]})]),
    ]);
    let items = json!([
        user([input(&question), text("Go.")]),
        {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": [text("Here"), input(&shot)]},
    ]);
    let responses = with(&ask([]), json!({"messages": null, "input": items}));
    for name in FAMILIES {
        let server = Seer::new(name).serve(&[]);
        let reply = server.post(CHAT, &chat(&shot));
        assert_eq!(pictures(&reply).len(), if name == "idefics3" { 10 } else { 2 });
        assert_ne!(bits(&server.post(CHAT, &chat(&other_shot)))[0], bits(&reply)[0], "{name}");
        let (by_messages, by_responses) =
            (server.post("/v1/messages", &messages), server.post("/v1/responses", &responses));
        assert_eq!([bits(&by_messages), bits(&by_responses)], [bits(&reply), bits(&reply)], "{name}");

        let tokens = json!(bits(&reply)[2].as_array().unwrap().len());
        assert_eq!([&reply["usage"]["prompt_tokens"], &by_responses["usage"]["input_tokens"]], [&tokens; 2]);
        assert_eq!(server.post("/v1/messages/count_tokens", &messages)["input_tokens"], tokens);
    }
}

#[test]
fn an_image_stays_with_its_message_when_the_history_is_rewritten() {
    let (first, second) = (stripes(64, 64, 1), stripes(64, 64, 2));
    for (name, placeholder) in FAMILIES.into_iter().zip(PLACEHOLDERS) {
        let server = Seer::new(name).serve(&[]);
        let [of_a, of_b] = [result("a", [text("é"), part(&first)]), result("b", [part(&second)])];
        let question = with(&user([text("é"), part(&second)]), json!({"name": "Ann"}));
        let opening = [question, json!({"role": "system", "content": "NOTE"}), calls(&["a", "b"])];
        let reply = |results: [Value; 2]| server.post(CHAT, &ask(opening.clone().into_iter().chain(results)));
        let ordered = reply([of_a.clone(), of_b.clone()]);
        assert_eq!(bits(&reply([of_b, of_a])), bits(&ordered), "{name}");
        let prompt = prompt_text(&server, &ordered);
        assert!(
            prompt.starts_with("user: Ann: é<") && prompt.contains(placeholder) && prompt.contains("NOTE"),
            "{prompt}"
        );
        let digests: Vec<&Value> = pictures(&ordered).iter().map(|picture| &picture["digest"]).collect();
        let [shown, a, b] = [0, 1, 2].map(|image| digests[image * digests.len() / 3]);
        assert!(shown == b && a != b, "{name}");
    }
}

#[test]
fn a_quoted_placeholder_steals_no_image_and_breaks_no_later_turn() {
    let image = file("rgb.png");
    for (name, placeholder) in FAMILIES.into_iter().zip(PLACEHOLDERS) {
        let server = Seer::new(name).serve(&[]);
        let id = server.post("/tokenize", &json!({"prompt": placeholder}))["tokens"][0].clone();
        let count = |reply: &Value| bits(reply)[2].as_array().unwrap().iter().filter(|&token| *token == id).count();
        let of_one_image = count(&server.post(CHAT, &about(&image)));
        let (head, tail) = placeholder.split_at(3);
        let history = [
            user([text(placeholder)]),
            with(&calls(&["a"]), json!({"content": placeholder})),
            result("a", [text(head), part(&image), text(tail), text(placeholder)]),
            user([text(placeholder), part(&image), text(placeholder)]),
        ];
        for (turns, images) in [(1, 0), (3, 1), (4, 2)] {
            for acts in [false, true] {
                let reply =
                    server.post(CHAT, &with(&ask(history[..turns].to_vec()), json!({"parse_control_tokens": acts})));
                assert_eq!(count(&reply), images * of_one_image + usize::from(acts && images == 0), "{name} {turns}");
                assert_mentions(&prompt_text(&server, &reply), &format!("user: {placeholder}<|end|>"));
            }
        }
    }
}

/// The model sees what a person does: the same as in an upright PNG on white, which Pillow made of each file.
#[test]
fn webp_exif_and_alpha_are_honoured() {
    let server = Seer::new(FAMILIES[0]).serve(&[]);
    for name in ["lossy.webp", "lossless.webp", "exif-6.png", "alpha.png", "palette.gif", "interlaced-16.png"] {
        let displayed = fs::read(testdata().join(format!("images/displayed/{name}.ppm"))).unwrap();
        let (width, height) = if displayed.starts_with(b"P6\n35 21") { (35, 21) } else { (21, 35) };
        let plain = png(
            width,
            height,
            (png::ColorType::Rgb, png::BitDepth::Eight),
            &displayed[displayed.len() - 35 * 21 * 3..],
        );
        assert_eq!(bits(&server.post(CHAT, &about(&file(name)))), bits(&server.post(CHAT, &about(&plain))), "{name}");
    }
    let turned = pictures(&server.post(CHAT, &about(&file("exif-6.jpg"))))[0].clone();
    assert!(turned["height"].as_u64() > turned["width"].as_u64());
}

#[test]
fn low_detail_takes_fewer_tokens() {
    let (server, image) = (Seer::new("idefics3").serve(&[]), file("rgb.png"));
    let tiles = |part: Value| pictures(&server.post(CHAT, &ask([user([part])]))).len();
    assert_eq!(tiles(json!({"type": "image_url", "image_url": {"url": image, "detail": "high"}})), 5);
    assert_eq!(tiles(json!({"type": "image_url", "image_url": {"url": image, "detail": "low"}})), 1);
    assert_eq!(tiles(json!({"type": "input_image", "image_url": image, "detail": "low"})), 1);
}
