//! Listing and removing what is in the cache.

use verbatim_checkpoint::Fetch;

use crate::{MODEL, Setup, WEIGHTS, listing};

fn names(setup: &Setup) -> Vec<String> {
    setup.hub.cached().unwrap().into_iter().map(|model| model.name).collect()
}

#[test]
fn removing_a_model_leaves_the_others_of_its_repository_whole() {
    let mut setup = Setup::new();
    setup.resolve(MODEL, Fetch::Settings).unwrap();
    assert!(names(&setup).is_empty(), "a model with no weights is listed");
    setup.offer(&[("name-Q8_0.gguf", b"eight"), ("name.Q4_K_M.gguf", b"four")]);
    for model in [MODEL, "owner/name:Q8_0", "owner/name:q4_k_m"] {
        setup.hub.pull(model, &mut |_| ()).unwrap();
    }
    setup.mock.state().commit = "b".repeat(40);
    setup.offer(&[(WEIGHTS, b"newer")]);
    setup.hub.pull("owner/name@refs/pr/1", &mut |_| ()).unwrap();
    assert_eq!(names(&setup), [MODEL, "owner/name:Q4_K_M", "owner/name:Q8_0", "owner/name@refs/pr/1"]);

    setup.hub.offline = true;
    let blobs = || listing(&setup.repository().join("blobs")).len();
    let before = blobs();
    for absent in ["owner/name:Q2_K", "owner/name@v9", "owner/other", "..", setup.home.path().to_str().unwrap()] {
        assert!(setup.hub.remove(absent).is_err(), "{absent}");
    }
    setup.hub.remove("owner/name:Q8_0").unwrap();
    setup.hub.remove(MODEL).unwrap();
    assert_eq!(names(&setup), ["owner/name:Q4_K_M", "owner/name@refs/pr/1"]);
    assert_eq!(blobs(), before - 2, "only the two files of weights were theirs alone");
    assert!(setup.hub.remove(MODEL).unwrap_err().to_string().contains("owner/name:Q4_K_M"));
    setup.hub.remove("owner/name:Q4_K_M").unwrap();
    assert!(setup.resolve("owner/name@refs/pr/1", Fetch::Everything).unwrap().join("tokenizer.json").is_file());
    setup.hub.remove("owner/name@refs/pr/1").unwrap();
    assert!(!setup.repository().exists());
}

#[test]
fn an_address_is_a_name_and_a_second_pull_fetches_nothing() {
    let setup = Setup::new();
    let pull = |model: &str| {
        let mut has_fetched = false;
        (setup.hub.pull(model, &mut |download| has_fetched |= download.is_fetched).unwrap(), has_fetched)
    };
    let (folder, has_fetched) = pull(&format!("{}/{MODEL}/tree/main", setup.mock.endpoint));
    assert!(has_fetched);
    assert_eq!(pull(MODEL), (folder, false));
    setup.offer(&[("a-Q8_0.gguf", b"a"), ("b-Q8_0.gguf", b"b")]);
    assert!(pull(&format!("{}/{MODEL}/blob/main/b-Q8_0.gguf", setup.mock.endpoint)).0.ends_with("b-Q8_0.gguf"));
}
