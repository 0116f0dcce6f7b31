//! Speed on a simulated clock.

use std::sync::{Arc, Mutex};

use verbatim_program::{DraftStyle, Step};

use super::oracle::{language, patternless, right_at};
use super::rig::{BLOCK, CHAIN, Cost, Rig, Setup, request, text};
use crate::random::mix;
use crate::scripted::script::{Layout, Script};
use crate::{DraftPolicy, Options, Request};

#[derive(Debug, Clone, Copy, PartialEq)]
enum Device {
    CpuBoundByMemory,
    CpuBoundByArithmetic,
    /// An H100 with an 8B model at 4 bits.
    Gpu,
}

impl Device {
    fn milliseconds(self, rows: usize) -> f64 {
        match self {
            Self::CpuBoundByMemory => (130.0 + 3.0 * rows as f64).max(20.0 * rows as f64),
            Self::CpuBoundByArithmetic => 24.0 + 11.0 * rows as f64,
            Self::Gpu => {
                let bucket = rows.next_multiple_of(rows.next_power_of_two().div_ceil(4).max(8));
                1.87 + 0.0277 * bucket as f64
            }
        }
    }

    /// The drafter's share of the target's cost is about that of its weights.
    fn cost(self, network: Option<DraftStyle>) -> Cost {
        let share = match (self, network) {
            (Self::CpuBoundByMemory, None) => 0.04,
            (Self::Gpu, None) | (_, Some(BLOCK)) => 0.2,
            _ => 0.12,
        };
        Arc::new(move |is_target, step: &Step| {
            let jitter = step.segments.iter().fold(0, |hash, segment| mix(hash, segment.start as u64)) % 100;
            let seconds = 1e-3 * self.milliseconds(step.rows()) * (0.97 + 0.0006 * jitter as f64);
            if is_target { seconds } else { share * seconds }
        })
    }

    /// A drafter with no style is a small model.
    fn setup(self, target: &Script, drafter: Option<Script>, network: Option<DraftStyle>) -> Setup {
        let mut setup = Setup::new(Layout::DENSE);
        let options = if self == Self::Gpu { Options::for_gpu(4096) } else { Options::for_cpu(4096) };
        (setup.options, setup.cost) = (Options { row_check: setup.options.row_check, ..options }, self.cost(network));
        (setup.backend.runs_ahead, setup.backend.target, setup.network) = (self == Self::Gpu, target.clone(), network);
        if let Some(drafter) = drafter {
            (setup.drafter, setup.backend.drafter) = (network.is_none().then_some(Layout::DENSE), drafter);
        }
        setup
    }

    fn with_drafter(self, percent_right: u64, network: Option<DraftStyle>) -> Setup {
        self.setup(&patternless(), Some(right_at(percent_right, patternless())), network)
    }
}

/// The drafted rate over the plain rate of `streams` new requests, while all of them decode.
fn speedup(rig: &mut Rig, streams: usize) -> f64 {
    let seed = rig.replies.len() as u64;
    let [drafted, plain] = [true, false].map(|drafts| {
        let prompts = (seed..).take(streams).map(|seed| text(seed, 2));
        let ids: Vec<_> = prompts.map(|prompt| rig.add(Request { drafts, ..request(prompt, 128) })).collect();
        let mut run_while = |goes_on: fn(&Rig, usize) -> bool| {
            while ids.iter().all(|&id| goes_on(rig, id)) {
                rig.turn();
            }
            (ids.iter().map(|&id| rig.generated(id)).sum::<usize>(), rig.seconds())
        };
        let (start, end) = (run_while(|rig, id| rig.generated(id) == 0), run_while(|rig, id| rig.unfinished[id] > 0));
        rig.finish();
        (end.0 - start.0) as f64 / (end.1 - start.1)
    });
    drafted / plain
}

fn median_speedup(rig: &mut Rig, streams: usize) -> f64 {
    let mut runs = [0; 3].map(|_| speedup(rig, streams));
    runs.sort_by(f64::total_cmp);
    runs[1]
}

fn is_never_much_slower(device: Device, most_streams: &[usize]) {
    let drafters = [None, Some(BLOCK), Some(CHAIN)].into_iter().flat_map(|style| [0, 40, 80].map(|p| (Some(p), style)));
    for (percent_right, network) in drafters.chain([(None, None)]) {
        for target in [patternless(), Arc::new(language)] {
            let drafter = percent_right.map(|right| right_at(right, target.clone()));
            let mut rig = device.setup(&target, drafter, network).start();
            let speedups: Vec<_> =
                [1, 2, 4, 7].iter().chain(most_streams).map(|&n| median_speedup(&mut rig, n)).collect();
            println!("{device:?}, {network:?}, {percent_right:?}% right: {speedups:.3?}");
            // A network's pass costs several times what a small model's does, and so do the first few that are wrong.
            assert!(speedups.iter().all(|&speedup| speedup > if network.is_some() { 0.97 } else { 0.98 }));
        }
    }
}

#[test]
fn drafting_is_never_much_slower_on_a_cpu() {
    is_never_much_slower(Device::CpuBoundByMemory, &[8]);
    is_never_much_slower(Device::CpuBoundByArithmetic, &[8]);
}

#[test]
fn drafting_is_never_much_slower_on_a_gpu() {
    is_never_much_slower(Device::Gpu, &[32, 128]);
}

#[test]
fn good_drafts_come_near_the_best_fixed_depth() {
    // With 80% right, the best fixed depths give about 2.8, with six drafts, and 1.6, with three.
    for (device, least) in [(Device::CpuBoundByMemory, 2.6), (Device::Gpu, 1.45)] {
        let speedup = median_speedup(&mut device.with_drafter(80, None).start(), 1);
        assert!(speedup > least, "{device:?}: {speedup}");
    }
    for (style, streams) in [(BLOCK, 1), (BLOCK, 8), (BLOCK, 32), (CHAIN, 1), (CHAIN, 8), (CHAIN, 32)] {
        let [measured, fixed] = [DraftPolicy::Measured, DraftPolicy::DrafterOnly].map(|policy| {
            let mut setup = Device::Gpu.with_drafter(80, Some(style));
            setup.options.policy = policy;
            median_speedup(&mut setup.start(), streams)
        });
        println!("{style:?}, {streams} streams: {measured:.2}, and {fixed:.2} at a fixed depth");
        assert!(measured > 0.93 * fixed.max(1.1));
    }
}

/// A useless drafter's round gives one token, so its rate is the round's cost.
#[test]
fn a_round_costs_its_two_steps_and_one_wait_for_the_host() {
    for streams in [1, 8] {
        let mut setup = Device::Gpu.with_drafter(0, Some(BLOCK));
        setup.options.policy = DraftPolicy::DrafterOnly;
        let [plain, wide] = [streams, 8 * streams].map(|rows| Device::Gpu.milliseconds(rows));
        let idle = plain / median_speedup(&mut setup.start(), streams) - 1.2 * wide;
        assert!(idle < 0.09, "{idle} ms");
    }
}

#[test]
fn the_host_runs_ahead_again_when_a_network_is_given_up() {
    for style in [BLOCK, CHAIN] {
        let mut rig = Device::Gpu.with_drafter(0, Some(style)).start();
        rig.add(request(text(1, 2), 1000));
        rig.finish();
        let log = rig.log.lock().unwrap();
        assert!(log.steps_ahead > 800 && (5..100).contains(&log.drafter_steps), "{log:?}");
    }
}

#[test]
fn lookup_copies_long_runs_beside_a_drafter_or_alone() {
    let copying: Script = Arc::new(|history, _| history[history.len() - 300]);
    for network in [None, Some(BLOCK), Some(CHAIN)] {
        let mut rig = Device::Gpu.setup(&copying, network.map(|_| right_at(60, copying.clone())), network).start();
        rig.add(request(text(1, 300), 300));
        rig.finish();
        assert!(rig.replies[0].choices[0].drafts.rounds < 40, "{:?}", rig.replies[0].choices[0].drafts);
    }
}

#[test]
fn a_drafter_that_was_given_up_is_tried_again() {
    let improves: Script = Arc::new(|history, pick| patternless()(history, pick) + u32::from(history[0] != 91));
    for (device, network) in [(Device::CpuBoundByMemory, None), (Device::Gpu, Some(BLOCK)), (Device::Gpu, Some(CHAIN))]
    {
        let mut rig = device.setup(&patternless(), Some(improves.clone()), network).start();
        median_speedup(&mut rig, 1);
        let passes = std::mem::take(&mut rig.log.lock().unwrap().drafter_steps);
        assert!(passes < 100, "{passes} passes for 384 tokens");
        let id = rig.add(request(vec![91], 600));
        rig.finish();
        let drafts = rig.replies[id].choices[0].drafts;
        assert!(drafts.accepted > 300, "{network:?}: {drafts:?}");
    }
}

/// For a while the clock is wrong by a factor of up to 100, about the drafter's passes or the target's steps or both.
#[test]
fn a_good_drafter_is_back_within_200_steps_of_wrong_estimates() {
    let distortions = [[100.0, 1.0], [5.0, 1.0], [0.01, 1.0], [1.0, 100.0], [1.0, 0.01], [100.0, 100.0], [0.01, 0.01]];
    for (device, network) in [(Device::CpuBoundByMemory, None), (Device::Gpu, Some(BLOCK)), (Device::Gpu, Some(CHAIN))]
    {
        for ([drafter, target], wrong_steps) in
            distortions.into_iter().flat_map(|factors| [(factors, 3), (factors, 60)])
        {
            let mut setup = device.with_drafter(80, network);
            let factors = Arc::new(Mutex::new([drafter, target]));
            let (true_cost, read) = (setup.cost.clone(), factors.clone());
            setup.cost = Arc::new(move |is_target, step| {
                read.lock().unwrap()[usize::from(is_target)] * true_cost(is_target, step)
            });
            let mut rig = setup.start();
            let id = rig.add(request(text(1, 2), 4000));
            (0..wrong_steps).for_each(|_| rig.turn());
            *factors.lock().unwrap() = [1.0, 1.0];
            (0..200).for_each(|_| rig.turn());
            let before = rig.generated(id);
            (0..40).for_each(|_| rig.turn());
            let tokens = rig.generated(id) - before;
            assert!(tokens > 70, "{network:?}, {drafter} and {target} for {wrong_steps} steps: {tokens} tokens in 40");
        }
    }
}
