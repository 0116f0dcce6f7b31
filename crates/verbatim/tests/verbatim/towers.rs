//! Pictures below the prompt: towers against their publishers' library, and the engine's promises with them.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::{Arc, Mutex, mpsc};

use serde::Deserialize;
use serde_json::{Value, json};
use verbatim_contract::{random_tokens, reference_logits_with, reference_picture_rows};
use verbatim_cpu::{Cpu, PortableTwin};
use verbatim_cuda::Cuda;
use verbatim_engine::{
    DiskCache, DraftPolicy, Engine, Event, Options, Picture, PictureLayout, Programs, Prompt, PromptPicture, Refusal,
    Reply, Request, Sink, Workload, check_promises,
};
use verbatim_models::{DraftOptions, LoadOptions, Model};
use verbatim_portable::BindingLimits;
use verbatim_program::{
    Backend, Ceilings, Executor, Footprint, GivenRows, Limits, Pools, Program, Progress, RankBackend, Result, Segment,
    Step, StepOutput, Token, Tower,
};
use verbatim_ranks::Ranks;
use verbatim_twin::Twin;

use crate::portable::portable;
use crate::support::{assert_mentions, copy_folder, testdata};

const MODELS: [&str; 5] = ["qwen3_5_vl", "qwen4_exp_vl", "gemma4_vl", "gemma4_e_vl", "idefics3"];
const PLACEHOLDER: u32 = 250;

struct Seeing {
    program: Program,
    tower: Tower,
}

impl Seeing {
    fn tiny(name: &str) -> Self {
        Self::of(&verbatim_models::load(&testdata().join("vision").join(name), &LoadOptions::default()).unwrap())
    }

    fn of(model: &Model) -> Self {
        Self { program: model.program.clone(), tower: model.vision().unwrap().unwrap().tower }
    }

    fn programs(&self) -> Programs<'_> {
        Programs { tower: Some(&self.tower), ..Programs::alone(&self.program) }
    }

    fn start(&self, backend: &dyn Backend, options: &Options) -> Engine {
        Engine::start(backend, self.programs(), options, &|_| {}).unwrap()
    }

    /// A picture of about this many lines and columns of rows. A tower that takes tiles has only one size.
    fn picture(&self, seed: u64, blocks: [usize; 2]) -> Arc<Picture> {
        let is_tiled = self.tower.most_rows == 9;
        let [height, width] =
            if is_tiled { [3, 3] } else { blocks }.map(|count| count * self.tower.patches.block_pixels());
        noise(seed, height, width)
    }

    /// Each picture follows that many tokens of text, and a few more end the prompt.
    fn prompt(&self, parts: &[(usize, Arc<Picture>)]) -> Prompt {
        let (mut tokens, mut pictures) = (Vec::new(), Vec::new());
        for (text, picture) in parts {
            tokens.extend(random_tokens(tokens.len() as u64, *text, PLACEHOLDER as usize));
            pictures.push(PromptPicture { start: tokens.len(), picture: Arc::clone(picture) });
            let rows = picture.width() * picture.height() / self.tower.patches.block_pixels().pow(2);
            tokens.resize(tokens.len() + rows, PLACEHOLDER);
        }
        tokens.extend([7, 8, 9]);
        Prompt { pictures: pictures.into(), ..tokens.into() }
    }

    /// Some touch, one is a single row, and one comes twice.
    fn nine_pictures(&self) -> Prompt {
        let sizes = [[2, 3], [5, 6], [1, 7], [1, 1], [3, 3], [6, 2], [2, 3], [4, 4], [3, 2]];
        let part =
            |(index, blocks): (usize, [usize; 2])| ([4, 0, 11][index % 3], self.picture(index as u64 % 6, blocks));
        self.prompt(&sizes.into_iter().enumerate().map(part).collect::<Vec<_>>())
    }
}

/// As `picture` in `tools/goldens/generate_vision.py`.
fn noise(seed: u64, height: usize, width: usize) -> Arc<Picture> {
    let byte = |index: u64| (index.wrapping_mul(index).wrapping_mul(2_654_435_761) >> 24) as u8;
    Arc::new(Picture::new(width, height, (1000 * seed..).take(3 * height * width).map(byte).collect()))
}

fn cpu() -> Cpu {
    Cpu::new(Some(1), None).unwrap()
}

fn small(defaults: fn(usize) -> Options) -> Options {
    Options { parallel: 8, memory_bytes: Some(512 << 20), prefill_chunk_solo: 256, ..defaults(512) }
}

fn ask(engine: &Engine, prompt: &Prompt) -> Reply {
    engine.complete(Request { max_tokens: Some(4), top_logprobs: 3, ..Request::new(prompt.clone()) }).unwrap()
}

fn bits(reply: &Reply) -> Vec<(u32, u32)> {
    reply.choices[0].tokens.iter().map(|scored| (scored.token, scored.logprob.to_bits())).collect()
}

#[derive(Deserialize)]
struct Golden {
    tokens: Vec<u32>,
    pictures: Vec<GoldenPicture>,
    logits: BTreeMap<usize, Vec<f64>>,
}

#[derive(Deserialize)]
struct GoldenPicture {
    start: usize,
    seed: u64,
    height: usize,
    width: usize,
}

impl Golden {
    fn read(name: &str) -> Self {
        serde_json::from_slice(&fs::read(testdata().join(format!("goldens/{name}.json"))).unwrap()).unwrap()
    }

    fn prompt(&self) -> Prompt {
        let placed =
            |it: &GoldenPicture| PromptPicture { start: it.start, picture: noise(it.seed, it.height, it.width) };
        Prompt { pictures: self.pictures.iter().map(placed).collect(), ..self.tokens.clone().into() }
    }
}

/// The largest distance of a recorded row from the oracle's, with no rounding but that of the pictures' rows to f32.
fn distance_from_oracle(Seeing { program, tower }: &Seeing, golden: &Golden) -> f64 {
    let Prompt { tokens, pictures, .. } = golden.prompt();
    let layout = PictureLayout::new(&pictures, tokens.len(), Some(tower.into())).unwrap();
    let mut encoded = Vec::new();
    for (positions, picture) in &layout.pictures {
        let rows = reference_picture_rows(&tower.program, tower.patches, picture.pixels()).unwrap();
        let numbers = Arc::new(rows.concat().into_iter().map(|number| number as f32).collect());
        encoded.push(GivenRows { positions: positions.clone(), numbers });
    }
    let mut segment = Segment { tokens: tokens.iter().copied().map(Token::Known).collect(), ..Segment::default() };
    tower.illustrate(&mut segment, &layout.places, &encoded);
    let id = |token: &Token| if let Token::Known(id) = token { *id } else { unreachable!() };
    let logits =
        reference_logits_with(program, &segment.tokens.iter().map(id).collect::<Vec<_>>(), segment.imagery).unwrap();
    let distance = |(&at, wanted): (&usize, &Vec<f64>)| {
        (logits[at].iter().zip(wanted).map(|(got, wanted)| (got - wanted).powi(2)).sum::<f64>() / wanted.len() as f64)
            .sqrt()
    };
    golden.logits.iter().map(distance).max_by(f64::total_cmp).unwrap()
}

#[test]
fn every_tower_and_its_layout_give_their_oracles_logits() {
    let distances = MODELS.map(|name| distance_from_oracle(&Seeing::tiny(name), &Golden::read(name)));
    assert!(distances.iter().all(|&distance| distance < 2e-5), "{MODELS:?}: {distances:?}");
}

#[test]
fn the_large_gemma_would_miss_its_oracle_with_a_causal_mask() {
    let mut gemma = Seeing::tiny("gemma4_vl");
    assert!(gemma.tower.is_two_way && !Seeing::tiny("gemma4_e_vl").tower.is_two_way);
    gemma.tower.is_two_way = false;
    assert!(distance_from_oracle(&gemma, &Golden::read("gemma4_vl")) > 0.01);
}

/// The promises compare the engine with itself, so this is what shows that it places pictures rightly. The last token of
/// the prompt is run as a reply's are, once from the cache.
fn engine_follows_the_oracles(backend: &dyn Backend, defaults: fn(usize) -> Options) {
    for name in MODELS {
        let (golden, options) = (Golden::read(name), Options { prefill_chunk_solo: 13, ..small(defaults) });
        let (engine, (_, wanted)) =
            (Seeing::tiny(name).start(backend, &options), golden.logits.last_key_value().unwrap());
        let total = wanted.iter().map(|logit| logit.exp()).sum::<f64>().ln();
        for reply in [(); 2].map(|()| ask(&engine, &golden.prompt())) {
            for &(token, logprob) in &reply.choices[0].tokens[0].top {
                let error = (f64::from(logprob) - (wanted[token as usize] - total)).abs();
                assert!(error < 0.05, "{name}: token {token} is off by {error}");
            }
        }
    }
}

fn promises(backend: &dyn Backend, defaults: fn(usize) -> Options, names: &[&str]) {
    for name in names {
        let model = Seeing::tiny(name);
        let prompts = vec![model.nine_pictures(), vec![5; 40].into(), model.prompt(&[(0, model.picture(9, [5, 5]))])];
        let programs = Programs { drafter: Some(&model.program), ..model.programs() };
        let report =
            check_promises(backend, programs, &small(defaults), &Workload { prompts, reply_tokens: 12 }).unwrap();
        assert!(report.passed(), "{name}: {report}");
    }
}

#[test]
fn cpu_engine_follows_the_oracles_with_pictures() {
    engine_follows_the_oracles(&cpu(), Options::for_cpu);
}

#[test]
fn the_twin_follows_the_oracles_with_pictures() {
    engine_follows_the_oracles(&Twin::for_id("cuda1-sm90", Some(2)).unwrap(), Options::for_cpu);
}

#[test]
fn cpu_promises_hold_with_nine_pictures() {
    promises(&cpu(), Options::for_cpu, &MODELS);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_promises_hold_with_nine_pictures() {
    engine_follows_the_oracles(&Cuda::new().unwrap(), Options::for_gpu);
    promises(&Cuda::new().unwrap(), Options::for_gpu, &MODELS);
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn cuda_gives_pictures_the_bits_of_its_twin() {
    for model in MODELS.map(Seeing::tiny) {
        let on =
            |backend: &dyn Backend| bits(&ask(&model.start(backend, &small(Options::for_gpu)), &model.nine_pictures()));
        assert_eq!(on(&Cuda::new().unwrap()), on(&Twin::for_id("cuda1-sm90", None).unwrap()));
    }
}

#[test]
#[ignore = "needs a Vulkan or Metal device"]
fn portable_promises_hold_with_nine_pictures() {
    engine_follows_the_oracles(&portable(), Options::for_cpu);
    promises(&portable(), Options::for_cpu, &MODELS);
}

/// The bindings are small enough that towers' steps are cut into slices.
#[test]
#[ignore = "needs a Vulkan or Metal device"]
fn portable_pictures_have_the_bits_of_the_twin() {
    for model in MODELS.map(Seeing::tiny) {
        let scratch = if model.tower.is_two_way { 4 << 20 } else { 512 << 10 };
        let device = portable().with_binding_limits(BindingLimits { scratch, ..portable().binding_limits() });
        let on =
            |backend: &dyn Backend| bits(&ask(&model.start(backend, &small(Options::for_cpu)), &model.nine_pictures()));
        assert_eq!(on(&device), on(&PortableTwin(cpu())));
    }
}

#[test]
#[ignore = "needs a Vulkan or Metal device"]
fn portable_pictures_and_the_context_are_held_to_the_binding_limit() {
    let (model, options) = (Seeing::tiny("qwen3_5_vl"), Options { context: 4096, ..small(Options::for_cpu) });
    let device = portable().with_binding_limits(BindingLimits { state: 1 << 20, ..portable().binding_limits() });
    let context = |programs| verbatim_engine::plan(&device, programs, &options).unwrap().context;
    assert!(context(model.programs()) < context(Programs::alone(&model.program)));
    ask(&model.start(&device, &options), &model.nine_pictures());
}

#[test]
fn two_ranks_give_pictures_the_bits_of_one() {
    let ranks = Ranks::new(Box::new(cpu()), vec![Box::new(cpu()) as Box<dyn RankBackend>, Box::new(cpu())]).unwrap();
    for model in ["qwen4_exp_vl", "gemma4_vl"].map(Seeing::tiny) {
        let on =
            |backend: &dyn Backend| bits(&ask(&model.start(backend, &small(Options::for_cpu)), &model.nine_pictures()));
        assert_eq!(on(&ranks), on(&cpu()));
    }
}

#[test]
fn the_cache_knows_a_picture_by_its_pixels() {
    for name in ["qwen3_5_vl", "gemma4_vl", "idefics3"] {
        let (model, folder) = (Seeing::tiny(name), tempfile::tempdir().unwrap());
        let disk = DiskCache { folder: folder.path().to_owned(), max_bytes: 1 << 30, weights: name.to_owned() };
        let options = Options { disk_cache: Some(disk), ..small(Options::for_cpu) };
        // The second picture starts in the last place of a page.
        let first = model.picture(1, [3, 3]);
        let with = |second: Arc<Picture>| model.prompt(&[(5, Arc::clone(&first)), (49, second)]);
        let second = model.picture(2, [3, 3]);
        let mut rgb = second.rgb().to_vec();
        *rgb.last_mut().unwrap() ^= 0x80;
        let (original, edited) =
            (with(second.clone()), with(Arc::new(Picture::new(second.width(), second.height(), rgb))));
        let complete = |engine: &Engine, prompt: &Prompt| {
            let request = Request { max_tokens: Some(4), snapshots: vec![63, 73], ..Request::new(prompt.clone()) };
            let before = engine.statistics().pictures;
            let reply = engine.complete(request).unwrap();
            (bits(&reply), reply.cached_tokens, engine.statistics().pictures - before)
        };
        let alone = |prompt| complete(&model.start(&cpu(), &small(Options::for_cpu)), prompt).0;
        let (of_original, of_edited) = (alone(&original), alone(&edited));
        assert_ne!(of_original, of_edited);

        let engine = model.start(&cpu(), &options);
        assert_eq!(complete(&engine, &original), (of_original.clone(), 0, 2), "{name}");
        assert_eq!(complete(&engine, &edited), (of_edited.clone(), 63, 1), "{name}");
        engine.shutdown(std::time::Duration::from_secs(60));
        let engine = model.start(&cpu(), &options);
        for (prompt, wanted) in [(&original, of_original), (&edited, of_edited)] {
            let (got, cached, encoded) = complete(&engine, prompt);
            assert_eq!((got, cached >= 72, encoded), (wanted, true, 0), "{name}");
        }
        // The same placeholders with no picture are only tokens.
        assert!(complete(&engine, &original.tokens.to_vec().into()).1 <= 5);
    }
}

/// With no prompt cache, a stream that loses its seat must encode its pictures again.
#[test]
fn streams_that_are_paused_or_stopped_among_pictures_change_no_reply() {
    for model in ["qwen3_5_vl", "gemma4_vl"].map(Seeing::tiny) {
        let options = Options {
            parallel: 2,
            max_drafts: 0,
            prompt_cache_bytes: Some(0),
            prefill_chunk: 9,
            prefill_chunk_solo: 9,
            ..small(Options::for_cpu)
        };
        let (engine, prompt) = (model.start(&cpu(), &options), model.nine_pictures());
        let request = || Request { max_tokens: Some(200), ..Request::new(prompt.clone()) };
        let wanted = bits(&engine.complete(request()).unwrap());

        // The engine waits at each event until it is taken, so the pair cannot end before the third request comes.
        let (sender, events) = mpsc::sync_channel(0);
        let sink = |index: usize| -> Sink {
            let sender = sender.clone();
            Box::new(move |event| drop(sender.send((index, event))))
        };
        let before = engine.statistics().pictures;
        let _pair = engine.submit_all(vec![(request(), sink(0)), (request(), sink(1))]).unwrap();
        let (mut third_sink, mut third) = (Some(sink(2)), None);
        drop(sender);
        let mut replies = [(); 3].map(|()| Reply::default());
        for (index, event) in events {
            match (index, &event) {
                (1, Event::Tokens { .. }) if third_sink.is_some() => {
                    third = third_sink.take().map(|sink| engine.submit(request(), sink).unwrap());
                }
                (2, Event::Started { .. }) => drop(third.take()),
                _ => {}
            }
            replies[index].record(event);
        }
        assert_eq!([bits(&replies[0]), bits(&replies[1])], [wanted.clone(), wanted]);
        let after = engine.statistics();
        assert!(after.pauses > 0 && after.pictures > before + 18, "{after:?}");
    }
}

#[test]
fn a_picture_that_does_not_fit_is_refused() {
    let (model, options) = (Seeing::tiny("gemma4_vl"), small(Options::for_cpu));
    let (engine, good) = (model.start(&cpu(), &options), model.prompt(&[(2, model.picture(0, [2, 2]))]));
    let refusal = |engine: &Engine, request: Request| match engine.complete(request) {
        Err(refusal @ Refusal::Invalid { .. }) => refusal.to_string(),
        other => panic!("{other:?}"),
    };
    let moved = |start: usize, picture: Arc<Picture>| Prompt {
        pictures: [PromptPicture { start, picture }].into(),
        ..good.clone()
    };
    let twice = Prompt { pictures: [good.pictures[0].clone(), good.pictures[0].clone()].into(), ..good.clone() };
    for (prompt, cause) in [
        (moved(5, model.picture(0, [2, 2])), "no token after it"),
        (moved(usize::MAX, model.picture(0, [2, 2])), "no token after it"),
        (twice, "number 2, that overlaps"),
        (moved(0, noise(0, 48, 50)), "not whole squares of 48"),
        (moved(0, Arc::new(Picture::new(48, 48, vec![0; 5]))), "in 5 bytes"),
        (model.prompt(&[(0, model.picture(0, [9, 8]))]), "72 tokens, and the most is 70"),
    ] {
        assert_mentions(&refusal(&engine, Request::new(prompt)), cause);
    }
    assert_mentions(
        &refusal(&engine, Request { prompt_logprobs: Some(0), ..Request::new(good.clone()) }),
        "prompt_logprobs",
    );
    let blind = Engine::start(&cpu(), Programs::alone(&model.program), &options, &|_| {}).unwrap();
    assert_mentions(&refusal(&blind, Request::new(good)), "reads only text");
}

/// What an executor was asked to run.
enum Seen {
    Target(Step),
    Draft(Step),
    Tower,
}

/// The CPU, with a log of all its executors' steps.
#[derive(Clone)]
struct Watched(Cpu, Arc<Mutex<Vec<Seen>>>);

struct WatchedExecutor(Box<dyn Executor>, Arc<Mutex<Vec<Seen>>>);

impl Backend for Watched {
    fn describe(&self) -> String {
        self.0.describe()
    }

    fn arithmetic(&self) -> String {
        self.0.arithmetic()
    }

    fn free_memory(&self) -> Result<usize> {
        self.0.free_memory()
    }

    fn measure_ceilings(&self) -> Result<Ceilings> {
        self.0.measure_ceilings()
    }

    fn footprint(&self, program: &Program, limits: &Limits) -> Result<Footprint> {
        self.0.footprint(program, limits)
    }

    fn load(&self, program: &Program, limits: &Limits, pools: &Pools, progress: Progress) -> Result<Box<dyn Executor>> {
        Ok(Box::new(WatchedExecutor(self.0.load(program, limits, pools, progress)?, self.1.clone())))
    }
}

impl Executor for WatchedExecutor {
    fn submit(&mut self, step: &Step) -> Result<()> {
        self.1.lock().unwrap().push(Seen::Target(step.clone()));
        self.0.submit(step)
    }

    fn submit_draft(&mut self, step: &Step, ahead: usize) -> Result<()> {
        self.1.lock().unwrap().push(Seen::Draft(step.clone()));
        self.0.submit_draft(step, ahead)
    }

    fn submit_pass(&mut self, pass: usize, step: &Step) -> Result<()> {
        self.1.lock().unwrap().push(Seen::Tower);
        self.0.submit_pass(pass, step)
    }

    fn collect(&mut self) -> Result<StepOutput> {
        self.0.collect()
    }

    fn logits(&mut self) -> Result<Vec<f32>> {
        self.0.logits()
    }

    fn runs_ahead(&self) -> bool {
        false
    }
}

/// Sends `prompt` once another stream decodes, and returns the steps from then until it has its reply.
fn steps_beside_a_decoding_stream(model: &Seeing, options: &Options, prompt: &Prompt) -> (Vec<Seen>, Reply) {
    let watched = Watched(cpu(), Arc::default());
    let (engine, (sender, events)) = (model.start(&watched, options), mpsc::channel());
    let endless = Request { drafts: false, ..Request::new(vec![5, 6]) };
    let _ticket = engine.submit(endless, Box::new(move |event| drop(sender.send(event)))).unwrap();
    events.iter().find(|event| matches!(event, Event::Tokens { .. })).unwrap();
    watched.1.lock().unwrap().clear();
    let reply = ask(&engine, prompt);
    let seen = std::mem::take(&mut *watched.1.lock().unwrap());
    (seen, reply)
}

#[test]
fn a_stream_goes_on_decoding_while_a_large_picture_is_encoded() {
    let model = Seeing::tiny("qwen3_5_vl");
    let prompt = model.prompt(&[(2, model.picture(0, [16, 20]))]);
    let options = Options { context: 16_384, prefill_chunk_solo: 64, ..small(Options::for_cpu) };
    let (seen, _) = steps_beside_a_decoding_stream(&model, &options, &prompt);
    let is_tower = |seen: &Seen| matches!(seen, Seen::Tower);
    let (steps, slices) =
        (seen.iter().filter(|it| is_tower(it)).count(), seen.chunk_by(|a, b| is_tower(a) == is_tower(b)).count() / 2);
    assert!(steps > 150 && slices >= 8, "{steps} steps of the tower in {slices} slices");
}

#[test]
fn a_two_way_picture_is_never_cut_and_the_text_around_it_is() {
    let model = Seeing::tiny("gemma4_vl");
    let prompt =
        model.prompt(&[(30, model.picture(0, [7, 10])), (0, model.picture(1, [5, 4])), (30, model.picture(2, [2, 2]))]);
    let options = Options { context: 16_384, prefill_chunk: 8, prefill_chunk_solo: 8, ..small(Options::for_cpu) };
    let (seen, reply) = steps_beside_a_decoding_stream(&model, &options, &prompt);
    let steps = seen.iter().filter_map(|seen| if let Seen::Target(step) = seen { Some(step) } else { None });
    let lengths = steps.flat_map(|step| &step.segments).map(|segment| segment.tokens.len());
    assert_eq!(lengths.filter(|&rows| rows > 8).collect::<Vec<_>>(), [70, 20]);
    assert_eq!(bits(&reply), bits(&ask(&model.start(&cpu(), &small(Options::for_cpu)), &prompt)));
}

/// A head that turned by the wrong place would only draft badly, so this looks at its steps.
#[test]
fn a_head_drafts_after_a_picture_from_the_place_that_the_target_has() {
    let scratch = tempfile::tempdir().unwrap();
    let folder = copy_folder(testdata().join("vision/qwen3_5_vl").to_str().unwrap(), &scratch.path().join("model"));
    let path = Path::new(&folder).join("config.json");
    let mut config: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    config["text_config"]["mtp_num_hidden_layers"] = json!(1);
    fs::write(path, config.to_string()).unwrap();
    let weights = LoadOptions { quantization: None, random_weights: true };
    let model = verbatim_models::load(Path::new(&folder), &weights).unwrap();
    let head = model.own_drafter(&DraftOptions { weights, ..DraftOptions::default() }).unwrap().unwrap();
    let (plain, watched) = (Seeing::of(&model), Watched(cpu(), Arc::default()));
    let drafting = Seeing { program: head.program, tower: plain.tower.clone() };

    let prompt = plain.prompt(&[(2, plain.picture(0, [3, 5]))]);
    let options = Options { policy: DraftPolicy::DrafterOnly, ..small(Options::for_cpu) };
    let reply = ask(&drafting.start(&watched, &options), &prompt);
    assert_eq!(bits(&reply), bits(&ask(&plain.start(&cpu(), &small(Options::for_cpu)), &prompt)));
    let seen = watched.1.lock().unwrap();
    let drafts =
        seen.iter().filter_map(|seen| if let Seen::Draft(step) = seen { Some(&step.segments[0]) } else { None });
    let lags: Vec<usize> = drafts.map(|segment| segment.start - segment.imagery.places.at(segment.start)[0]).collect();
    assert!(!lags.is_empty() && lags.iter().all(|&lag| lag == 15 - 5), "{lags:?}");
}
