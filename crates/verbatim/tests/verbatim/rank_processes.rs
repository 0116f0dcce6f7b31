//! Ranks that are processes, which meet on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};
use std::{fs, thread};

use serde_json::{Value, json};

use crate::adapters::adapter;
use crate::ranks::request;
use crate::receipts::replay;
use crate::support::{assert_mentions, command, copy_folder, exchange, testdata, tiny_model};
use crate::updates::two_versions;

/// The bound on a failure's way to clients and to the other ranks.
const HALF_A_MINUTE: Duration = Duration::from_secs(30);
const KEY: &str = "VERBATIM_RANK_KEY";

/// A `verbatim serve`, whose log is read as it comes.
struct Process {
    child: Child,
    lines: Receiver<String>,
    log: String,
}

/// On the CPU, unless `arguments` name a back end.
fn serve(arguments: &[&str]) -> Command {
    let mut command = command(&["serve", "--port", "0", "--threads", "1"]);
    command.args(arguments).env_remove(KEY).env("NCCL_SOCKET_IFNAME", "lo");
    if !arguments.contains(&"--backend") {
        command.args(["--backend", "cpu"]);
    }
    command
}

impl Process {
    fn start(command: &mut Command) -> Self {
        let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
        let (log, (sender, lines)) = (BufReader::new(child.stderr.take().unwrap()), mpsc::channel());
        thread::spawn(move || log.lines().for_each(|line| drop(sender.send(line.unwrap()))));
        Self { child, lines, log: String::new() }
    }

    /// The rest of the log's line that has `text`.
    #[track_caller]
    fn wait_for(&mut self, text: &str) -> String {
        while !self.log.contains(text) {
            let line = self.lines.recv_timeout(4 * HALF_A_MINUTE);
            self.log += &line.unwrap_or_else(|_| panic!("{text:?} is not in {}", self.log));
            self.log.push('\n');
        }
        self.log.split_once(text).unwrap().1.lines().next().unwrap().to_owned()
    }

    /// The whole log, which ends when the process and its children have.
    #[track_caller]
    fn exits_with(mut self, status: i32) -> String {
        while let Ok(line) = self.lines.recv_timeout(HALF_A_MINUTE) {
            self.log += &(line + "\n");
        }
        assert_eq!(self.lines.try_recv(), Err(mpsc::TryRecvError::Disconnected), "it is still running: {}", self.log);
        assert_eq!(self.child.wait().unwrap().code(), Some(status), "{}", self.log);
        self.log.clone()
    }

    fn signal(&self, name: &str) {
        let kill = format!("kill -{name} {}", self.child.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    fn address(&mut self) -> String {
        self.wait_for("listening on http://")
    }

    fn meeting_port(&mut self) -> String {
        self.wait_for("waiting for the others at 127.0.0.1:")
    }

    fn ask(&mut self) -> Value {
        let (status, reply) = complete(&self.address());
        assert_eq!(status, 200, "{reply}");
        serde_json::from_str(&reply).unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        drop(self.child.kill().and_then(|()| self.child.wait()));
    }
}

fn complete(address: &str) -> (u16, String) {
    exchange(address, "POST", "/v1/completions", &request().to_string())
}

fn rank(rank: usize, count: usize, port: &str, arguments: &[&str]) -> Command {
    let mut command = serve(arguments);
    command.args([format!("--tp={count}"), format!("--rank={rank}"), format!("--master-port={port}")]);
    command
}

/// Every rank, once they serve. `adjust` may change each one's command.
fn start_ranks<const N: usize>(arguments: &[&str], adjust: impl Fn(usize, &mut Command)) -> [Process; N] {
    let mut port = "0".to_owned();
    let mut ranks: [Process; N] = std::array::from_fn(|index| {
        let mut command = rank(index, N, &port, arguments);
        adjust(index, &mut command);
        let mut process = Process::start(&mut command);
        if index == 0 {
            port = process.meeting_port();
        }
        process
    });
    ranks[0].address();
    ranks
}

#[track_caller]
fn assert_same_reply(several: &Value, one: &Value) {
    assert!(one["system_fingerprint"].is_string() && one["choices"].is_array());
    assert_eq!([&several["system_fingerprint"], &several["choices"]], [&one["system_fingerprint"], &one["choices"]]);
}

fn drafter(name: &str) -> String {
    testdata().join("drafters").join(name).display().to_string()
}

#[test]
fn ranks_that_are_started_one_by_one_give_the_reply_of_one_and_stop_together() {
    let (model, folder) = (tiny_model("nemotron_h"), tempfile::tempdir().unwrap());
    let arguments = [&model, "--drafter", &model, "--prompt-cache-disk", folder.path().to_str().unwrap()];
    let one = Process::start(&mut serve(&[&model])).ask();
    for cached in [false, true] {
        let [mut leader, followers @ ..] =
            start_ranks::<4>(&arguments, |_, command| _ = command.env(KEY, "k".repeat(16)));
        let four = leader.ask();
        assert_same_reply(&four, &one);
        assert_eq!(four["usage"]["prompt_tokens_details"]["cached_tokens"] != 0, cached);
        replay(0, &four["verbatim"]["receipt"], &["--model", &model]);
        leader.signal("TERM");
        leader.exits_with(0);
        followers.into_iter().for_each(|follower| drop(follower.exits_with(0)));
    }
}

#[test]
fn ranks_that_rank_0_starts_get_its_flags() {
    let (llama, with_head) = (tiny_model("llama"), drafter("qwen3_5_moe-mtp"));
    let quantised = [&llama, "--bits", "4", "--group-size", "32", "--drafter", &llama, "--drafter-bits", "8"];
    for arguments in [&quantised[..], &[&with_head, "--draft-window", "100"], &[&llama, "--random-weights"]] {
        let mut two = Process::start(serve(arguments).args(["--tp", "2"]).env("VERBATIM_RANK_PROCESSES", "1"));
        assert_same_reply(&two.ask(), &Process::start(&mut serve(arguments)).ask());
        two.signal("TERM");
        assert_mentions(&two.exits_with(0), "rank 1 has loaded its share");
    }
    let mut check =
        command(&["check", &with_head, "--backend", "cpu", "--tp", "2", "--threads", "1", "--max-tokens", "8"]);
    Process::start(check.env("VERBATIM_RANK_PROCESSES", "1").stdout(Stdio::null())).exits_with(0);
}

#[test]
fn ranks_take_adapters_and_new_weights_and_sleep() {
    let (scratch, lora) = (tempfile::tempdir().unwrap(), adapter("llama"));
    let [old, new] = two_versions(&tiny_model("llama"), scratch.path());
    let [before, after] = [&old, &new].map(|model| Process::start(&mut serve(&[model, "--lora", &lora])).ask());
    assert_ne!(before["choices"], after["choices"]);

    let arguments = [&old, "--lora", &lora, "--admin-dir", scratch.path().to_str().unwrap()];
    let [mut leader, follower] = start_ranks(&arguments, |_, _| {});
    let address = leader.address();
    let order = |route: &str, body: Value| {
        let (status, reply) = exchange(&address, "POST", route, &body.to_string());
        assert_eq!(status, 200, "{route}: {reply}");
    };
    assert_same_reply(&leader.ask(), &before);
    for (folder, wanted) in [("new", &after), ("old", &before), ("new", &after)] {
        order("/update_weights_from_disk", json!({"model_path": folder}));
        assert_same_reply(&leader.ask(), wanted);
    }
    for level in [1, 2] {
        order(&format!("/sleep?level={level}"), json!({}));
        order("/wake_up", json!({}));
        assert_same_reply(&leader.ask(), &after);
    }
    leader.signal("TERM");
    [leader, follower].into_iter().for_each(|process| drop(process.exits_with(0)));
}

#[test]
fn each_difference_is_named_on_both_ranks() {
    let (llama, folder) = (tiny_model("llama"), tempfile::tempdir().unwrap());
    let altered = copy_folder(&llama, folder.path());
    let mut files = folder.path().read_dir().unwrap().map(|entry| entry.unwrap().path());
    let file = files.find(|path| path.extension().is_some_and(|it| it == "safetensors")).unwrap();
    let mut weights = fs::read(&file).unwrap();
    *weights.last_mut().unwrap() ^= 1;
    fs::write(file, weights).unwrap();
    for (count, arguments, named) in [
        (2, &[&*altered][..], "rank 1 differs from rank 0 in the weights ("),
        (2, &[&llama, "--bits", "8"], "--bits (8 on rank 1, unset on rank 0)"),
        (2, &[&llama, "--drafter", &drafter("dflash")], "the drafter (dflash "),
        (3, &[&llama], "--tp (3 on rank 1, 2 on rank 0)"),
    ] {
        let mut leader = Process::start(&mut rank(0, 2, "0", &[&llama]));
        let follower = Process::start(&mut rank(1, count, &leader.meeting_port(), arguments));
        [leader, follower].into_iter().for_each(|process| assert_mentions(&process.exits_with(1), named));
    }
}

#[test]
fn only_a_holder_of_the_key_can_join() {
    let (llama, key) = (tiny_model("llama"), "the key of sixteen or more");
    let mut leader = Process::start(rank(0, 2, "0", &[&llama]).env(KEY, key));
    let port = leader.meeting_port();
    let follower = |key: &str| Process::start(rank(1, 2, &port, &[&llama]).env(KEY, key));
    let _silent = TcpStream::connect(format!("127.0.0.1:{port}")).unwrap();
    let mut browser = TcpStream::connect(format!("127.0.0.1:{port}")).unwrap();
    browser.write_all(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n").unwrap();
    for wrong in ["", "another key of sixteen or more"] {
        assert_mentions(&follower(wrong).exits_with(1), "unless VERBATIM_RANK_KEY is the same");
    }
    assert_mentions(&follower("short").exits_with(1), "of at least 16 characters");
    let _follower = follower(&format!("{key}\r\n"));
    leader.ask();
    assert!(!leader.log.contains(key), "{}", leader.log);
}

/// Rank 1 is stopped, so that a request is sure to be running, and then gets `signal`.
fn assert_loss_of_rank_1_is_reported<const N: usize>(ranks: [Process; N], signal: &str, cause: &str) {
    let mut ranks = Vec::from(ranks);
    let (lost, address) = (ranks.remove(1), ranks[0].address());
    lost.signal("STOP");
    let since = Instant::now();
    let (status, reply) = thread::scope(|scope| {
        let running = scope.spawn(|| complete(&address));
        let is_open = |line: &str| line.starts_with("vllm:num_requests_") && line.ends_with(" 1.0");
        while !exchange(&address, "GET", "/metrics", "").1.lines().any(is_open) && !running.is_finished() {
            thread::sleep(Duration::from_millis(20));
        }
        lost.signal(signal);
        running.join().unwrap()
    });
    assert!(status == 503 && since.elapsed() < HALF_A_MINUTE, "{status} after {:?}: {reply}", since.elapsed());
    assert_mentions(&reply, cause);
    assert_eq!([exchange(&address, "GET", "/health", "").0, complete(&address).0], [503; 2]);
    ranks.into_iter().for_each(|rank| assert_mentions(&rank.exits_with(1), &format!("stops: {cause}")));
}

#[test]
fn a_rank_that_dies_fails_the_running_request_and_ends_the_others() {
    assert_loss_of_rank_1_is_reported(start_ranks::<3>(&[&tiny_model("llama")], |_, _| {}), "KILL", "rank 1 is gone");
    let [leader, follower] = start_ranks(&[&tiny_model("llama")], |_, _| {});
    leader.signal("KILL");
    assert_mentions(&follower.exits_with(1), "rank 1 stops: rank 0 is gone");
}

/// Both cases take the ranks' whole patience, so they share it.
#[test]
fn a_rank_that_hangs_fails_the_running_request_and_ends_the_others() {
    let [hung_leader, its_follower] = start_ranks(&[&tiny_model("llama")], |_, _| {});
    hung_leader.signal("STOP");
    assert_loss_of_rank_1_is_reported(start_ranks::<3>(&[&tiny_model("llama")], |_, _| {}), "STOP", "rank 1 ");
    assert_mentions(&its_follower.exits_with(1), "rank 1 stops: rank 0 is lost: it has been silent for 20s");
}

/// What a rank takes is what it has mapped to write to, less a process's own stacks and heap, which a tiny model shows.
#[test]
#[cfg(target_os = "linux")]
fn info_gives_the_memory_that_each_rank_takes() {
    let planned_and_taken = |model: &str, gib: &str| {
        let arguments = [model, "--random-weights", "--memory-gib", gib];
        let info = crate::support::verbatim(
            0,
            &[&["info", "--json", "--backend", "cpu", "--tp", "3", "--rank", "0"], &arguments[..]].concat(),
        );
        let info: Value = serde_json::from_str(&info).unwrap();
        let ranks = start_ranks::<3>(&arguments, |_, _| {});
        [0, 1, 2].map(|rank| {
            let status = fs::read_to_string(format!("/proc/{}/status", ranks[rank].child.id())).unwrap();
            let kibibytes: f64 =
                status.split_once("VmData:").unwrap().1.split_whitespace().next().unwrap().parse().unwrap();
            (info["ranks"][rank]["total"].as_f64().unwrap(), 1024.0 * kibibytes)
        })
    };
    let tiny = planned_and_taken(&tiny_model("llama"), "0.02");
    let wide = planned_and_taken(testdata().join("released/wide").to_str().unwrap(), "0.25");
    for ((planned, taken), (tiny_planned, tiny_taken)) in wide.into_iter().zip(tiny) {
        let ratio = (taken - (tiny_taken - tiny_planned)) / planned;
        println!("{planned} bytes planned, and {ratio:.4} of that taken");
        assert!((ratio - 1.0).abs() < 0.05);
    }
}

/// NCCL refuses two ranks on one GPU, unless it takes them to be on different machines.
fn on_its_own_host(rank: usize, command: &mut Command) {
    command.env("NCCL_HOSTID", format!("host-{rank}"));
}

#[test]
#[ignore = "needs an NVIDIA GPU, and NCCL on the library path"]
fn two_processes_on_one_gpu_give_the_reply_of_one_through_nccl() {
    let (wide, with_head) = (testdata().join("released/wide").display().to_string(), drafter("qwen3_5_moe-mtp"));
    for model in [&[&*wide, "--random-weights", "--bits", "4"][..], &[&with_head]] {
        let arguments = [model, &["--backend", "cuda", "--memory-gib", "1", "--parallel", "4"]].concat();
        let mut two = Process::start(serve(&arguments).args(["--tp", "2", "--devices", "0,0"]));
        assert_same_reply(&two.ask(), &Process::start(&mut serve(&arguments)).ask());
        two.signal("TERM");
        two.exits_with(0);
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU, and NCCL on the library path"]
fn a_gpu_rank_that_dies_fails_the_running_request() {
    let arguments = [&tiny_model("llama"), "--backend", "cuda", "--memory-gib", "1", "--parallel", "4"];
    assert_loss_of_rank_1_is_reported(start_ranks::<2>(&arguments, on_its_own_host), "KILL", "rank 1 is gone");
}
