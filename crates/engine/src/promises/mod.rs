//! Proves the promises on any back end and weights: every way of running a request gives the bits of the plain way.

mod planted;
mod report;

use verbatim_program::{Backend, Sampler};

use crate::clock::wall_clock;
use crate::event::{DraftCounts, Finish, Scored};
use crate::options::{DraftPolicy, Options, Programs, RowCheck, StartError};
use crate::prompt::Prompt;
use crate::random;
use crate::reply::Reply;
use crate::request::{Constraint, Penalties, Request};
use crate::scheduler::Scheduler;
use crate::status::Facts;
use crate::stream::{RequestId, SubmissionId};
use crate::terms::Validator;
use planted::PlantedDrafts;
pub use report::{Promise, Report};

/// The narrow chunks that are tried: one row, a few, a page, and two pages and a row.
const CHUNKS: [usize; 4] = [1, 7, 64, 129];
/// A prompt is not cut into more chunks than this.
const STEPS_PER_PROMPT: usize = 160;
const TOP_LOGPROBS: usize = 3;

/// What to run. The prompts take turns at being greedy, sampled, and sampled with penalties.
#[derive(Debug, Clone)]
pub struct Workload {
    /// At least two, so that they can share steps.
    pub prompts: Vec<Prompt>,
    /// At least 8, so that some drafts are kept and some are not.
    pub reply_tokens: usize,
}

impl Workload {
    /// Prompts of seeded random tokens.
    pub fn random(vocabulary: usize, prompt_lengths: &[usize], reply_tokens: usize) -> Self {
        let prompts = (1..).zip(prompt_lengths).map(|(seed, &length)| random::tokens(seed, length, vocabulary).into());
        Self { prompts: prompts.collect(), reply_tokens }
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
    let mut trial = Trial { scheduler, facts, workload, next_submission: 0, plain: Vec::new() };
    for index in 0..workload.prompts.len() {
        let reply = trial.run_one(trial.request(index))?;
        trial.plain.push(reply);
    }
    let checks = [Trial::cached, Trial::drafted, Trial::batched, Trial::scored, Trial::chunked];
    Ok(Report { promises: checks.into_iter().map(|check| check(&mut trial)).collect::<Result<_, _>>()? })
}

/// A loaded model, driven by hand so that it is known which requests share a step.
struct Trial<'a> {
    scheduler: Scheduler,
    facts: Facts,
    workload: &'a Workload,
    next_submission: SubmissionId,
    /// Each prompt's reply: alone, cold and with no drafts.
    plain: Vec<Reply>,
}

impl Trial<'_> {
    fn indices(&self) -> std::ops::Range<usize> {
        0..self.workload.prompts.len()
    }

    /// The plain way to run a prompt.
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
            top_logprobs: TOP_LOGPROBS,
            drafts: false,
            read_cache: false,
            ..Request::new(self.workload.prompts[index].clone())
        }
    }

    fn plain_tokens(&self, index: usize) -> &[Scored] {
        &self.plain[index].choices[0].tokens
    }

    fn prompt_length(&self, index: usize) -> usize {
        self.workload.prompts[index].tokens.len()
    }

    /// A prompt with `more` tokens after it.
    fn continued(&self, index: usize, more: &[u32]) -> Prompt {
        let prompt = &self.workload.prompts[index];
        Prompt { tokens: [&prompt.tokens[..], more].concat().into(), ..prompt.clone() }
    }

    /// Runs requests that arrive one turn apart. Also returns the most streams that ran at once.
    fn run(&mut self, requests: Vec<Request>) -> Result<(Vec<Reply>, usize), StartError> {
        let first = self.next_submission;
        let mut most_streams = 0;
        let mut validator = Validator::new(self.facts.vocabulary, self.facts.plan.context, self.facts.pictures);
        let mut replies = vec![Reply::default(); requests.len()];
        let mut requests = requests.into_iter();
        while requests.len() > 0 || !self.scheduler.is_idle() {
            if let Some(request) = requests.next() {
                let terms =
                    validator.accept(request).map_err(|refusal| StartError::InvalidOption(refusal.to_string()))?;
                self.scheduler.add(RequestId { submission: self.next_submission, index: 0 }, terms);
                self.next_submission += 1;
            }
            self.scheduler.turn()?;
            most_streams = most_streams.max(self.scheduler.statistics().running);
            for (id, event) in self.scheduler.take_events() {
                replies[(id.submission - first) as usize].record(event);
            }
        }
        Ok((replies, most_streams))
    }

    fn run_one(&mut self, request: Request) -> Result<Reply, StartError> {
        Ok(self.run(vec![request])?.0.remove(0))
    }

    fn against_plain(&self, index: usize, how: &str, reply: &Reply) -> Option<String> {
        let label = format!("prompt {index} ({} tokens), {how}", self.prompt_length(index));
        difference(&label, reply, &reply.choices[0].tokens, self.plain_tokens(index))
    }

    /// A repeated prompt, and a next turn that goes on from the decoded rows.
    fn cached(&mut self) -> Result<Promise, StartError> {
        let (mut differences, mut reused, mut cached_tokens) = (Vec::new(), 0, 0);
        for index in self.indices() {
            self.scheduler.clear_cache();
            let more = [self.plain[index].choices[0].ids(), random::tokens(0, 3, self.facts.vocabulary)].concat();
            let next_turn = self.continued(index, &more);
            let follow_up = |trial: &Self, read_cache| Request {
                prompt: next_turn.clone(),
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
            reused += usize::from(resumed.cached_tokens > self.prompt_length(index));
            cached_tokens += repeated.cached_tokens + resumed.cached_tokens;
        }
        let evidence = format!("{cached_tokens} tokens restored, {reused} replies reused");
        Ok(Promise { name: "cached = cold", evidence, exercised: reused > 0, differences })
    }

    /// With the engine's own drafts, and with planted ones, which are right and wrong even on random weights.
    fn drafted(&mut self) -> Result<Promise, StartError> {
        let (mut differences, mut counts) = (Vec::new(), DraftCounts::default());
        for index in self.indices() {
            let planted = PlantedDrafts::new(&self.plain[index].choices[0].ids(), index);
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

    /// A reply's tokens as part of a prompt: scored cold, and then from the cached scores and state of its first half.
    fn scored(&mut self) -> Result<Promise, StartError> {
        let (mut differences, mut compared) = (Vec::new(), 0);
        let scoring = |prompt: Prompt| Request {
            max_tokens: Some(0),
            prompt_logprobs: Some(TOP_LOGPROBS),
            ..Request::new(prompt)
        };
        for index in self.indices() {
            let is_two_way = self.facts.pictures.is_some_and(|limits| limits.is_two_way);
            if is_two_way && !self.workload.prompts[index].pictures.is_empty() {
                continue;
            }
            let (reply, prompt_length) = (self.plain[index].choices[0].ids(), self.prompt_length(index));
            self.scheduler.clear_cache();
            let cold = self.run_one(scoring(self.continued(index, &reply)))?;
            self.scheduler.clear_cache();
            self.run_one(scoring(self.continued(index, &reply[..reply.len() / 2])))?;
            let resumed = self.run_one(scoring(self.continued(index, &reply)))?;
            for (how, reply) in [("cold", cold), ("from the cache", resumed)] {
                let scores = reply.prompt_scores.get(prompt_length - 1..).unwrap_or_default();
                let label = format!("prompt {index}, {how}");
                differences.extend(difference(&label, &reply, scores, self.plain_tokens(index)));
                compared += scores.len();
            }
        }
        let evidence = format!("{compared} tokens scored");
        Ok(Promise { name: "scored = generated", evidence, exercised: compared > 0, differences })
    }

    /// The first tokens of each reply, after a prompt that was cut into other chunks.
    fn chunked(&mut self) -> Result<Promise, StartError> {
        let (mut differences, mut runs) = (Vec::new(), 0);
        let widest = self.scheduler.settings.prefill_chunk_solo;
        for chunk in CHUNKS.into_iter().chain([widest / 2 + 1]).filter(|&chunk| chunk < widest) {
            self.scheduler.settings.prefill_chunk_solo = chunk;
            for index in self.indices() {
                if (chunk + 1..=chunk * STEPS_PER_PROMPT).contains(&self.prompt_length(index)) {
                    let reply = self.run_one(Request { max_tokens: Some(2), ..self.request(index) })?;
                    let plain = self.plain_tokens(index);
                    let plain = &plain[..plain.len().min(2)];
                    let label = format!("prompt {index} in chunks of {chunk}");
                    differences.extend(difference(&label, &reply, &reply.choices[0].tokens, plain));
                    runs += 1;
                }
            }
        }
        self.scheduler.settings.prefill_chunk_solo = widest;
        let evidence = format!("{runs} runs in chunks narrower than {widest}");
        Ok(Promise { name: "any chunk size", evidence, exercised: runs > 0, differences })
    }
}

/// Describes the failure of a reply, or the first of the tokens that it `got` whose bits are not the `plain` ones.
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
