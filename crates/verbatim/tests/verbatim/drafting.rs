//! Each kind of drafter behind the engine, on each back end.
//!
//! The tiny networks are random, and so useless when greedy. They share the target's noise, so the higher the
//! temperature, the more often they are right.

use std::path::Path;
use std::sync::mpsc;

use verbatim_contract::random_tokens;
use verbatim_cpu::Cpu;
use verbatim_cuda::Cuda;
use verbatim_engine::{
    Choice, DraftCounts, DraftPolicy, Engine, Event, Options, Penalties, Programs, Reply, Request, Sink,
};
use verbatim_models::{DraftOptions, LoadOptions};
use verbatim_program::{Backend, Program, Sampler};

use crate::support::{testdata, tiny_model};

pub const VOCABULARY: usize = 256;
/// Noise alone decides.
const HOT: f32 = 1e4;
const REPLY: usize = 12;

pub struct Device {
    backend: Box<dyn Backend>,
    pub options: Options,
}

impl Device {
    pub fn cpu() -> Self {
        Self::new(Box::new(Cpu::new(Some(1), None).unwrap()), Options::for_cpu(2048))
    }

    pub fn cuda() -> Self {
        Self::new(Box::new(Cuda::new().unwrap()), Options::for_gpu(2048))
    }

    fn new(backend: Box<dyn Backend>, defaults: Options) -> Self {
        let (memory_bytes, policy) = (Some(256 << 20), DraftPolicy::DrafterOnly);
        Self { backend, options: Options { parallel: 8, memory_bytes, prefill_chunk_solo: 256, policy, ..defaults } }
    }

    pub fn start(&self, pair: &Pair) -> Engine {
        let programs = Programs { target: &pair.target, drafter: pair.small.as_ref(), tower: None };
        Engine::start(&*self.backend, programs, &self.options, &|_| {}).unwrap()
    }
}

/// A target and its drafter.
pub struct Pair {
    pub name: String,
    target: Program,
    small: Option<Program>,
}

impl Pair {
    pub fn alone(name: &str) -> Self {
        Self { name: name.to_owned(), target: load(Path::new(&tiny_model(name))).program, small: None }
    }

    /// A network of each style and a small model, on targets with each kind of state.
    pub fn all() -> Vec<Self> {
        let options = DraftOptions::default();
        let in_drafters = |name| testdata().join("drafters").join(name);
        let networks = [("llama", "dflash"), ("qwen3_5", "dflash2"), ("gemma4", "assistant")].map(|(target, name)| {
            let drafter = load(Path::new(&tiny_model(target))).drafter(&in_drafters(name), &options).unwrap();
            Self { name: name.to_owned(), target: drafter.program, small: None }
        });
        let heads = ["qwen3_5-mtp", "nemotron_h-mtp"].map(|name| {
            let drafter = load(&in_drafters(name)).own_drafter(&options).unwrap().unwrap();
            Self { name: name.to_owned(), target: drafter.program, small: None }
        });
        let small = Self { small: Some(Self::alone("gemma4").target), ..Self::alone("nemotron_h") };
        networks.into_iter().chain(heads).chain([small]).collect()
    }
}

fn load(folder: &Path) -> verbatim_models::Model {
    verbatim_models::load(folder, &LoadOptions::default()).unwrap()
}

pub fn request(prompt: &[u32], temperature: f32, max_tokens: usize) -> Request {
    let sampler = Sampler { temperature, seed: 7, ..Sampler::GREEDY };
    Request { sampler, max_tokens: Some(max_tokens), ..Request::new(prompt.to_vec()) }
}

pub fn bits(choice: &Choice) -> Vec<(u32, u32)> {
    choice.tokens.iter().map(|scored| (scored.token, scored.logprob.to_bits())).collect()
}

/// Runs requests in one batch. Each is stopped, as by a stop string, once it has the number of tokens beside it.
fn together(engine: &Engine, requests: Vec<(Request, usize)>) -> Vec<Choice> {
    let (sender, events) = mpsc::channel();
    let (requests, stops): (Vec<_>, Vec<_>) = requests.into_iter().unzip();
    let sink = |index: usize| -> Sink {
        let sender = sender.clone();
        Box::new(move |event: Event| drop(sender.send((index, event))))
    };
    let tickets = engine.submit_all(requests.into_iter().zip((0..).map(sink)).collect()).unwrap();
    drop(sender);
    let mut replies = vec![Reply::default(); stops.len()];
    for (index, event) in events {
        replies[index].record(event);
        if replies[index].choices.first().is_some_and(|choice| choice.tokens.len() >= stops[index]) {
            tickets[index].stop(0);
        }
    }
    replies.into_iter().map(|mut reply| reply.choices.remove(0)).collect()
}

/// Ends the reply at each place in each way, and goes on from the state that is left. Returns the share of the whole
/// reply's drafts that were kept.
fn ends_anywhere(engine: &Engine, temperature: f32, penalties: Penalties) -> f64 {
    let prompt = random_tokens(temperature as u64, 58, VOCABULARY);
    let ask = |max_tokens| Request { penalties, ..request(&prompt, temperature, max_tokens) };
    let plainly = |request| engine.complete(Request { drafts: false, read_cache: false, ..request }).unwrap();
    let whole = engine.complete(ask(100)).unwrap().choices.remove(0);
    let plain = bits(&plainly(ask(100)).choices[0]);
    assert_eq!(bits(&whole), plain);
    for place in 0..REPLY {
        let end_token = plain[place].0;
        let ended = Request { end_tokens: vec![end_token], ..ask(REPLY) };
        let replies = together(engine, vec![(ask(place + 1), REPLY), (ended, REPLY), (ask(100), place + 1)]);
        let first_end = plain.iter().position(|&(token, _)| token == end_token).unwrap();
        assert_eq!([bits(&replies[0]), bits(&replies[1])], [&plain[..=place], &plain[..=first_end]]);
        assert!(replies[2].tokens.len() > place && plain.starts_with(&bits(&replies[2])));
        let next_turn = || request(&[&prompt[..], &replies[1].ids(), &[9]].concat(), temperature, 3);
        let resumed = engine.complete(next_turn()).unwrap();
        assert_eq!(bits(&resumed.choices[0]), bits(&plainly(next_turn()).choices[0]));
    }
    let DraftCounts { rounds, drafted, accepted } = whole.drafts;
    assert!(rounds > 10 && (temperature < HOT || accepted > 0), "{accepted} of {drafted}");
    accepted as f64 / drafted as f64
}

fn drafted_equals_plain(device: &Device) {
    let penalties = Penalties { repetition: 1.1, presence: 0.2, frequency: 0.3 };
    for pair in Pair::all() {
        let engine = device.start(&pair);
        let ways = [(0.0, Penalties::NONE), (3.0, Penalties::NONE), (3.0, penalties), (HOT, Penalties::NONE)];
        let kept = ways.map(|(temperature, penalties)| ends_anywhere(&engine, temperature, penalties));
        println!("{}: {kept:.2?} of the drafts were kept", pair.name);
        // A selector picks among a few candidates, which noise alone seldom favours.
        if pair.name != "dflash2" {
            assert!(kept[0] < 0.1 && (0.05..0.9).contains(&kept[1]) && kept[3] > 0.9);
        }
    }
}

#[test]
fn cpu_drafted_equals_plain_wherever_the_reply_ends() {
    drafted_equals_plain(&Device::cpu());
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_drafted_equals_plain_wherever_the_reply_ends() {
    drafted_equals_plain(&Device::cuda());
}
