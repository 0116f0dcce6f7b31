//! Downloads from a mock hub.

mod mock;

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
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
        let hub =
            Hub { endpoint: mock.endpoint.clone(), cache: Some(home.path().join("hub")), token: None, offline: false };
        Self { mock, hub, weights, home }
    }

    fn resolve(&self, model: &str, fetch: Fetch) -> Result<PathBuf> {
        self.hub.resolve(model, fetch, &mut |_| ())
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
    let folder = setup.hub.resolve(MODEL, Fetch::Everything, &mut |d| last = (d.file.into(), d.done, d.total)).unwrap();
    assert_eq!(last, (WEIGHTS.to_owned(), 100_000, 100_000));
    assert_eq!(listing(&folder), ["config.json", WEIGHTS, "tokenizer.json"]);
    assert_eq!(listing(setup.home.path()), ["hub"]);
    let commit = fs::read_to_string(setup.repository().join("refs/main")).unwrap();
    assert_eq!(folder, setup.repository().join("snapshots").join(commit));
    assert_eq!(fs::read_link(folder.join(WEIGHTS)).unwrap(), Path::new("../../blobs").join(sha256(&setup.weights)));
}

#[test]
fn the_index_chooses_the_shards() {
    let setup = Setup::new();
    let index = br#"{"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}"#;
    let files = [("model.safetensors.index.json", &index[..]), ("one.safetensors", b"1"), ("two.safetensors", b"2")];
    setup.mock.state().files.remove(WEIGHTS);
    setup.mock.state().files.extend(files.map(|(name, bytes)| (name.to_owned(), bytes.to_vec())));
    let names = listing(&setup.resolve("owner/name@refs/pr/1", Fetch::Everything).unwrap());
    assert_eq!(names, ["config.json", files[0].0, files[1].0, "tokenizer.json", files[2].0]);
    assert_eq!(setup.mock.state().requests[0].path, "/api/models/owner/name/revision/refs%2Fpr%2F1");
}

#[test]
fn a_cached_model_needs_no_network() {
    let mut setup = Setup::new();
    setup.hub.offline = true;
    assert!(setup.refusal(MODEL).contains("HF_HUB_OFFLINE"));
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
fn the_token_goes_to_the_hub_alone() {
    let mut setup = Setup::new();
    setup.hub.token = Some("secret".into());
    setup.assert_pulls();
    for request in &setup.mock.state().requests {
        let expected = (!request.path.starts_with("/large/")).then_some("Bearer secret");
        assert_eq!(request.authorization.as_deref(), expected, "{request:?}");
    }
}

#[test]
fn refusals_are_explained() {
    let setup = Setup::new();
    let answers = [
        (401, "GatedRepo", "gated: accept its terms"),
        (401, "RepoNotFound", "does not exist or is private"),
        (404, "RevisionNotFound", "no such revision"),
    ];
    for (status, code, expected) in answers {
        setup.mock.state().refusal = Some((status, code));
        assert!(setup.refusal(MODEL).contains(expected), "{code}");
    }
    setup.mock.state().refusal = None;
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

    assert!(Hub { offline: true, ..setup.hub.clone() }.resolve(MODEL, Fetch::Everything, &mut |_| ()).is_err());
    setup.assert_pulls();
    assert_eq!(setup.mock.downloads(), [0, 40_000]);
}
