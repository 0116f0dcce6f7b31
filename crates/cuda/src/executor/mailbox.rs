//! The host's side of one step in flight: the words that go down to the GPU, and the outcomes that come back.

use std::sync::Arc;

use verbatim_program::{NoPick, Outcome, Pick, Picked, Program, Result, Step, StepOutput};

use crate::driver::{Event, Gpu, Memory, Pinned, Stream};
use crate::kernel::constants::{NON_FINITE, PICKED};
use crate::kernel::records::OutcomeRecord;

/// A mailbox serves one step at a time: [`expect`](Self::expect) and [`send`](Self::send), [`close`](Self::close) after the step's launches, and
/// [`receive`](Self::receive).
pub struct Mailbox {
    words: Pinned,
    /// The sampler writes an [`OutcomeRecord`] for each pick straight into this host memory.
    outcomes: Pinned,
    done: Event,
    /// For each pick, and how many of those each segment has.
    wanted: Vec<Wanted>,
    pick_counts: Vec<usize>,
}

/// The parts of its record that a pick asked for. The rest are stale.
#[derive(Default)]
struct Wanted {
    top_logprobs: usize,
    scored: bool,
    listed: Option<Arc<[u32]>>,
    /// Whether the likeliest end at the first token that cannot be drawn.
    is_processed: bool,
}

impl Mailbox {
    pub fn new(gpu: &Arc<Gpu>, most_picks: usize, step_bytes: usize) -> Result<Self> {
        Ok(Self {
            outcomes: Pinned::zeroed(gpu, most_picks * size_of::<OutcomeRecord>() / size_of::<u32>())?,
            words: Pinned::zeroed(gpu, step_bytes / size_of::<u32>())?,
            done: Event::new(gpu)?,
            wanted: Vec::new(),
            pick_counts: Vec::new(),
        })
    }

    pub fn outcomes_address(&self) -> u64 {
        self.outcomes.address()
    }

    /// Makes room for a step of `bytes`. The copy of the last step that was sent must have ended.
    pub fn enlarge(&mut self, gpu: &Arc<Gpu>, bytes: usize) -> Result<()> {
        self.words = Pinned::zeroed(gpu, bytes / size_of::<u32>())?;
        Ok(())
    }

    /// Notes what the picks of `step`, which `program` will run, want back.
    pub fn expect(&mut self, program: &Program, step: &Step) {
        let wanted = |pick: &Pick| match program.selector() {
            // A selector reports none of them.
            Some(_) => Wanted::default(),
            None => Wanted {
                top_logprobs: pick.top_logprobs.min(program.vocabulary()),
                scored: pick.score.is_some(),
                listed: pick.listed.clone(),
                is_processed: pick.reports_processed(),
            },
        };
        self.pick_counts = step.pick_counts();
        self.wanted.clear();
        self.wanted.extend(step.segments.iter().flat_map(|segment| &segment.picks).map(wanted));
    }

    /// Starts to copy a step's words to the GPU.
    ///
    /// # Safety
    /// The mailbox's last step, if it had one, has been received.
    pub unsafe fn send(&mut self, stream: &Stream, words: &[u32], to: &Memory) -> Result<()> {
        // SAFETY: the last copy from this memory has ended, and nothing writes to it again until this one has.
        unsafe {
            let staged = &mut self.words.words()[..words.len()];
            staged.copy_from_slice(words);
            stream.start_write(to, 0, staged)
        }
    }

    /// Marks the end of the step's work on `stream`.
    pub fn close(&self, stream: &Stream) -> Result<()> {
        stream.record(&self.done)
    }

    /// It passes when the step has ended.
    pub fn done(&self) -> &Event {
        &self.done
    }

    /// Waits for the step, and returns the outcomes of each of its segments.
    pub fn receive(&mut self) -> Result<StepOutput> {
        self.done.wait()?;
        // SAFETY: the only step that writes to this mailbox has ended.
        let records: &[OutcomeRecord] = bytemuck::cast_slice(unsafe { self.outcomes.words() });
        let outcomes = records.iter().zip(&self.wanted).map(|(record, wanted)| outcome(record, wanted));
        Ok(StepOutput::new(&self.pick_counts, outcomes))
    }
}

fn outcome(record: &OutcomeRecord, wanted: &Wanted) -> Outcome {
    let likeliest = record.top_tokens.iter().copied().zip(record.top_logprobs).take(wanted.top_logprobs);
    match record.status {
        PICKED => Ok(Picked {
            token: record.token,
            logprob: record.logprob,
            top: match &wanted.listed {
                Some(listed) => listed.iter().copied().zip(record.listed).collect(),
                None => likeliest.filter(|&(_, logprob)| !wanted.is_processed || logprob > f32::NEG_INFINITY).collect(),
            },
            scored: wanted.scored.then_some(record.scored),
        }),
        NON_FINITE => Err(NoPick::NonFinite),
        _ => Err(NoPick::NothingAllowed),
    }
}
