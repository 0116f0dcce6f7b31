//! The ranks that rank 0 starts on its own machine. Each is `verbatim serve --rank R`, as a user could have typed it.

use std::env;
use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::ValueEnum;
use signal_hook::consts::{SIGINT, SIGTERM};
use verbatim_ranks::{Alarm, KEY_VARIABLE, Lobby};

use super::Opened;
use crate::device::Device;

/// Set for a rank that rank 0 started.
const CHILD_VARIABLE: &str = "VERBATIM_RANK_IS_CHILD";
const PAUSE_BETWEEN_LOOKS: Duration = Duration::from_millis(100);
/// Once the ranks have ended, a child has this many pauses to say why and exit.
const LOOKS_BEFORE_KILLING: usize = 30;

static EXECUTABLE: OnceLock<PathBuf> = OnceLock::new();

/// Names the program to start for each rank. Otherwise it is the `verbatim` on the `PATH`, since a library's own
/// executable is its caller's.
pub fn start_ranks_with(executable: PathBuf) {
    _ = EXECUTABLE.set(executable);
}

/// Starts every rank above 0, and a thread that watches them until they have exited.
pub fn start(lobby: &Lobby, own: &Device, model: Opened) -> Result<()> {
    let mut children = Vec::new();
    let started = (1..model.device.ranks()).try_for_each(|rank| {
        let mut command = command(rank, lobby, own, model);
        let program = command.get_program().display().to_string();
        command
            .spawn()
            .map(|child| children.push(child))
            .with_context(|| format!("cannot start {program} as rank {rank}"))
    });
    if let Err(cause) = &started {
        lobby.alarm().raise(cause.to_string());
    }
    let alarm = lobby.alarm().clone();
    thread::Builder::new().name("verbatim-children".to_owned()).spawn(move || watch(children, &alarm))?;
    started
}

/// Whether rank 0 started this process. If so, signals to stop are ignored from now on: a terminal or a service manager
/// sends them to all the processes, and rank 0 still needs this one to finish the open requests.
pub fn prepare_if_child() -> Result<bool> {
    let is_child = env::var_os(CHILD_VARIABLE).is_some();
    if is_child {
        for signal in [SIGINT, SIGTERM] {
            signal_hook::flag::register(signal, Arc::default())?;
        }
    }
    Ok(is_child)
}

fn command(rank: usize, lobby: &Lobby, own: &Device, model: Opened) -> Command {
    let Opened { name, device, weights, engine, .. } = model;
    let mut command = Command::new(EXECUTABLE.get().map_or(OsStr::new("verbatim"), |path| path.as_os_str()));
    command.arg("serve").stdin(Stdio::null()).stdout(Stdio::null());
    command.env(KEY_VARIABLE, lobby.meeting().key()).env(CHILD_VARIABLE, "1");

    let is_gpu = matches!(own, Device::Cuda(_));
    let gpu = device.gpu_of(rank);
    if is_gpu && (0..rank).any(|other| device.gpu_of(other) == gpu) {
        // NCCL refuses two ranks on one GPU, unless it takes them to be on different machines.
        command.env("NCCL_HOSTID", format!("verbatim-rank-{rank}"));
    }
    let numbers = [
        ("--tp", Some(device.ranks())),
        ("--rank", Some(rank)),
        ("--master-port", Some(lobby.meeting().address().port().into())),
        ("--devices", is_gpu.then_some(gpu)),
        ("--threads", device.threads),
        ("--bits", weights.bits),
        ("--group-size", weights.bits.and(weights.group_size)),
        ("--drafter-bits", engine.drafter_bits),
        ("--draft-window", engine.draft_window),
        ("--context", engine.context),
    ];
    command.args(numbers.into_iter().filter_map(|(flag, number)| Some(format!("{flag}={}", number?))));
    command.args(["--backend", if is_gpu { "cuda" } else { "cpu" }]);
    let precision = device.precision.and_then(|precision| precision.to_possible_value());
    command.args(precision.map(|precision| format!("--precision={}", precision.get_name())));
    command.args(weights.random_weights.then_some("--random-weights"));
    if engine.no_drafts {
        command.arg("--no-drafts");
    } else {
        command.args(engine.drafter.as_ref().map(|drafter| format!("--drafter={drafter}")));
        command.args(engine.draft_vocab.iter().flat_map(|path| [OsStr::new("--draft-vocab"), path.as_os_str()]));
    }
    command.args(["--", name]);
    command
}

/// Raises the alarm if a child exits early, which nothing else would notice before it has connected. After the end, kills
/// those that hang.
fn watch(mut children: Vec<Child>, alarm: &Alarm) {
    let exit_of = |child: &mut Child| child.try_wait().ok().flatten();
    while alarm.wait_for(PAUSE_BETWEEN_LOOKS).is_none() {
        for (rank, child) in (1..).zip(&mut children) {
            if let Some(status) = exit_of(child) {
                alarm.raise(format!("rank {rank} is gone: it ended with {status}"));
            }
        }
    }
    for _ in 0..LOOKS_BEFORE_KILLING {
        children.retain_mut(|child| exit_of(child).is_none());
        if children.is_empty() {
            return;
        }
        thread::sleep(PAUSE_BETWEEN_LOOKS);
    }
    for mut child in children {
        drop(child.kill().and_then(|()| child.wait()));
    }
}
