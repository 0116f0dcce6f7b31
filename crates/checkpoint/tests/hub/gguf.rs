//! GGUF models by their tags on the hub, and by their names in Ollama's store, with their projectors.

use std::fs;
use std::path::Path;

use serde_json::json;
use verbatim_checkpoint::{Fetch, Hub};

use crate::Setup;

/// A GGUF with no keys and no tensors.
const EMPTY: &[u8] = b"GGUF\x03\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0";
const FILES: [&str; 9] = [
    "BF16/m-BF16-00001-of-00002.gguf",
    "BF16/m-BF16-00002-of-00002.gguf",
    "m-IQ4_XS.gguf",
    "m-Q6_K-00001-of-00002.gguf",
    "m-Q8_0.gguf",
    "m-UD-Q4_K_M.gguf",
    "m.f16.gguf",
    "Q8_0/mmproj-Q8_0.gguf",
    "../escaped-Q2_K.gguf",
];

fn repository_of(names: &[&str]) -> Setup {
    let setup = Setup::new();
    setup.mock.state().files = names.iter().map(|name| ((*name).to_owned(), EMPTY.to_vec())).collect();
    setup
}

impl Setup {
    /// The path of the model's first file in its snapshot.
    fn chosen(&self, model: &str) -> String {
        let path = self.resolve(model, Fetch::Everything).unwrap();
        path.strip_prefix(self.repository().join("snapshots").join("a".repeat(40))).unwrap().display().to_string()
    }

    fn sees(&self, model: &str) -> bool {
        self.hub.open(model, Fetch::Everything, &mut |_| ()).unwrap().config().unwrap().has("vision_config")
    }
}

#[test]
fn a_tag_chooses_a_file_with_all_its_parts_and_then_needs_no_hub() {
    let mut setup = repository_of(&FILES);
    let cases =
        [("", FILES[5]), (":q8_0", FILES[4]), (":BF16", FILES[0]), (":F16", FILES[6]), (":IQ4_XS@main", FILES[2])];
    for offline in [false, true] {
        setup.hub.offline = offline;
        for (tag, expected) in cases {
            assert_eq!(setup.chosen(&format!("owner/name{tag}")), expected);
        }
    }
    let first = setup.resolve("owner/name:BF16", Fetch::Everything).unwrap();
    assert!(first.with_file_name("m-BF16-00002-of-00002.gguf").is_file());
    setup.hub.offline = false;
    assert_eq!(setup.hub.pull("owner/name:BF16", &mut |_| ()).unwrap(), first);
}

#[test]
fn what_was_fetched_before_does_not_decide_what_a_bare_name_means() {
    let setup = repository_of(&FILES);
    assert_eq!([setup.chosen("owner/name:Q8_0"), setup.chosen("owner/name")], [FILES[4], FILES[5]]);
    assert_eq!(repository_of(&FILES[..5]).chosen("owner/name"), FILES[4]);
}

#[test]
fn a_tag_that_fits_nothing_is_explained() {
    let setup = repository_of(&FILES);
    for (tag, expected) in [
        ("Q4_K", r#"no GGUF with Q4_K in its name, only ["BF16/m-BF16-00001-of-00002.gguf", "m-IQ4_XS.gguf""#),
        ("Q2_K", "no GGUF with Q2_K"),
        ("Q6_K", "the repository lacks m-Q6_K-00002-of-00002.gguf"),
        ("../x", "neither a folder nor"),
    ] {
        let refusal = setup.refusal(&format!("owner/name:{tag}"));
        assert!(refusal.contains(expected), "{refusal}");
    }
    assert!(Setup::new().refusal("owner/name:Q4_0").contains("it has no GGUF files"));
    assert!(setup.refusal("models/m.gguf").contains("models/m.gguf: there is no such file"));
}

#[test]
fn ollamas_models_are_found_by_its_names() {
    let setup = Setup::new();
    let (Hub { ollama_stores, .. }, hash) = (&setup.hub, "7".repeat(64));
    let write = |path: &str, bytes: &[u8]| {
        let path = ollama_stores[0].join(path);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(&path, bytes)).map(|()| path).unwrap()
    };
    let blob = write(&format!("blobs/sha256-{hash}"), EMPTY);
    let manifest = |place: &str, layers: &[(&str, &str)]| {
        let layer = |(kind, hash): &(&str, &str)| json!({"mediaType": format!("application/vnd.ollama.image.{kind}"), "digest": format!("sha256:{hash}")});
        write(
            &format!("manifests/{place}"),
            json!({"layers": Vec::from_iter(layers.iter().map(layer))}).to_string().as_bytes(),
        );
    };
    for (name, place) in [
        ("qwen3", "registry.ollama.ai/library/qwen3/latest"),
        ("llama3.2:3b", "registry.ollama.ai/library/llama3.2/3b"),
        ("hf.co/owner/name:Q8_0", "hf.co/owner/name/Q8_0"),
    ] {
        manifest(place, &[("template", "0"), ("model", &hash)]);
        assert_eq!(setup.resolve(name, Fetch::Everything).unwrap(), blob);
    }
    manifest("registry.ollama.ai/library/a/latest", &[("model", "../../secret")]);
    manifest("registry.ollama.ai/library/b/latest", &[("model", &hash), ("adapter", &hash)]);
    for (name, expected) in
        [("a", "no GGUF model"), ("b", "an adapter"), ("qwen3:8b", "Ollama has no model of that name")]
    {
        assert!(setup.refusal(name).contains(expected), "{name}");
    }

    let hashes = ["8", "9"].map(|digit| digit.repeat(64));
    let [model, _] = [0, 1].map(|index| write(&format!("blobs/sha256-{}", hashes[index]), &seeing_model()[index]));
    manifest("registry.ollama.ai/library/c/latest", &[("model", &hashes[0])]);
    assert!(!setup.sees("c"));
    manifest("registry.ollama.ai/library/c/latest", &[("model", &hashes[0]), ("projector", &hashes[1])]);
    assert!(setup.sees("c") && setup.sees(model.to_str().unwrap()));
    assert!(setup.mock.state().requests.is_empty());
}

/// A tiny Qwen3.5 and its projector.
fn seeing_model() -> [Vec<u8>; 2] {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../testdata/gguf/vision/qwen3_5_vl");
    ["qwen3_5_vl-Q4_0.gguf", "mmproj-F16.gguf"].map(|name| fs::read(folder.join(name)).unwrap())
}

#[test]
fn one_projector_comes_with_a_model_that_can_use_it() {
    let ([model, projector], mut setup) = (seeing_model(), repository_of(&["m-Q8_0.gguf", "mmproj-Q8_0.gguf"]));
    let bytes = model.len() + projector.len();
    setup.mock.state().files.extend([("Q4_0/m-Q4_0.gguf".into(), model), ("mmproj-F16.gguf".into(), projector)]);
    let snapshot = setup.repository().join("snapshots").join("a".repeat(40));
    let fetched = || ["F16", "Q8_0"].map(|tag| snapshot.join(format!("mmproj-{tag}.gguf")).exists());
    setup.chosen("owner/name:Q8_0");
    assert_eq!(fetched(), [false, false]);
    assert!(setup.sees("owner/name:Q4_0"));
    assert_eq!(fetched(), [true, false]);

    // As if another tool had fetched the model alone.
    fs::remove_file(snapshot.join("mmproj-F16.gguf")).unwrap();
    for (offline, sees) in [(true, false), (false, true), (true, true)] {
        setup.hub.offline = offline;
        assert_eq!(setup.sees("owner/name:Q4_0"), sees);
    }
    setup.hub.remove("owner/name:Q8_0").unwrap();
    assert_eq!(setup.hub.cached().unwrap()[0].bytes, bytes as u64);
}

#[test]
fn the_hub_is_asked_once_about_a_projector_that_it_lacks() {
    let ([model, _], setup) = (seeing_model(), repository_of(&[]));
    setup.mock.state().files.extend([("m-Q4_0.gguf".into(), model)]);
    assert!(!setup.sees("owner/name:Q4_0"));
    setup.mock.state().requests.clear();
    assert!(!setup.sees("owner/name:Q4_0"));
    assert!(setup.mock.state().requests.is_empty());
}
