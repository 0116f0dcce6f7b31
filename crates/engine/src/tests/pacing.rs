//! Chunk sizes, and whole serving loads, on a simulated clock.

use std::sync::{Arc, Mutex};

use verbatim_program::Step;

use super::rig::{Rig, Setup, plain, text};
use crate::Options;
use crate::random::mix;
use crate::scripted::script::Layout;

/// A model of what a step costs, in milliseconds.
#[derive(Debug, Clone, Copy)]
struct Device {
    is_gpu: bool,
    /// Reading the weights.
    fixed: f64,
    /// A row's arithmetic.
    row: f64,
    /// Whether rows are rounded up to a tile, and computed while the weights are read. Otherwise the costs add up.
    overlaps: bool,
}

/// SmolLM2-135M on two cores, and an 8B on an H100: as a straight line, and in bf16 and at 4 bits as a curve.
const CPU: Device = Device { is_gpu: false, fixed: 3.0, row: 0.5, overlaps: false };
const GPU: Device = Device { is_gpu: true, fixed: 5.0, row: 0.022, overlaps: false };
const BF16: Device = Device { overlaps: true, ..GPU };
const FOUR_BITS: Device = Device { fixed: 1.9, ..BF16 };

impl Device {
    fn seconds(self, step: &Step) -> f64 {
        if !self.overlaps {
            return 1e-3 * (self.fixed + self.row * step.rows() as f64);
        }
        let rows = step.rows().next_power_of_two().clamp(8, step.rows().next_multiple_of(128).max(8)) as f64;
        1e-3 * (self.fixed.powi(3) + (self.row * rows).powi(3)).cbrt()
    }

    fn setup(self) -> Setup {
        let mut setup = Setup::new(Layout::DENSE);
        let options = if self.is_gpu { Options::for_gpu(1 << 19) } else { Options::for_cpu(1 << 19) };
        setup.options = Options { row_check: setup.options.row_check, ..options };
        setup.backend.runs_ahead = self.is_gpu;
        setup.cost = Arc::new(move |_, step| self.seconds(step));
        setup
    }
}

/// Starts streams that decode for as long as a test runs, each for a client of its own.
fn start_streams(rig: &mut Rig, streams: usize) {
    for seed in 0..streams as u64 {
        rig.add(plain(text(seed, 4), 10_000));
    }
    (0..12).for_each(|_| rig.turn());
}

/// The sizes of the chunks in the steps from the 20th to the 60th after the clock has stopped showing `wrong` costs.
fn chunks_after(wrong: Device, wrong_steps: usize, device: Device, streams: usize) -> Vec<usize> {
    let shown = Arc::new(Mutex::new(wrong));
    let (mut setup, read) = (device.setup(), shown.clone());
    setup.cost = Arc::new(move |_, step| read.lock().unwrap().seconds(step));
    let mut rig = setup.start();
    start_streams(&mut rig, streams);
    rig.add(plain(text(999, if device.is_gpu { 400_000 } else { 30_000 }), 1));
    (0..wrong_steps).for_each(|_| rig.turn());
    *shown.lock().unwrap() = device;
    rig.take_rows();
    (0..60).for_each(|_| rig.turn());
    let steps = &rig.log.lock().unwrap().steps;
    steps[19..].iter().map(|rows| rows - streams).filter(|&rows| rows > 0).collect()
}

#[test]
fn chunks_recover_within_20_steps_from_estimates_100_times_too_low_or_high() {
    let factors = [[100.0, 1.0], [0.01, 1.0], [1.0, 100.0], [1.0, 0.01], [100.0, 100.0], [0.01, 0.01], [0.01, 100.0]];
    for (device, streams) in [(CPU, 1), (CPU, 3), (GPU, 1), (BF16, 16), (FOUR_BITS, 1)] {
        let steady = chunks_after(device, 20, device, streams)[0];
        // The steady chunk makes a step about four times as long.
        let plain_step = device.fixed + if device.overlaps { 0.0 } else { device.row * streams as f64 };
        assert!((2.5..4.5).contains(&(steady as f64 * device.row / plain_step)), "{device:?}: {steady}");
        // The clock comes right at different places in the cycle of plain steps.
        for ([fixed, row], wrong_steps) in
            factors.into_iter().flat_map(|factors| [0, 14, 19].map(|steps| (factors, steps)))
        {
            let wrong = Device { fixed: device.fixed * fixed, row: device.row * row, ..device };
            let chunks = chunks_after(wrong, wrong_steps, device, streams);
            let is_steady = chunks.len() >= 35 && chunks.iter().all(|&rows| 20 * rows.abs_diff(steady) <= steady);
            assert!(is_steady, "{streams} streams, {wrong_steps} steps of {wrong:?}: {chunks:?}, not {steady}");
        }
    }
}

/// The decoding stream grows dearer the whole time, as its context does, and no step is free of prompt rows by chance.
#[test]
fn a_prompt_keeps_its_share_of_the_time_while_decoding_grows_dearer() {
    let prompt_seconds = Arc::new(Mutex::new(0.0));
    let (mut setup, spent) = (CPU.setup(), prompt_seconds.clone());
    setup.cost = Arc::new(move |_, step| {
        let decoding = step.segments.iter().find(|segment| segment.tokens.len() == 1 && !segment.picks.is_empty());
        let chunk_seconds = 5e-3 * (step.rows() - 1) as f64;
        *spent.lock().unwrap() += chunk_seconds;
        chunk_seconds + 1e-4 * (30.0 + decoding.map_or(0, |segment| segment.start) as f64)
    });
    let mut rig = setup.start();
    start_streams(&mut rig, 1);
    let long = rig.add(plain(text(999, 8000), 1));
    rig.turns_to_finish(long);
    let share = *prompt_seconds.lock().unwrap() / rig.seconds();
    assert!((0.6..0.8).contains(&share), "{share}");
}

#[test]
fn streams_keep_their_pace_on_a_gpu_beside_one_clients_long_prompts() {
    for (device, streams) in [(BF16, 1), (FOUR_BITS, 1), (BF16, 16)] {
        let mut rig = device.setup().start();
        start_streams(&mut rig, streams);
        let first = rig.add_all((1..10).map(|seed| plain(text(seed, 16_000), 1))).start;
        let mut longest_gap = 0.0_f64;
        while rig.unfinished[first] > 0 {
            let before = rig.seconds();
            rig.turn();
            longest_gap = longest_gap.max(1e3 * (rig.seconds() - before) / device.fixed);
        }
        assert!((3.0..5.5).contains(&longest_gap), "{device:?}: {longest_gap} plain steps");
    }
}

/// Clients that each send their next request when the last has ended. Lengths vary by a quarter.
struct Load {
    clients: usize,
    prompt_tokens: usize,
    /// The requests that each client sends.
    requests: usize,
    /// Whether a client's next prompt is its last one, the reply and some more tokens. Otherwise it is a new one.
    converses: bool,
    /// The time between the clients' first requests.
    stagger_seconds: f64,
}

const CHAT: Load = Load { clients: 64, prompt_tokens: 1024, requests: 2, converses: false, stagger_seconds: 1e-3 };
const AGENTS: Load = Load { clients: 8, prompt_tokens: 6000, requests: 5, converses: true, stagger_seconds: 1e-3 };
const REPLY_TOKENS: usize = 128;
const TOKENS_PER_TURN: usize = 256;
/// What a client takes to send a request.
const CLIENT_SECONDS: f64 = 1e-3;

#[derive(Debug)]
struct Served {
    tokens_per_second: f64,
    median_wait_ms: f64,
    /// The 99th percentile.
    long_wait_ms: f64,
}

#[derive(Default)]
struct Client {
    prompt: Vec<u32>,
    sent: usize,
    /// When it sends its next request, or sent the one that is open.
    sends_at: f64,
    open: Option<usize>,
    has_first_token: bool,
}

impl Load {
    fn run(&self, rig: &mut Rig) -> Served {
        let (started, first_reply) = (rig.seconds(), rig.replies.len());
        let client = |index| Client { sends_at: started + self.stagger_seconds * index as f64, ..Client::default() };
        let mut clients: Vec<_> = (0..self.clients).map(client).collect();
        let mut waits = Vec::new();
        while !clients.is_empty() {
            if rig.scheduler.is_idle() {
                rig.wait_until(clients.iter().map(|client| client.sends_at).fold(f64::MAX, f64::min));
            }
            for client in &mut clients {
                if client.open.is_none() && client.sends_at <= rig.seconds() {
                    self.send(client, rig);
                }
            }
            rig.turn();
            for client in &mut clients {
                let Some(id) = client.open else { continue };
                if rig.generated(id) > 0 && !std::mem::replace(&mut client.has_first_token, true) {
                    waits.push(1e3 * (rig.seconds() - client.sends_at));
                }
                if rig.unfinished[id] == 0 {
                    client.prompt.extend(rig.replies[id].choices[0].ids());
                    (client.open, client.sends_at) = (None, rig.seconds() + CLIENT_SECONDS);
                }
            }
            clients.retain(|client| client.open.is_some() || client.sent < self.requests);
        }
        waits.sort_by(f64::total_cmp);
        let tokens: usize = (first_reply..rig.replies.len()).map(|id| rig.generated(id)).sum();
        Served {
            tokens_per_second: tokens as f64 / (rig.seconds() - started),
            median_wait_ms: waits[waits.len() / 2],
            long_wait_ms: waits[waits.len() * 99 / 100],
        }
    }

    fn send(&self, client: &mut Client, rig: &mut Rig) {
        let seed = rig.replies.len() as u64;
        let about = |length: usize| length * 3 / 4 + mix(seed, length as u64) as usize % (length / 2);
        if self.converses && client.sent > 0 {
            client.prompt.extend(text(seed, TOKENS_PER_TURN));
        } else {
            client.prompt = text(seed, about(self.prompt_tokens));
        }
        client.open = Some(rig.add(plain(client.prompt.clone(), about(REPLY_TOKENS))));
        client.sent += 1;
        client.has_first_token = false;
    }
}

/// The measure is a scheduler that fills 8,192 rows whenever prompts wait, with no regard for the streams that decode.
#[test]
fn a_fresh_server_under_load_does_as_well_as_one_that_never_paces() {
    let slow_to_arrive = Load { stagger_seconds: 8e-3, ..CHAT };
    for (name, load, device) in [("chat", CHAT, GPU), ("slow chat", slow_to_arrive, FOUR_BITS), ("agents", AGENTS, GPU)]
    {
        let served = load.run(&mut device.setup().start());
        let mut rig = device.setup().start();
        rig.scheduler.settings.busy_clients = 0;
        let unpaced = load.run(&mut rig);
        println!("{name}: {served:.0?}, and never paced {unpaced:.0?}");
        assert!(served.tokens_per_second > 0.99 * unpaced.tokens_per_second, "{name}");
        assert!(served.median_wait_ms < 1.05 * unpaced.median_wait_ms, "{name}");
        assert!(served.long_wait_ms < 1.02 * unpaced.long_wait_ms, "{name}");
    }
}
