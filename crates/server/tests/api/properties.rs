//! What must hold for any reply at all, made of fragments of markup that are chosen to collide.

use std::cell::Cell;

use proptest::collection::vec;
use proptest::prelude::{Strategy, any};
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use serde_json::json;
use verbatim_chat::{Opening, Piece, Reader, Rules, Tool};

use crate::model::{CHAT, Model, with};
use crate::tools::{TEMPLATES, offer, write_call};
use crate::wire::{APIS, next_turn, read_whole, request_for, said};

const FRAGMENTS: &str = "<think>¦</think>¦<|channel>thought¦<channel|>¦<tool_call>¦</tool_call>¦<|tool_call>call:write{¦\
    <tool_call|>¦<|\"|>¦<function=write>¦</function>¦<parameter=text>¦<parameter=maybe>¦</parameter>¦{\"name\": \"write\"¦\
    , \"arguments\": ¦{¦}¦[¦]¦\"¦\\¦:¦,¦<¦\n¦\n\n¦ ¦null¦ab¦é🦀¦EN¦END";

fn scripts(template: &str) -> impl Strategy<Value = String> + use<> {
    let call = write_call(template, "a\nb");
    let halves = [&call[..call.len() / 2], &call[..call.len() * 3 / 4], &call, &call];
    let fragments: Vec<String> = FRAGMENTS.split('¦').chain(halves).map(str::to_owned).collect();
    vec(select(fragments), 0..14).prop_map(|parts| parts.concat())
}

/// `PROPTEST_CASES` and `PROPTEST_RNG_SEED` make a longer search.
fn runner(cases: u32) -> TestRunner {
    let usual = Config { cases, rng_seed: RngSeed::Fixed(1), ..Config::default() };
    let config = if std::env::var_os("PROPTEST_CASES").is_some() { Config::default() } else { usual };
    TestRunner::new(Config { failure_persistence: None, ..config })
}

#[test]
fn what_is_read_does_not_depend_on_how_the_text_is_cut_into_tokens() {
    for template in TEMPLATES {
        let model = Model::new(template);
        let tools = vec![Tool {
            name: "write".into(),
            description: None,
            parameters: offer().pointer("/tools/0/function/parameters").cloned(),
            strict: false,
        }];
        let read = |tokens: &[u32], opening, by_model| {
            let rules = Rules { opening, tools: tools.clone(), ..Rules::default() };
            let (mut reader, mut pieces) = (Reader::new(model.chat.clone(), &rules, &["END".into()], true), Vec::new());
            tokens.iter().for_each(|&token| reader.push(token, &mut pieces));
            let summary = reader.finish(by_model, &mut pieces);
            let letters = pieces.into_iter().flat_map(|piece| {
                let (Piece::Reasoning(text) | Piece::Text(text) | Piece::Call(text) | Piece::Arguments(text)) = &piece;
                text.chars().map(|letter| (std::mem::discriminant(&piece), letter)).collect::<Vec<_>>()
            });
            (letters.collect::<Vec<_>>(), summary.stop, summary.calls, summary.broken_call)
        };
        let openings = select(vec![Opening::Answer, Opening::MayThink, Opening::Thinking]);
        let outcome = runner(2000).run(&(scripts(template), openings, any::<bool>()), |(script, opening, by_model)| {
            let bytes: Vec<u32> = script.bytes().map(u32::from).collect();
            assert_eq!(read(&model.encode(&script), opening, by_model), read(&bytes, opening, by_model));
            Ok(())
        });
        outcome.unwrap();
    }
}

#[test]
fn any_grouping_gives_one_reply_that_every_api_takes_back_as_one_prompt() {
    let accepted = Cell::new(0);
    for template in TEMPLATES {
        let model = Model::new(template);
        let prefilled = match template {
            "xml" => "<think>\n",
            "glm" => "<think>",
            _ => "",
        };
        let outcome = runner(30).run(&(scripts(template), 1..150_usize), |(script, limit)| {
            // The reply stands in the prompt, from where it is drafted in runs of several tokens.
            let messages = json!([{"role": "user", "content": script}]);
            let more = json!({"messages": messages, "parse_control_tokens": true, "max_tokens": limit, "stop": "END", "seed": 1, "logprobs": true, "return_token_ids": true});
            let request = with(&offer(), more);
            let drafted = model.says(&format!("{prefilled}{script}")).ok(CHAT, &request);
            let plain = model.ok(CHAT, &with(&request, json!({"draft": false})));
            assert_eq!(drafted["choices"], plain["choices"]);
            accepted.set(accepted.get() + drafted["speculative"]["accepted"].as_u64().unwrap());

            let said = said(&model, &request);
            assert_eq!(said, read_whole(CHAT, &plain));
            let [chat, messages, responses] = APIS.map(|api| {
                let request = request_for(api, &request);
                model.prompt(api, &next_turn(api, &request, &model.ok(api, &request)))
            });
            // Messages has no form for broken arguments, and Responses none for an empty reply.
            if said.calls.iter().all(|(_, arguments)| serde_json::from_str::<serde_json::Map<_, _>>(arguments).is_ok()) {
                assert_eq!(chat, messages);
            }
            if said.text.len() + said.reasoning.len() + said.calls.len() > 0 {
                assert_eq!(chat, responses);
            }
            Ok(())
        });
        outcome.unwrap();
    }
    assert!(accepted.get() > 500, "only {} tokens came in groups", accepted.get());
}
