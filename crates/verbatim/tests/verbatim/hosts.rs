//! What Verbatim makes of a machine's driver, compilers and limits. `mock_nvidia.c` stands in for NVIDIA's libraries,
//! built by the C compiler that building Verbatim needs anyway.

use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::{env, fs};

use serde_json::Value;

use crate::support::{assert_mentions, command, text_model, tiny_model};

const DRIVERS_FREE_BYTES: u64 = 64 << 20;

#[derive(Clone, Copy)]
struct Gpu {
    /// As `cuDriverGetVersion` gives it.
    driver: u32,
    capability: u32,
    integrated: bool,
    init_status: u32,
}

const H100: Gpu = Gpu { driver: 13_000, capability: 90, integrated: false, init_status: 0 };

/// A copy of NVRTC: its file's name, its version, and the newest compute capability that it knows.
type Nvrtc = (&'static str, [u32; 2], u32);

const NVRTC_13: Nvrtc = ("libnvrtc.so.13", [13, 0], 121);
const NVRTC_12_9: Nvrtc = ("libnvrtc.so.12", [12, 9], 121);
const NVRTC_12_4: Nvrtc = ("libnvrtc.so.12", [12, 4], 90);

fn build(library: &Path, defines: &str) {
    let source = library.with_extension("c");
    fs::write(&source, include_str!("mock_nvidia.c")).unwrap();
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "-o"]).args([library, &source]);
    assert!(compiler.args(defines.split(' ').map(|define| format!("-D{define}"))).status().unwrap().success());
}

/// What `info --json` prints, and its log, with each of `compilers` in a folder of its own on the library path.
fn info(gpu: Gpu, compilers: &[Nvrtc]) -> (Value, String) {
    let output = run_beside(gpu, compilers, &["info", &tiny_model("llama"), "--json"]);
    let log = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{log}");
    (serde_json::from_slice(&output.stdout).unwrap(), log)
}

fn run_beside(gpu: Gpu, compilers: &[Nvrtc], arguments: &[&str]) -> Output {
    let Gpu { driver, capability, integrated, init_status } = gpu;
    let root = tempfile::tempdir().unwrap();
    let mut folders: Vec<PathBuf> = Vec::new();
    for (index, &(name, [major, minor], newest)) in compilers.iter().enumerate() {
        folders.push(root.path().join(index.to_string()));
        fs::create_dir(&folders[index]).unwrap();
        build(&folders[index].join(name), &format!("MAJOR={major} MINOR={minor} NEWEST_CAPABILITY={newest}"));
    }
    // The loader stops at a file that is no library, so these hide the real machine's copies.
    for name in ["libnvrtc.so", "libnvrtc.so.12", "libnvrtc.so.13"] {
        fs::write(root.path().join(name), []).unwrap();
    }
    let card = format!("CAPABILITY={capability} INTEGRATED={} FREE_BYTES={DRIVERS_FREE_BYTES}", u8::from(integrated));
    build(&root.path().join("libcuda.so"), &format!("DRIVER={driver} INIT_STATUS={init_status} {card}"));
    folders.push(root.path().into());

    let libraries = env::join_paths(folders).unwrap();
    command(arguments).env("LD_LIBRARY_PATH", libraries).env("VERBATIM_LOG", "debug").output().unwrap()
}

fn uses_the_gpu(info: &Value) -> bool {
    info["device"].as_str().unwrap().contains("Mock GPU")
}

#[test]
fn the_compiler_that_fits_the_driver_and_the_card_is_chosen() {
    let (old_driver, blackwell) = (Gpu { driver: 12_080, ..H100 }, Gpu { capability: 120, ..H100 });
    let toolkit = |version, newest| ("libnvrtc.so", version, newest);
    for (gpu, compilers, chosen) in [
        (old_driver, [NVRTC_13, NVRTC_12_9], "12.9"),
        (blackwell, [NVRTC_12_4, NVRTC_12_9], "12.9"),
        (blackwell, [toolkit([12, 4], 90), NVRTC_13], "13.0"),
        (H100, [toolkit([11, 8], 90), NVRTC_12_4], "12.4"),
        (H100, [toolkit([12, 4], 90), NVRTC_13], "13.0"),
    ] {
        let (info, log) = info(gpu, &compilers);
        assert!(uses_the_gpu(&info), "{log}");
        assert_mentions(&log, &format!("compiling kernels with NVRTC {chosen}"));
    }
}

#[test]
fn with_no_compiler_that_fits_auto_takes_the_cpu_and_names_the_package() {
    let (old_driver, blackwell) = (Gpu { driver: 12_080, ..H100 }, Gpu { capability: 120, ..H100 });
    for (gpu, compilers, cause, package) in [
        (old_driver, &[NVRTC_13][..], "NVRTC 13.0 is too new for a CUDA 12 driver", "nvidia-cuda-nvrtc-cu12"),
        (blackwell, &[NVRTC_12_4], "NVRTC 12.4 cannot compile for sm_120", "nvidia-cuda-nvrtc==13"),
        (H100, &[], "NVRTC is not on the library path", "nvidia-cuda-nvrtc==13"),
    ] {
        let (info, log) = info(gpu, compilers);
        assert!(!uses_the_gpu(&info), "{log}");
        ["WARN", cause, package].iter().for_each(|part| assert_mentions(&log, part));
    }
}

#[test]
fn a_gpu_that_does_not_open_is_a_warning_and_none_is_not() {
    const NO_DEVICE: u32 = 100;
    const STUB_LIBRARY: u32 = 34;
    // What the driver says when its device files are missing, as after a boot.
    const UNKNOWN: u32 = 999;
    for (gpu, cause, warns) in [
        (Gpu { init_status: NO_DEVICE, ..H100 }, "sees no GPU", false),
        (Gpu { init_status: STUB_LIBRARY, ..H100 }, "`stubs` folder", true),
        (Gpu { init_status: UNKNOWN, ..H100 }, "looking for a GPU", true),
        (Gpu { driver: 11_080, ..H100 }, "older than CUDA 12", true),
        (Gpu { capability: 75, ..H100 }, "sm_75", true),
    ] {
        let (info, log) = info(gpu, &[NVRTC_13]);
        assert_mentions(&log, cause);
        assert!(!uses_the_gpu(&info) && log.contains("WARN") == warns, "{log}");
    }
}

#[test]
fn an_integrated_gpu_has_the_hosts_available_memory() {
    let budget = |integrated| {
        let (info, log) = info(Gpu { capability: 121, integrated, ..H100 }, &[NVRTC_13]);
        assert!(uses_the_gpu(&info), "{log}");
        info["memory"]["budget"].as_u64().unwrap()
    };
    assert!(budget(false) <= DRIVERS_FREE_BYTES);
    assert!(budget(true) > 2 * DRIVERS_FREE_BYTES);
}

#[test]
fn the_precision_selects_an_arithmetic_where_the_checkpoint_and_the_card_have_fp8() {
    let said = |gpu: Gpu, model: &str, precision: &str| {
        let output = run_beside(gpu, &[NVRTC_13], &["info", &tiny_model(model), "--json", "--precision", precision]);
        String::from_utf8(if output.status.success() { output.stdout } else { output.stderr }).unwrap()
    };
    assert_mentions(&said(H100, "nemotron_h-modelopt", "checkpoint"), "\"cuda1fp8-sm90\"");
    assert_mentions(&said(H100, "nemotron_h-modelopt", "full"), "\"cuda1-sm90\"");
    assert_mentions(&said(H100, "llama", "checkpoint"), "\"cuda1-sm90\"");
    assert_mentions(&said(Gpu { capability: 80, ..H100 }, "nemotron_h-modelopt", "checkpoint"), "H100");
}

/// With no limit, even a tiny model maps over 2 GiB for its prompt cache.
#[test]
fn the_default_budget_fits_a_limit_on_the_address_space_or_the_data() {
    let scratch = tempfile::tempdir().unwrap();
    let model = text_model(scratch.path());
    for limit in ["-v", "-d"] {
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("ulimit {limit} {} && exec \"$@\"", 2 << 20), "sh", env!("CARGO_BIN_EXE_verbatim")]);
        shell.args(["run", &model, "--backend", "cpu", "--threads", "2", "--max-tokens", "4", "--prompt", "Hello"]);
        // The allocator reserves room for each thread, so their number must not follow the machine's.
        shell.env("RAYON_NUM_THREADS", "2").env("VERBATIM_CACHE", scratch.path());
        let output = shell.stdin(Stdio::null()).output().unwrap();
        assert!(output.status.success(), "ulimit {limit}: {}", String::from_utf8_lossy(&output.stderr));
    }
}
