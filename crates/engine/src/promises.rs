//! Proves the promises on any back end and weights: every way of running a request gives the bits of the plain way.

use std::fmt;
use std::sync::Arc;

use verbatim_program::{Backend, Sampler};

use crate::scheduler::{Scheduler, Settings, wall_clock};
use crate::stream::RequestId;
use crate::validate::validate;
use crate::{
    Constraint, DraftCounts, DraftPolicy, Facts, Finish, Options, Penalties, Programs, Reply, Request, RowCheck,
    Scored, StartError, random,
};

/// Prompts are cut into chunks of one row only up to this length, and of a few rows up to that many times it.
const STEPS_PER_PROMPT: usize = 160;
const CHUNKS: [usize; 4] = [1, 7, 64, 129];

/// What to run. The prompts take turns at being greedy, sampled, and sampled with penalties.
#[derive(Debug, Clone)]
pub struct Workload {
    /// At least two, so that they can share steps.
    pub prompts: Vec<Vec<u32>>,
    /// At least 8, so that some drafts are kept and some are not.
    pub reply_tokens: usize,
}

impl Workload {
    /// Prompts of seeded random tokens.
    pub fn random(vocabulary: usize, prompt_lengths: &[usize], reply_tokens: usize) -> Self {
        let prompts = (1..).zip(prompt_lengths).map(|(seed, &length)| random::tokens(seed, length, vocabulary));
        Self { prompts: prompts.collect(), reply_tokens }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Promise {
    pub name: &'static str,
    /// What shows that the feature ran, or why it did not.
    pub evidence: String,
    pub exercised: bool,
    /// The first difference from the plain way in each run that had one.
    pub differences: Vec<String>,
}

impl Promise {
    pub fn holds(&self) -> bool {
        self.exercised && self.differences.is_empty()
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Report {
    pub promises: Vec<Promise>,
}

impl Report {
    pub fn passed(&self) -> bool {
        self.promises.iter().all(Promise::holds)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        for promise in &self.promises {
            let verdict = match (promise.differences.is_empty(), promise.exercised) {
                (false, _) => "FAILED",
                (true, false) => "NEVER RAN",
                (true, true) => "holds",
            };
            writeln!(out, "{:<22} {verdict} ({})", promise.name, promise.evidence)?;
            promise.differences.iter().try_for_each(|difference| writeln!(out, "    {difference}"))?;
        }
        let held = self.promises.iter().filter(|promise| promise.holds()).count();
        write!(out, "{held} of {} promises hold", self.promises.len())
    }
}

/// Loads the weights once, and runs the workload plainly and then with each feature. A promise also fails if its
/// feature never ran, as when `options` turn it off.
pub fn check_promises(
    backend: &dyn Backend,
    programs: Programs,
    options: &Options,
    workload: &Workload,
) -> Result<Report, StartError> {
    // A failed row check would turn off the very features that are to be checked.
    let options = Options {
        row_check: Some(RowCheck::Passed),
        policy: DraftPolicy::Everything,
        disk_cache: None,
        ..options.clone()
    };
    let (scheduler, facts) = Scheduler::load(backend, programs, &options, &|_| {}, wall_clock())?;
    let settings = scheduler.settings;
    let mut trial = Trial { scheduler, settings, facts, workload, next_request: 0, plain: Vec::new() };
    for index in 0..workload.prompts.len() {
        let reply = trial.run_one(trial.request(index))?;
        trial.plain.push(reply);
    }
    let checks = [Trial::cached, Trial::drafted, Trial::batched, Trial::scored, Trial::chunked];
    Ok(Report { promises: checks.into_iter().map(|check| check(&mut trial)).collect::<Result<_, _>>()? })
}

struct Trial<'a> {
    scheduler: Scheduler,
    settings: Settings,
    facts: Facts,
    workload: &'a Workload,
    next_request: RequestId,
    /// Each prompt's reply: alone, cold and with no drafts.
    plain: Vec<Reply>,
}

impl Trial<'_> {
    fn indices(&self) -> std::ops::Range<usize> {
        0..self.workload.prompts.len()
    }

    fn request(&self, index: usize) -> Request {
        let seed = 1234 + index as u64;
        let (sampler, penalties) = match index % 3 {
            0 => (Sampler::GREEDY, Penalties::NONE),
            1 => (Sampler { temperature: 0.8, top_p: 0.95, seed, ..Sampler::GREEDY }, Penalties::NONE),
            _ => {
                let sampler = Sampler { temperature: 1.0, top_k: 20, min_p: 0.01, seed, ..Sampler::GREEDY };
                (sampler, Penalties { repetition: 1.1, presence: 0.3, frequency: 0.1 })
            }
        };
        Request {
            sampler,
            penalties,
            max_tokens: Some(self.workload.reply_tokens),
            top_logprobs: 3,
            drafts: false,
            read_cache: false,
            ..Request::new(self.workload.prompts[index].clone())
        }
    }

    fn plain_tokens(&self, index: usize) -> &[Scored] {
        &self.plain[index].choices[0].tokens
    }

    fn whole_text(&self, index: usize) -> Vec<u32> {
        [self.workload.prompts[index].clone(), self.plain[index].choices[0].ids()].concat()
    }

    /// Runs requests that arrive one turn apart. Also returns the most streams that ran at once.
    fn run(&mut self, requests: Vec<Request>) -> Result<(Vec<Reply>, usize), StartError> {
        let (first, mut most_streams) = (self.next_request, 0);
        let mut replies = vec![Reply::default(); requests.len()];
        let mut requests = requests.into_iter();
        while requests.len() > 0 || !self.scheduler.is_idle() {
            if let Some(request) = requests.next() {
                let valid = validate(&request, self.facts.vocabulary, self.facts.plan.context);
                valid.map_err(|refusal| StartError::InvalidOption(refusal.to_string()))?;
                self.scheduler.add(self.next_request, request);
                self.next_request += 1;
            }
            self.scheduler.turn()?;
            most_streams = most_streams.max(self.scheduler.statistics().running);
            for (id, event) in self.scheduler.take_events() {
                replies[(id - first) as usize].record(event);
            }
        }
        Ok((replies, most_streams))
    }

    fn run_one(&mut self, request: Request) -> Result<Reply, StartError> {
        Ok(self.run(vec![request])?.0.remove(0))
    }

    fn against_plain(&self, index: usize, how: &str, reply: &Reply) -> Option<String> {
        let label = format!("prompt {index} ({} tokens), {how}", self.workload.prompts[index].len());
        difference(&label, reply, &reply.choices[0].tokens, self.plain_tokens(index))
    }

    /// A repeated prompt, and a next turn that goes on from the decoded rows.
    fn cached(&mut self) -> Result<Promise, StartError> {
        let (mut differences, mut reused, mut cached_tokens) = (Vec::new(), 0, 0);
        for index in self.indices() {
            self.scheduler.clear_cache();
            let next_turn = [self.whole_text(index), random::tokens(0, 3, self.facts.vocabulary)].concat();
            let follow_up = |trial: &Self, read_cache| Request {
                prompt: next_turn.clone().into(),
                max_tokens: Some(4),
                read_cache,
                ..trial.request(index)
            };
            self.run_one(self.request(index))?;
            let repeated = self.run_one(Request { read_cache: true, ..self.request(index) })?;
            differences.extend(self.against_plain(index, "repeated", &repeated));
            let (resumed, cold) = (self.run_one(follow_up(self, true))?, self.run_one(follow_up(self, false))?);
            let label = format!("prompt {index}, next turn");
            differences.extend(difference(&label, &resumed, &resumed.choices[0].tokens, &cold.choices[0].tokens));
            reused += usize::from(resumed.cached_tokens > self.workload.prompts[index].len());
            cached_tokens += repeated.cached_tokens + resumed.cached_tokens;
        }
        let evidence = format!("{cached_tokens} tokens restored, {reused} replies reused");
        Ok(Promise { name: "cached = cold", evidence, exercised: reused > 0, differences })
    }

    /// With the engine's own drafts, and with planted ones, which are right and wrong even on random weights.
    fn drafted(&mut self) -> Result<Promise, StartError> {
        let (mut differences, mut counts) = (Vec::new(), DraftCounts::default());
        for index in self.indices() {
            let planted = Planted { reply: self.plain[index].choices[0].ids().into(), at: 0, salt: index };
            for (how, constraint) in [("own drafts", None), ("planted drafts", Some(planted.fork()))] {
                let reply =
                    self.run_one(Request { drafts: true, read_cache: true, constraint, ..self.request(index) })?;
                differences.extend(self.against_plain(index, how, &reply));
                counts += reply.choices[0].drafts;
            }
        }
        let evidence = format!("{} of {} drafts kept", counts.accepted, counts.drafted);
        let exercised = 0 < counts.accepted && counts.accepted < counts.drafted;
        Ok(Promise { name: "drafted = plain", evidence, exercised, differences })
    }

    /// Prompts, decode rows and forked choices in the same steps, without drafts and with them.
    fn batched(&mut self) -> Result<Promise, StartError> {
        let (mut differences, mut most_streams) = (Vec::new(), 0);
        for (how, drafts) in [("batched", false), ("batched with drafts", true)] {
            let request = |index| Request { drafts, read_cache: drafts, choices: 2, ..self.request(index) };
            let (replies, streams) = self.run(self.indices().map(request).collect())?;
            most_streams = most_streams.max(streams);
            for (index, reply) in replies.iter().enumerate() {
                differences.extend(self.against_plain(index, how, reply));
                if self.request(index).sampler.temperature == 0.0 {
                    let label = format!("prompt {index}, second choice, {how}");
                    differences.extend(difference(&label, reply, &reply.choices[1].tokens, self.plain_tokens(index)));
                }
            }
        }
        let evidence = format!("up to {most_streams} streams at once");
        Ok(Promise { name: "batched = solo", evidence, exercised: most_streams > 1, differences })
    }

    fn scored(&mut self) -> Result<Promise, StartError> {
        let (mut differences, mut compared) = (Vec::new(), 0);
        for index in self.indices() {
            let scoring =
                Request { max_tokens: Some(0), prompt_logprobs: Some(3), ..Request::new(self.whole_text(index)) };
            let reply = self.run_one(scoring)?;
            let scores = reply.prompt_scores.get(self.workload.prompts[index].len() - 1..).unwrap_or_default();
            differences.extend(difference(&format!("prompt {index}"), &reply, scores, self.plain_tokens(index)));
            compared += scores.len();
        }
        let evidence = format!("{compared} tokens scored");
        Ok(Promise { name: "scored = generated", evidence, exercised: compared > 0, differences })
    }

    fn chunked(&mut self) -> Result<Promise, StartError> {
        let (mut differences, mut runs) = (Vec::new(), 0);
        let widest = self.settings.prefill_chunk_solo;
        for chunk in CHUNKS.into_iter().chain([widest / 2 + 1]).filter(|&chunk| chunk < widest) {
            self.scheduler.settings.prefill_chunk_solo = chunk;
            for index in self.indices() {
                if (chunk + 1..=chunk * STEPS_PER_PROMPT).contains(&self.workload.prompts[index].len()) {
                    let reply = self.run_one(Request { max_tokens: Some(2), ..self.request(index) })?;
                    let plain = self.plain_tokens(index);
                    let label = format!("prompt {index} in chunks of {chunk}");
                    differences.extend(difference(
                        &label,
                        &reply,
                        &reply.choices[0].tokens,
                        &plain[..plain.len().min(2)],
                    ));
                    runs += 1;
                }
            }
        }
        self.scheduler.settings = self.settings;
        let evidence = format!("{runs} runs in chunks narrower than {widest}");
        Ok(Promise { name: "any chunk size", evidence, exercised: runs > 0, differences })
    }
}

fn difference(label: &str, reply: &Reply, got: &[Scored], plain: &[Scored]) -> Option<String> {
    if let Some(Finish::Failed(failure)) = reply.choices.iter().map(|c| &c.reason).find(|r| **r != Finish::Length) {
        return Some(format!("{label}: {failure}"));
    }
    let bits = |scored: &Scored| -> Vec<_> {
        scored.top.iter().chain([&(scored.token, scored.logprob)]).map(|(id, p)| (*id, p.to_bits())).collect()
    };
    match got.iter().zip(plain).enumerate().find(|(_, (got, plain))| bits(got) != bits(plain)) {
        Some((at, (got, plain))) => Some(format!(
            "{label}: token {at} is {} at {:?} with top {:?}, and plainly {} at {:?} with top {:?}",
            got.token, got.logprob, got.top, plain.token, plain.logprob, plain.top
        )),
        None => (got.len() != plain.len()).then(|| format!("{label}: {} tokens, not {}", got.len(), plain.len())),
    }
}

/// Allows everything, and drafts a known reply with a wrong token at a place that moves.
#[derive(Clone)]
pub(crate) struct Planted {
    pub reply: Arc<[u32]>,
    pub at: usize,
    pub salt: usize,
}

impl Constraint for Planted {
    fn fork(&self) -> Box<dyn Constraint> {
        Box::new(self.clone())
    }

    fn allowed(&mut self) -> Result<Option<Arc<[u32]>>, String> {
        Ok(None)
    }

    fn consume(&mut self, _: u32) -> Result<(), String> {
        self.at += 1;
        Ok(())
    }

    fn roll_back(&mut self, tokens: usize) -> Result<(), String> {
        self.at -= tokens;
        Ok(())
    }

    fn forced(&mut self) -> Vec<u32> {
        let mut drafts: Vec<_> = self.reply.iter().skip(self.at).take(5).copied().collect();
        if let Some(wrong) = drafts.get_mut((self.at + self.salt) % 6) {
            *wrong = wrong.checked_sub(1).unwrap_or(1);
        }
        drafts
    }
}
