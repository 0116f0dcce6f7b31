//! Downloads from a mock hub.

mod gguf;
mod inventory;
mod mock;

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant, SystemTime};
use std::{env, fs, thread};

use tempfile::TempDir;
use verbatim_checkpoint::{Fetch, Hub, Result};

use crate::mock::{Fault, Mock, sha256};

const MODEL: &str = "owner/name";
const WEIGHTS: &str = "model.safetensors";

struct Setup {
    mock: Mock,
    hub: Hub,
    weights: Vec<u8>,
    /// Holds the cache and nothing else.
    home: TempDir,
}

impl Setup {
    fn new() -> Self {
        let weights: Vec<u8> = (0..100_000_u32).map(|index| (index % 251) as u8).collect();
        let unwanted = ["pytorch_model.bin", "consolidated.safetensors", "onnx/config.json", "../../../../config.json"];
        let mut files = vec![(WEIGHTS, &weights[..]), ("config.json", b"{}"), ("tokenizer.json", b"{ }")];
        files.extend(unwanted.map(|name| (name, &b"unwanted"[..])));
        let (mock, home) = (Mock::start(&files), tempfile::tempdir().unwrap());
        let hub = Hub {
            endpoint: mock.endpoint.clone(),
            cache: Some(home.path().join("hub")),
            token: None,
            offline: false,
            question_timeout: Duration::from_secs(60),
            download_timeout: Duration::from_secs(60),
            uses_links: true,
            ollama_stores: vec![home.path().join("ollama")],
        };
        Self { mock, hub, weights, home }
    }

    fn resolve(&self, model: &str, fetch: Fetch) -> Result<PathBuf> {
        Ok(self.hub.open(model, fetch, &mut |_| ())?.location().to_owned())
    }

    fn refusal(&self, model: &str) -> String {
        self.resolve(model, Fetch::Everything).unwrap_err().to_string()
    }

    #[track_caller]
    fn assert_pulls(&self) -> PathBuf {
        let folder = self.hub.pull(MODEL, &mut |_| ()).unwrap();
        assert!(fs::read(folder.join(WEIGHTS)).unwrap() == self.weights);
        folder
    }

    fn offer(&self, files: &[(&str, &[u8])]) {
        self.mock.state().files.extend(files.iter().map(|(name, bytes)| ((*name).to_owned(), bytes.to_vec())));
    }

    fn repository(&self) -> PathBuf {
        self.home.path().join("hub/models--owner--name")
    }

    fn partial(&self) -> PathBuf {
        self.repository().join(format!("blobs/{}.incomplete", sha256(&self.weights)))
    }
}

fn listing(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> =
        fs::read_dir(folder).unwrap().map(|e| e.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn only_needed_files_are_fetched_into_the_shared_layout() {
    let setup = Setup::new();
    assert_eq!(listing(&setup.resolve(MODEL, Fetch::Settings).unwrap()), ["config.json", "tokenizer.json"]);
    let mut last = (String::new(), 0, 0);
    let files = setup.hub.open(MODEL, Fetch::Everything, &mut |d| last = (d.file.into(), d.done, d.total)).unwrap();
    let folder = files.location().to_owned();
    assert_eq!(last, (WEIGHTS.to_owned(), 100_000, 100_000));
    assert_eq!(listing(&folder), ["config.json", WEIGHTS, "tokenizer.json"]);
    assert_eq!(listing(setup.home.path()), ["hub"]);
    let commit = fs::read_to_string(setup.repository().join("refs/main")).unwrap();
    assert_eq!(files.commit(), Some(commit.as_str()));
    assert_eq!(folder, setup.repository().join("snapshots").join(commit));
    assert_eq!(fs::read_link(folder.join(WEIGHTS)).unwrap(), Path::new("../../blobs").join(sha256(&setup.weights)));
}

#[test]
fn the_index_chooses_the_shards() {
    let setup = Setup::new();
    let index = br#"{"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}"#;
    let files = [("model.safetensors.index.json", &index[..]), ("one.safetensors", b"1"), ("two.safetensors", b"2")];
    setup.mock.state().files.remove(WEIGHTS);
    setup.offer(&files);
    let names = listing(&setup.resolve("owner/name@refs/pr/1", Fetch::Everything).unwrap());
    assert_eq!(names, ["config.json", files[0].0, files[1].0, "tokenizer.json", files[2].0]);
    assert_eq!(setup.mock.state().requests[0].path, "/api/models/owner/name/revision/refs%2Fpr%2F1");
}

#[test]
fn a_cached_model_needs_no_network() {
    let mut setup = Setup::new();
    setup.hub.offline = true;
    let miss = setup.refusal(MODEL);
    assert!(miss.contains("HF_HUB_OFFLINE") && miss.contains(setup.repository().to_str().unwrap()), "{miss}");
    assert!(setup.mock.state().requests.is_empty());
    setup.hub.offline = false;
    let folder = setup.assert_pulls();
    setup.mock.state().requests.clear();
    for model in [MODEL.to_owned(), format!("{MODEL}@{}", "a".repeat(40))] {
        assert_eq!(setup.resolve(&model, Fetch::Everything).unwrap(), folder);
    }
    assert!(setup.mock.state().requests.is_empty());

    fs::remove_file(folder.join("tokenizer.json")).unwrap();
    setup.mock.state().refusal = Some((503, ""));
    assert_eq!(setup.resolve(MODEL, Fetch::Everything).unwrap(), folder);
}

#[test]
fn a_cache_that_another_tool_part_filled_is_completed_once_at_its_own_commit() {
    let setup = Setup::new();
    let folder = setup.assert_pulls();
    fs::remove_dir_all(setup.repository().join(".no_exist")).unwrap();
    let left_out: [(&str, &[u8]); 4] = [
        ("generation_config.json", b"{\"eos_token_id\": 7}"),
        ("additional_chat_templates/tool_use.jinja", b"tools"),
        (
            "model.safetensors.index.json",
            br#"{"weight_map": {"a": "model.safetensors", "b": "model_mtp.safetensors"}}"#,
        ),
        ("model_mtp.safetensors", b"head"),
    ];
    setup.offer(&left_out);
    setup.mock.state().requests.clear();
    assert_eq!(setup.resolve(MODEL, Fetch::Everything).unwrap(), folder);
    for (name, bytes) in left_out {
        assert_eq!(fs::read(folder.join(name)).unwrap(), bytes);
    }
    assert_eq!(setup.mock.state().requests[0].path, format!("/api/models/owner/name/revision/{}", "a".repeat(40)));

    setup.mock.state().requests.clear();
    setup.resolve(MODEL, Fetch::Everything).unwrap();
    assert!(setup.mock.state().requests.is_empty());
}

#[test]
fn a_rate_limit_is_waited_out_as_the_hub_asks() {
    let soon = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(3));
    let limits = [
        ("/api/", format!("retry-after: {soon}\r\n")),
        ("/api/", "ratelimit: \"api\";r=0;t=2\r\n".to_owned()),
        ("/owner/", "retry-after: 2\r\nratelimit: \"resolvers\";r=9;t=9999\r\n".to_owned()),
        ("/large/", "retry-after: 2\r\n".to_owned()),
    ];
    thread::scope(|scope| {
        for (path, headers) in limits {
            scope.spawn(move || {
                let (setup, started) = (Setup::new(), Instant::now());
                setup.mock.state().answers.push_back((path, 429, headers));
                setup.assert_pulls();
                assert!(setup.mock.state().answers.is_empty() && started.elapsed() >= Duration::from_secs(2));
            });
        }
    });
    let setup = Setup::new();
    setup.mock.state().answers.push_back(("/api/", 429, "retry-after: 86399\r\n".into()));
    assert!(setup.refusal(MODEL).contains("a wait of 86400 s: try again later"));
}

#[test]
fn a_listing_that_fails_for_a_moment_is_asked_for_again() {
    let setup = Setup::new();
    setup.mock.state().answers.extend([("/api/", 502, String::new()), ("/api/", 503, String::new())]);
    setup.assert_pulls();
}

#[test]
fn a_redirect_within_the_hub_keeps_the_token_however_it_is_spelt() {
    let prefixes: [fn(&str) -> String; 3] =
        [str::to_owned, |endpoint| endpoint.replace("http:", ""), |_| "../../../..".to_owned()];
    for prefix in prefixes {
        let mut setup = Setup::new();
        setup.hub.token = Some("secret".into());
        setup.mock.state().redirect_prefix = prefix(&setup.mock.endpoint);
        assert_eq!(fs::read(setup.assert_pulls().join("config.json")).unwrap(), b"{}");
        for request in &setup.mock.state().requests {
            let expected = (!request.path.starts_with("/large/")).then_some("Bearer secret");
            assert_eq!(request.authorization.as_deref(), expected, "{request:?}");
        }
    }
}

#[test]
fn a_mirror_that_redirects_to_another_port_is_followed_without_the_token() {
    let (mut setup, mirror) = (Setup::new(), Mock::start(&[]));
    mirror.state().moved_to = Some(setup.mock.endpoint.clone());
    (setup.hub.endpoint, setup.hub.token) = (mirror.endpoint.clone(), Some("secret".into()));
    setup.assert_pulls();
    assert!(mirror.state().requests.iter().all(|request| request.authorization.is_some()));
    assert!(setup.mock.state().requests.iter().all(|request| request.authorization.is_none()));

    mirror.state().moved_to = Some(mirror.endpoint.clone());
    assert!(setup.refusal("owner/other").contains("redirects without end"));
}

#[test]
fn a_file_that_the_index_names_and_the_repository_lacks() {
    let (index, setup) = ("model.safetensors.index.json", Setup::new());
    setup.offer(&[(index, br#"{"weight_map": {"a": "model.safetensors", "b": "model_mtp.safetensors"}}"#)]);
    let folder = setup.assert_pulls();
    setup.mock.state().requests.clear();
    assert_eq!(setup.resolve(MODEL, Fetch::Everything).unwrap(), folder);
    assert!(setup.mock.state().requests.is_empty());

    let setup = Setup::new();
    setup.mock.state().files.remove(WEIGHTS);
    setup.offer(&[(index, br#"{"weight_map": {"a": "a.safetensors", "b": "b.safetensors"}}"#), ("a.safetensors", b"")]);
    assert!(setup.refusal(MODEL).contains("lacks b.safetensors"));
    assert!(setup.mock.downloads().is_empty());
}

#[test]
fn the_listing_that_hugging_faces_tools_keep_says_whether_a_cache_is_complete() {
    let setup = Setup::new();
    let folder = setup.assert_pulls();
    fs::remove_dir_all(setup.repository().join(".no_exist")).unwrap();
    fs::create_dir(setup.repository().join("trees")).unwrap();
    let requests_with = |more: &str| {
        let files = format!(r#"{{"config.json": {{}}, "tokenizer.json": {{}}, "{WEIGHTS}": {{}}, "{more}": {{}}}}"#);
        let path = setup.repository().join(format!("trees/{}.json", "a".repeat(40)));
        fs::write(path, format!(r#"{{"format_version": 1, "files": {files}}}"#)).unwrap();
        setup.offer(&[(more, b"more")]);
        setup.mock.state().requests.clear();
        setup.resolve(MODEL, Fetch::Everything).unwrap();
        setup.mock.state().requests.len()
    };
    assert_eq!(requests_with("README.md"), 0);
    for name in ["additional_chat_templates/tool_use.jinja", "additional_chat_templates/rag.jinja"] {
        requests_with(name);
        assert_eq!(fs::read(folder.join(name)).unwrap(), b"more");
    }
}

#[test]
fn a_companion_that_is_known_to_be_missing_and_cannot_be_fetched_is_an_error() {
    let setup = Setup::new();
    fs::remove_file(setup.assert_pulls().join("tokenizer.json")).unwrap();
    setup.mock.state().answers.push_back(("/owner/", 401, "x-error-code: GatedRepo\r\n".into()));
    let message = setup.refusal(MODEL);
    assert!(["lacks tokenizer.json", "gated", "HF_HUB_OFFLINE=1"].iter().all(|it| message.contains(it)), "{message}");
}

#[test]
fn a_cache_in_which_nothing_can_be_locked_is_still_filled() {
    let setup = Setup::new();
    fs::create_dir(setup.home.path().join("hub")).unwrap();
    fs::write(setup.home.path().join("hub/.locks"), "").unwrap();
    setup.assert_pulls();
}

#[test]
fn a_file_that_needs_xet_is_refused_before_any_weights_are_fetched() {
    let setup = Setup::new();
    let index = br#"{"weight_map": {"a": "first.safetensors", "b": "huge.safetensors"}}"#;
    setup.mock.state().files.remove(WEIGHTS);
    setup.offer(&[("model.safetensors.index.json", index), ("first.safetensors", b"1"), ("huge.safetensors", b"2")]);
    setup.mock.state().huge_size = 51_000_000_000;
    assert!(setup.refusal(MODEL).contains("huge.safetensors has 51.0 GB, and the hub serves a file over 50 GB only"));
    assert!(setup.mock.downloads().is_empty());
}

#[test]
fn without_links_a_snapshot_holds_the_files_and_older_ones_keep_theirs() {
    let mut setup = Setup::new();
    let older = setup.assert_pulls();
    setup.hub.uses_links = false;
    setup.mock.state().commit = "b".repeat(40);
    setup.offer(&[("tokenizer.json", b"{  }")]);
    let newer = setup.assert_pulls();
    assert!(listing(&newer).iter().all(|name| !newer.join(name).is_symlink()));
    assert!(listing(&older).iter().all(|name| older.join(name).is_file()));
}

#[test]
fn a_silent_download_is_given_up_after_its_timeout_and_resumed() {
    let mut setup = Setup::new();
    setup.hub.download_timeout = Duration::from_millis(500);
    setup.mock.state().faults.push_back(Fault::StallAfter(1000));
    setup.assert_pulls();
    assert_eq!(setup.mock.downloads()[..2], [0, 1000]);
}

#[test]
fn broken_connections_are_resumed() {
    let setup = Setup::new();
    setup.mock.state().faults.extend([
        Fault::CloseAfter(1000),
        Fault::Status(503),
        Fault::CloseAfter(500),
        Fault::IgnoreRange,
    ]);
    setup.assert_pulls();
    assert_eq!(setup.mock.downloads(), [0, 1000, 1000, 1500]);
}

#[test]
fn wrong_bytes_never_enter_a_snapshot() {
    let setup = Setup::new();
    setup.mock.state().faults.push_back(Fault::FlipAByte);
    assert!(setup.refusal(MODEL).contains("model.safetensors does not have the hash"));
    assert!(!setup.repository().join("snapshots").join("a".repeat(40)).join(WEIGHTS).exists());

    fs::write(setup.partial(), b"left by something else").unwrap();
    let folder = setup.assert_pulls();
    assert_eq!(setup.mock.downloads(), [0, 22, 0]);

    fs::write(folder.join(WEIGHTS), b"damaged on disk").unwrap();
    setup.assert_pulls();
}

#[test]
fn a_failed_update_leaves_the_old_revision_in_use() {
    let mut setup = Setup::new();
    let old = setup.assert_pulls();
    setup.weights.reverse();
    setup.mock.state().files.insert(WEIGHTS.into(), setup.weights.clone());
    setup.mock.state().commit = "b".repeat(40);
    setup.mock.state().faults.push_back(Fault::Status(403));
    assert!(setup.hub.pull(MODEL, &mut |_| ()).is_err());
    assert_eq!(setup.resolve(MODEL, Fetch::Everything).unwrap(), old);
    assert_eq!(setup.assert_pulls(), setup.resolve(MODEL, Fetch::Everything).unwrap());
}

#[test]
fn two_pulls_at_once_download_once() {
    let setup = Setup::new();
    thread::scope(|scope| [(); 2].map(|()| scope.spawn(|| setup.assert_pulls())).map(|pull| pull.join().unwrap()));
    assert_eq!(setup.mock.downloads(), [0]);
}

#[test]
fn a_refusal_names_who_refused_and_gives_the_reason() {
    let said = |reason: &str| format!("x-error-message: {reason}\r\n");
    let cases = [
        ("/api/", 403, said("Access to this resource is disabled."), "Access to this resource is disabled."),
        ("/api/", 401, said("OAuth token has expired"), "run `hf auth login`"),
        ("/owner/", 404, String::new(), "lacks tokenizer.json"),
        ("/large/", 401, String::new(), "localhost"),
    ];
    for (path, status, headers, expected) in cases {
        let mut setup = Setup::new();
        setup.hub.token = Some("secret".into());
        setup.mock.state().answers.push_back((path, status, headers));
        let message = setup.refusal(MODEL);
        assert!(message.contains(expected) && !message.contains("does not exist"), "{message}");
    }
    let mut setup = Setup::new();
    setup.hub.endpoint = setup.mock.endpoint.replace("http://", "");
    assert!(setup.refusal(MODEL).contains("HF_ENDPOINT must start with"));
}

#[test]
fn refusals_are_explained() {
    let mut setup = Setup::new();
    let answers = [
        (401, "GatedRepo", "gated: accept its terms"),
        (401, "RepoNotFound", "does not exist or is private"),
        (404, "RevisionNotFound", "no such revision"),
    ];
    for (status, code, expected) in answers {
        setup.mock.state().refusal = Some((status, code));
        assert!(setup.refusal(MODEL).contains(expected), "{code}");
    }
    setup.hub.token = Some("stale".into());
    setup.mock.state().refusal = Some((401, ""));
    assert!(setup.refusal(MODEL).contains("invalid or has expired"));
    setup.mock.state().refusal = None;
    assert!(setup.refusal("owner/name@nope").contains("no such revision"));
    for model in ["name", "./absent", "a/b/c", "../b", "a/b@../c", "a/b@", "a--b/c"] {
        assert!(setup.refusal(model).contains("neither a folder nor"), "{model}");
    }
    setup.mock.state().commit = "../../../outside".into();
    assert!(setup.refusal(MODEL).contains("no valid commit"));
    assert!(listing(setup.home.path()).is_empty());
}

/// The test runs itself as the process to be killed.
#[test]
fn a_killed_download_is_resumed() {
    const ROLE: &str = "VERBATIM_TEST_PULLS_UNTIL_KILLED";
    if env::var_os(ROLE).is_some() {
        panic!("the download should have stalled: {:?}", Hub::from_env().pull(MODEL, &mut |_| ()));
    }
    let setup = Setup::new();
    setup.mock.state().faults.push_back(Fault::StallAfter(40_000));
    let mut child = Command::new(env::current_exe().unwrap())
        .args(["--exact", "a_killed_download_is_resumed"])
        .envs([(ROLE, "1"), ("HF_ENDPOINT", &setup.mock.endpoint), ("HF_TOKEN", "none"), ("HF_HUB_OFFLINE", "0")])
        .env("HF_HUB_CACHE", setup.home.path().join("hub"))
        .stdout(Stdio::null())
        .spawn()
        .unwrap();
    let deadline = Instant::now() + Duration::from_secs(30);
    while !setup.partial().metadata().is_ok_and(|file| file.len() == 40_000) && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(5));
    }
    child.kill().unwrap();
    child.wait().unwrap();

    assert!(Hub { offline: true, ..setup.hub.clone() }.open(MODEL, Fetch::Everything, &mut |_| ()).is_err());
    setup.assert_pulls();
    assert_eq!(setup.mock.downloads(), [0, 40_000]);
}
