//! Draft networks against their oracles. A wrong drafter only loses speed, so no test of exactness would show it.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use verbatim_contract::{Rig, Stream, reference_draft_logits};
use verbatim_cpu::Cpu;
use verbatim_cuda::Cuda;
use verbatim_engine::{DraftPolicy, Engine, Options, Programs, Request, Workload, check_promises};
use verbatim_models::{DraftOptions, LoadOptions, Model};
use verbatim_program::{Backend, DraftStyle, Limits, PageGroup, Program, RankBackend, Step, Token, UNSCORED_LOGIT};
use verbatim_ranks::Ranks;

use crate::portable::portable;
use crate::support::{copy_folder, testdata};

const LIMITS: Limits = Limits { rows: 256, picks: 8, segments: 2, tentative: 7, context: 512 };
/// The stream is copied, as for a hit in the prompt cache, on its way to each of these rounds.
const RESTORED_ROUNDS: [usize; 2] = [6, 11];

/// A target, a drafter or else the target's own head, and what the oracle drafts after some of the shared tokens.
#[derive(Deserialize)]
struct Case {
    target: String,
    drafter: Option<String>,
    rounds: Vec<Round>,
}

#[derive(Deserialize)]
struct Round {
    anchor: usize,
    drafts: Vec<u32>,
    /// For each draft, the logits of evenly spaced tokens; `None` where the oracle does not score the token.
    logits: Vec<Vec<Option<f32>>>,
}

/// What a program did in a round.
struct Guess {
    /// The target's, from which the anchor was picked.
    target_logits: Vec<f32>,
    drafts: Vec<u32>,
    logits: Vec<Vec<f32>>,
}

fn golden<T: DeserializeOwned>(name: &str) -> T {
    serde_json::from_slice(&fs::read(testdata().join(format!("goldens/{name}.json"))).unwrap()).unwrap()
}

fn cases() -> Vec<Case> {
    golden("drafters")
}

fn cpu() -> Cpu {
    Cpu::new(Some(1), None).unwrap()
}

fn model(folder: &str) -> Model {
    verbatim_models::load(&testdata().join(folder), &LoadOptions::default()).unwrap()
}

fn only(token: u32) -> Option<Arc<[u32]>> {
    Some((0..=token / 32).map(|word| u32::from(word == token / 32) << (token % 32)).collect())
}

impl Case {
    fn name(&self) -> String {
        format!("{} for {}", self.drafter.as_deref().unwrap_or("the head"), self.target)
    }

    /// The heads that have an indexer were recorded with a budget that no stream here outgrows. This cuts it to 16 positions.
    fn with_small_budget(self, scratch: &Path) -> Self {
        let Some(key) = [("qwen4_exp-mtp", "indexer_budget"), ("glm5_next-mtp", "index_topk")]
            .into_iter()
            .find_map(|(name, key)| self.target.ends_with(name).then_some(key))
        else {
            return self;
        };
        let target = copy_folder(&testdata().join(&self.target).display().to_string(), &scratch.join(key));
        let path = Path::new(&target).join("config.json");
        let mut config: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        config["text_config"][key] = 16.into();
        fs::write(path, config.to_string()).unwrap();
        Self { target, ..self }
    }

    fn program(&self, options: &DraftOptions) -> Program {
        let target = model(&self.target);
        match &self.drafter {
            Some(folder) => target.drafter(&testdata().join(folder), options).unwrap().program,
            None => target.own_drafter(options).unwrap().unwrap().program,
        }
    }

    /// The target reaches a near anchor by verifying: it keeps the tokens up to it, and rejects the rest of a block.
    fn play(&self, backend: &dyn Backend, options: &DraftOptions) -> Vec<Guess> {
        let (program, tokens) = (self.program(options), golden::<Vec<u32>>("tokens"));
        let mut rig = Rig::load(backend, &program, LIMITS, 16).unwrap();
        let mut stream = rig.open(0);
        let play_round = |(index, round): (usize, &Round)| {
            if RESTORED_ROUNDS.contains(&index) {
                let (copy, transfers) = rig.copy(&stream);
                rig.step(&Step { transfers, segments: Vec::new() }).unwrap();
                rig.close(std::mem::replace(&mut stream, copy));
            }
            let mut rows = tokens[stream.position..round.anchor].to_vec();
            let drafted = if index > 0 && rows.len() <= round.drafts.len() + 1 { round.drafts.len() } else { 0 };
            let kept = drafted.min(rows.len() - 1);
            rows.extend(&tokens[tokens.len() - (drafted - kept)..]);
            let mut segment = rig.segment(&mut stream, &rows, drafted + 1);
            (segment.tentative, segment.picks[kept].allowed) = (drafted, only(tokens[round.anchor]));
            let target_logits = rig.run(vec![segment]).unwrap().swap_remove(kept);
            stream.keep(kept, drafted);
            let (drafts, logits) = round.draft(&mut rig, &mut stream, program.draft_pass().unwrap().style, kept);
            Guess { target_logits, drafts, logits }
        };
        self.rounds.iter().enumerate().map(play_round).collect()
    }
}

impl Round {
    /// A chain is made to follow the oracle's drafts, so that each of its steps can be compared.
    fn draft(&self, rig: &mut Rig, stream: &mut Stream, style: DraftStyle, anchor: usize) -> (Vec<u32>, Vec<Vec<f32>>) {
        match style {
            DraftStyle::Block { rows, mask_token } => {
                let tokens = [vec![Token::Picked(anchor)], vec![Token::Known(mask_token); rows - 1]].concat();
                let segment = rig.draft_segment(stream, 0, tokens, rows - 1);
                let (outcomes, logits) = rig.draft(vec![segment], 0).unwrap();
                (outcomes.into_iter().map(|outcome| outcome.unwrap().token).collect(), logits)
            }
            DraftStyle::Chain { advances } => {
                let link = |(step, theirs): (usize, &Vec<Option<f32>>)| {
                    let (offset, token) = (if advances { step } else { 0 }, if step == 0 { anchor } else { 0 });
                    let mut segment = rig.draft_segment(stream, offset, vec![Token::Picked(token)], 1);
                    segment.picks[0].allowed = only(self.drafts[step]);
                    let logits = rig.draft(vec![segment], step + 1 - offset).unwrap().1.remove(0);
                    let scored = (0..logits.len()).filter(|&token| theirs.get(token) != Some(&None));
                    (scored.max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap() as u32, logits)
                };
                self.logits.iter().enumerate().map(link).unzip()
            }
        }
    }
}

fn rms_difference(ours: &[f32], theirs: &[Option<f32>]) -> f32 {
    let pairs = ours.iter().step_by(ours.len() / theirs.len()).zip(theirs);
    let squares: Vec<f32> = pairs.filter_map(|(ours, &theirs)| Some((ours - theirs?).powi(2))).collect();
    (squares.iter().sum::<f32>() / squares.len() as f32).sqrt()
}

/// Logits have a spread near 1, and caches hold bf16. That may reverse a near tie, after which a round's drafts are not
/// comparable.
fn drafts_are_the_oracles(backend: &dyn Backend, tolerance: f32) {
    let passes = |case: &Case| {
        let (mut errors, mut same, mut reversed) = (Vec::new(), 0, 0);
        for (ours, theirs) in case.play(backend, &DraftOptions::default()).iter().zip(&case.rounds) {
            assert_eq!(ours.logits.len(), theirs.logits.len());
            errors.extend(ours.logits.iter().zip(&theirs.logits).map(|(ours, theirs)| rms_difference(ours, theirs)));
            let common = ours.drafts.iter().zip(&theirs.drafts).take_while(|(ours, theirs)| ours == theirs).count();
            same += common;
            reversed += usize::from(common < theirs.drafts.len());
        }
        errors.sort_by(f32::total_cmp);
        let (median, worst) = (errors[errors.len() / 2], errors[errors.len() - 1]);
        println!(
            "{}: logits within {median:.4} at the median and {worst:.4} at worst; {same} drafts the same, and {reversed} not",
            case.name()
        );
        median < tolerance && worst < 10.0 * tolerance && same >= 9 * reversed
    };
    let failed: Vec<String> = cases().iter().filter(|case| !passes(case)).map(Case::name).collect();
    assert!(failed.is_empty(), "{failed:?}");
}

fn the_target_keeps_its_bits(backend: &dyn Backend) {
    let tokens: Vec<u32> = golden("tokens");
    for case in cases() {
        let mut rig = Rig::load(backend, &model(&case.target).program, LIMITS, 16).unwrap();
        let alone = rig.solo(0, &tokens[..case.rounds.last().unwrap().anchor], &[LIMITS.picks]).unwrap();
        for (guess, round) in case.play(backend, &DraftOptions::default()).iter().zip(&case.rounds) {
            assert!(guess.target_logits == alone[round.anchor - 1], "{} at {}", case.name(), round.anchor);
        }
    }
}

fn small(defaults: fn(usize) -> Options) -> Options {
    let (memory_bytes, policy) = (Some(256 << 20), DraftPolicy::DrafterOnly);
    Options { parallel: 8, memory_bytes, prefill_chunk_solo: 256, policy, ..defaults(1024) }
}

fn promises(backend: &dyn Backend, defaults: fn(usize) -> Options) {
    let scratch = tempfile::tempdir().unwrap();
    for case in cases() {
        let options = DraftOptions { window: Some(100), ..DraftOptions::default() };
        let case = case.with_small_budget(scratch.path());
        let program = case.program(&options);
        let programs = Programs::alone(&program);
        let workload = Workload::random(programs.target.vocabulary(), &[1, 30, 129], 16);
        let report = check_promises(backend, programs, &small(defaults), &workload).unwrap();
        assert!(report.passed(), "{}: {report}", case.name());
    }
}

#[derive(Deserialize)]
struct TrainedReply {
    prompt: Vec<u32>,
    reply: Vec<u32>,
    rounds: usize,
}

fn a_trained_drafter_is_as_good_as_in_its_oracle(backend: &dyn Backend, defaults: fn(usize) -> Options) {
    let drafter = testdata().join("drafters/trained-dflash2");
    let program = model("drafters/trained-target").drafter(&drafter, &DraftOptions::default()).unwrap().program;
    let engine = Engine::start(backend, Programs::alone(&program), &small(defaults), &|_| {}).unwrap();
    let complete = |prompt: &[u32], tokens: usize, read_cache: bool| {
        let request = Request { max_tokens: Some(tokens), read_cache, ..Request::new(prompt.to_vec()) };
        let mut reply = engine.complete(request).unwrap();
        (reply.choices.remove(0), reply.cached_tokens)
    };
    let (mut tokens, mut rounds, mut oracle_rounds) = (0, 0, 0);
    for TrainedReply { prompt, reply, rounds: theirs } in golden::<Vec<TrainedReply>>("trained") {
        // The prompt's pass gives the first token. Every later pass is a round, whether or not it had room for drafts.
        let (whole, _) = complete(&prompt, reply.len(), false);
        tokens += reply.len() - 1;
        rounds += reply.len() - 1 - whole.drafts.accepted as usize;
        oracle_rounds += theirs;

        let next_turn = [prompt.clone(), whole.ids(), prompt].concat();
        let [(resumed, cached), (cold, _)] = [true, false].map(|read_cache| complete(&next_turn, 24, read_cache));
        assert!(cached >= reply.len() && resumed == cold, "{cached} cached: {:?}, {:?}", resumed.drafts, cold.drafts);
    }
    let [ours, theirs] = [rounds, oracle_rounds].map(|rounds| tokens as f64 / rounds as f64);
    println!("{ours:.3} tokens a round, and {theirs:.3} in the oracle");
    assert!(ours > 2.0 && (ours / theirs - 1.0).abs() < 0.05);
}

/// With no rounding on our side, only the oracles' three decimals are left: 0.0003 in the root mean square.
#[test]
fn every_draft_pass_computes_its_oracles_logits() {
    let tokens: Vec<u32> = golden("tokens");
    for case in cases() {
        let (program, mut worst) = (case.program(&DraftOptions::default()), 0.0_f32);
        // The reference is slow, and the later rounds are there for pages.
        for Round { anchor, drafts, logits } in case.rounds.iter().filter(|round| round.anchor < 40) {
            let after_anchor = match program.draft_pass().unwrap().style {
                DraftStyle::Block { mask_token, .. } => vec![mask_token; drafts.len()],
                DraftStyle::Chain { .. } => drafts[..drafts.len() - 1].to_vec(),
            };
            let rows = [vec![tokens[*anchor]], after_anchor].concat();
            let ours = reference_draft_logits(&program, &tokens[..*anchor], &rows).unwrap();
            for (ours, theirs) in ours[ours.len() - logits.len()..].iter().zip(logits) {
                let error = rms_difference(&ours.iter().map(|&logit| logit as f32).collect::<Vec<_>>(), theirs);
                assert!(error < 5e-4, "{} at {anchor}: {error}", case.name());
                worst = worst.max(error);
            }
        }
        println!("{}: logits within {worst:.5}", case.name());
    }
}

#[test]
fn a_draft_vocabulary_keeps_its_own_tokens_logits() {
    let is_scored = |token: u32| token % 7 < 3;
    let options =
        DraftOptions { vocabulary: Some((0..256).filter(|&it| is_scored(it)).collect()), ..Default::default() };
    let masked = |rows: &[Vec<f32>]| -> Vec<Vec<f32>> {
        let mask = |(&logit, token)| if is_scored(token) { logit } else { UNSCORED_LOGIT };
        rows.iter().map(|row| row.iter().zip(0..).map(mask).collect()).collect()
    };
    for case in cases() {
        for (whole, part) in case.play(&cpu(), &DraftOptions::default()).iter().zip(case.play(&cpu(), &options)) {
            assert!(
                part.logits == masked(&whole.logits) && part.target_logits == whole.target_logits,
                "{}",
                case.name()
            );
            assert!(part.drafts.into_iter().all(is_scored), "{}", case.name());
        }
    }
    let (gemma, folder) = (model("models/gemma4"), testdata().join("models/gemma4"));
    let [whole, part] = [&gemma.program, &gemma.drafter(&folder, &options).unwrap().program]
        .map(|program| Rig::load(&cpu(), program, LIMITS, 2).unwrap().solo(0, &[5, 6, 7], &[3]).unwrap());
    assert!(part == masked(&whole));
}

#[test]
fn the_draft_window_hides_only_older_keys() {
    const WINDOW: usize = 50;
    let options = DraftOptions { window: Some(WINDOW), ..DraftOptions::default() };
    for case in cases() {
        // An assistant has no keys of its own, this drafter no full layer, and these heads a budget instead.
        let is_exempt =
            ["assistant", "dflash2 ", "qwen4_exp-mtp", "glm5_next-mtp"].iter().any(|it| case.name().contains(it));
        let (whole, near) = (case.play(&cpu(), &DraftOptions::default()), case.play(&cpu(), &options));
        for ((whole, near), round) in whole.iter().zip(near).zip(&case.rounds) {
            assert!(whole.target_logits == near.target_logits, "{}", case.name());
            assert_eq!(whole.logits == near.logits, is_exempt || round.anchor < WINDOW, "{}", case.name());
        }
    }
    let small_model = model("models/qwen3").drafter(&testdata().join("models/llama"), &options).unwrap().program;
    assert_eq!(small_model.page_groups(), [PageGroup { window: Some(WINDOW) }]);
}

#[test]
fn cpu_drafts_are_the_oracles() {
    drafts_are_the_oracles(&cpu(), 0.01);
}

/// Drafts change only speed, but every rank must make the same ones.
#[test]
fn ranks_draft_with_the_bits_of_one() {
    let subset = DraftOptions { vocabulary: Some((0..256).filter(|it| it % 7 < 3).collect()), ..Default::default() };
    for (count, options) in [(2, DraftOptions::default()), (4, subset)] {
        let members = (0..count).map(|_| Box::new(cpu()) as Box<dyn RankBackend>).collect();
        let ranks = Ranks::new(Box::new(cpu()), members).unwrap();
        // Some have too few heads for four.
        for case in cases().iter().filter(|case| count == 2 || case.program(&options).split(count, 16).is_ok()) {
            for (several, one) in case.play(&ranks, &options).into_iter().zip(case.play(&cpu(), &options)) {
                let is_same = several.logits == one.logits && several.target_logits == one.target_logits;
                assert!(is_same && several.drafts == one.drafts, "{} on {count} ranks", case.name());
            }
        }
    }
}

#[test]
fn cpu_target_keeps_its_bits() {
    the_target_keeps_its_bits(&cpu());
}

#[test]
fn cpu_promises_hold_with_draft_networks() {
    promises(&cpu(), Options::for_cpu);
}

#[test]
fn cpu_trained_drafter_is_as_good_as_in_its_oracle() {
    a_trained_drafter_is_as_good_as_in_its_oracle(&cpu(), Options::for_cpu);
}

/// Products take bf16 activations there.
#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_drafts_are_the_oracles() {
    drafts_are_the_oracles(&Cuda::new().unwrap(), 0.04);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_target_keeps_its_bits() {
    the_target_keeps_its_bits(&Cuda::new().unwrap());
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_promises_hold_with_draft_networks() {
    promises(&Cuda::new().unwrap(), Options::for_gpu);
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_trained_drafter_is_as_good_as_in_its_oracle() {
    a_trained_drafter_is_as_good_as_in_its_oracle(&Cuda::new().unwrap(), Options::for_gpu);
}

#[test]
#[ignore = "needs a Vulkan or Metal device"]
fn portable_drafts_are_the_oracles() {
    drafts_are_the_oracles(&portable(), 0.01);
}

#[test]
#[ignore = "needs a Vulkan or Metal device"]
fn portable_draft_networks_keep_the_promises() {
    promises(&portable(), Options::for_cpu);
}
