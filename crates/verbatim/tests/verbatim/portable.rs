//! The Vulkan and Metal back end as users meet it. `tools/lavapipe.sh` provides a device for these tests.

use std::path::Path;
use std::sync::LazyLock;

use serde_json::Value;
use verbatim_engine::{Options, Programs, plan};
use verbatim_models::LoadOptions;
use verbatim_portable::{Api, BindingLimits, Portable, Software};

use crate::support::{assert_mentions, command, tiny_model, verbatim};

const BACKEND: &str = if cfg!(target_vendor = "apple") { "metal" } else { "vulkan" };

pub fn portable() -> Portable {
    static DEVICE: LazyLock<Portable> = LazyLock::new(|| Portable::new(Api::NATIVE, Software::Allowed).unwrap());
    DEVICE.clone()
}

/// Most of a tiny model's matrices are then cut into pieces, and its wide steps into slices.
pub fn with_small_bindings() -> Portable {
    portable().with_binding_limits(BindingLimits { weights: 40 << 10, scratch: 1 << 20, ..portable().binding_limits() })
}

fn info(backend: &str, driver: Option<&str>) -> (Option<Value>, String) {
    let mut command = command(&["info", &tiny_model("llama"), "--json", "--backend", backend]);
    let output = command.envs(driver.map(|driver| ("VK_DRIVER_FILES", driver))).output().unwrap();
    (serde_json::from_slice(&output.stdout).ok(), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn the_api_of_another_system_is_refused_by_name() {
    let (info, log) = info(if BACKEND == "metal" { "vulkan" } else { "metal" }, None);
    assert!(info.is_none());
    assert_mentions(&log, &format!("this system has {}", Api::NATIVE));
}

#[test]
#[ignore = "needs tools/lavapipe.sh"]
fn portable_lavapipe_is_taken_only_when_it_is_named() {
    assert_eq!(info("vulkan", None).0.unwrap()["arithmetic"], "portable-1");
    assert_ne!(info("auto", None).0.unwrap()["arithmetic"], "portable-1");
}

#[test]
#[ignore = "needs tools/lavapipe.sh"]
fn portable_lavapipe_that_does_not_fuse_is_refused() {
    let (info, log) = info("vulkan", Some(&std::env::var("VERBATIM_UNFUSED_DRIVER").unwrap()));
    assert!(info.is_none());
    assert_mentions(&log, "cannot compute portable-1: it does not fuse multiply-adds");
}

#[test]
#[ignore = "needs a Vulkan or Metal device"]
fn portable_pools_and_the_context_are_held_to_the_binding_limit() {
    let program = verbatim_models::load(Path::new(&tiny_model("llama")), &LoadOptions::default()).unwrap().program;
    let options = Options { memory_bytes: Some(1 << 30), ..Options::for_cpu(1 << 16) };
    let planned = |state: usize| {
        let device = portable().with_binding_limits(BindingLimits { state, ..portable().binding_limits() });
        plan(&device, Programs::alone(&program), &options).unwrap()
    };
    let (ample, limited) = (planned(128 << 20), planned(1 << 20));
    assert_eq!(ample.context, 1 << 16);
    assert!((256..1 << 16).contains(&limited.context), "{limited:?}");
    assert!(limited.pool_bytes <= program.caches().len() << 20, "{limited:?}");
}

#[test]
#[ignore = "needs a Vulkan or Metal device, and downloads SmolLM2-135M-Instruct"]
fn portable_receipts_of_smollm2_replay_on_the_cpu() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let receipt = file.path().to_str().unwrap();
    let model =
        ["run", "HuggingFaceTB/SmolLM2-135M-Instruct", "--bits", "4", "--context", "256", "--memory-gib", "0.5"];
    let request = ["--prompt", "What is the capital of France?", "--seed", "1", "--temperature", "0.5"];
    let reply = verbatim(
        0,
        &[&model[..], &request, &["--max-tokens", "10", "--backend", BACKEND, "--receipt", receipt]].concat(),
    );
    assert_mentions(&reply, "Paris");
    assert_mentions(&std::fs::read_to_string(receipt).unwrap(), "portable-1");
    verbatim(0, &["replay", receipt, "--backend", "cpu"]);
}
