//! What `verbatim serve` must get right with real weights, keys and signals.

use std::collections::HashSet;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::{Server, tiny_model};

const COMPLETIONS: &str = "/v1/completions";

#[test]
fn each_prompt_of_a_list_has_its_own_seed_unless_one_is_given() {
    let server = Server::start(&[&tiny_model("llama")]);
    let sample = |prompt: Value, seed: &Value| {
        let request =
            json!({"prompt": prompt, "seed": seed, "n": 2, "max_tokens": 16, "ignore_eos": true, "temperature": 4});
        let reply = server.post(COMPLETIONS, &request);
        let texts = reply["choices"].as_array().unwrap().iter().map(|choice| choice["text"].to_string());
        (texts.collect::<Vec<_>>(), reply["verbatim"]["seeds"].clone())
    };
    let (prompt, list) = (json!([5, 6, 7]), json!(vec![[5, 6, 7]; 4]));
    let (texts, seeds) = sample(list.clone(), &Value::Null);
    assert_eq!(texts.iter().collect::<HashSet<_>>().len(), 8, "{texts:?}");
    for first in [0, 2, 4, 6] {
        assert_eq!(seeds[first], seeds[first + 1]);
        assert_eq!(sample(prompt.clone(), &seeds[first]).0, texts[first..first + 2]);
    }
    let (texts, seeds) = sample(list, &json!(9));
    assert_eq!(seeds, json!(vec![9; 8]));
    assert_eq!(texts, vec![sample(prompt, &json!(9)).0; 4].concat());
}

/// The key file is a pipe, which holds the server in its start until the signal has been sent.
#[test]
#[ignore = "needs unshare, and user namespaces"]
fn as_a_containers_first_process_the_server_ends_on_a_signal_while_it_starts() {
    let scratch = tempfile::tempdir().unwrap();
    let script = r#"mkfifo keys; (exec 3>keys; kill -TERM 1; sleep 10) & exec "$0" serve "$1" --api-key-file keys"#;
    let mut command = Command::new("unshare");
    command.args(["--user", "--map-root-user", "--pid", "--fork", "sh", "-c", script, env!("CARGO_BIN_EXE_verbatim")]);
    let output = command.arg(tiny_model("llama")).current_dir(&scratch).output().unwrap();
    assert_eq!(output.status.code(), Some(143), "{output:?}");
}
