//! An executor in front of another, which reads the rows of a program's n-gram tables for each step.

use std::collections::{HashMap, VecDeque};

use rayon::iter::{IndexedParallelIterator, IntoParallelRefIterator, ParallelIterator};

use super::Ngram;
use super::history::History;
use crate::{
    Adapter, AdapterId, Error, Executor, Limits, Pools, Program, Progress, Release, Result, STEPS_IN_FLIGHT, SlotId,
    StateUnit, Step, StepOutput, Token, Transfer, Value,
};

/// The fewest rows that are worth waking another thread for. Each is a few dozen small reads.
const TASK_ROWS: usize = 8;

/// For each [`Ngram`] node in program order, its output for all of a step's rows, row-major.
pub type SuppliedRows = Vec<(Value, Vec<f32>)>;

/// An executor that is given the outputs of its [`Ngram`] nodes.
pub trait TakesRows: Executor {
    /// The rows are for the next call of [`submit`](Executor::submit).
    fn supply(&mut self, rows: SuppliedRows);
}

/// The host must know a token to read its rows. So a step that takes a [`Token::Picked`] first waits for the step before.
pub struct NgramReader<E> {
    inner: E,
    program: Program,
    limits: Limits,
    pools: Pools,
    /// The most earlier tokens that a hash reads.
    remembered: usize,
    histories: HashMap<SlotId, History>,
    /// Of the steps that the caller has not collected, the oldest have ended and are here, and the rest are `running`.
    ended: VecDeque<StepOutput>,
    running: usize,
    /// One for each pick of the newest step. They are its tokens once no step is running.
    picked_tokens: Vec<u32>,
}

impl<E: TakesRows + 'static> NgramReader<E> {
    /// `inner` has loaded `program`. It is returned as it is if the program has no such table.
    pub fn around(inner: E, program: &Program, limits: &Limits, pools: &Pools) -> Box<dyn Executor> {
        let Some(longest) = program.ngrams().map(|(_, ngram)| ngram.multipliers.len()).max() else {
            return Box::new(inner);
        };
        Box::new(Self {
            inner,
            program: program.clone(),
            limits: *limits,
            pools: pools.clone(),
            remembered: longest - 1,
            histories: HashMap::new(),
            ended: VecDeque::new(),
            running: 0,
            picked_tokens: Vec::new(),
        })
    }
}

impl<E: TakesRows> NgramReader<E> {
    fn check_room(&self) -> Result<()> {
        if self.ended.len() + self.running == STEPS_IN_FLIGHT {
            return Err(Error::InvalidStep(format!("more than {STEPS_IN_FLIGHT} steps in flight")));
        }
        Ok(())
    }

    fn note_started(&mut self, step: &Step) {
        self.running += 1;
        self.picked_tokens = vec![0; step.picks()];
    }

    /// Waits for the oldest step that is running.
    fn finish_step(&mut self) -> Result<StepOutput> {
        self.running = self.running.saturating_sub(1);
        let output = self.inner.collect()?;
        if self.running == 0 {
            let outcomes = output.segments.iter().flat_map(|segment| &segment.picks);
            self.picked_tokens = outcomes.map(|outcome| outcome.as_ref().map_or(0, |picked| picked.token)).collect();
        }
        Ok(output)
    }

    fn id_of(&self, token: Token) -> u32 {
        match token {
            Token::Known(id) => id,
            Token::Picked(index) => self.picked_tokens[index],
        }
    }

    /// The histories that a step's transfers replace.
    fn copied_histories(&self, step: &Step) -> HashMap<SlotId, History> {
        let mut changed = HashMap::new();
        for transfer in &step.transfers {
            if let Transfer::Slot { from, to } = *transfer {
                let copy = self.history(&changed, from);
                changed.insert(to, copy);
            }
        }
        changed
    }

    fn history(&self, changed: &HashMap<SlotId, History>, slot: SlotId) -> History {
        changed.get(&slot).or(self.histories.get(&slot)).cloned().unwrap_or_default()
    }

    /// Reads the step's rows, and adds the histories that it leaves to `changed`.
    fn read_rows(&self, step: &Step, changed: &mut HashMap<SlotId, History>) -> Result<SuppliedRows> {
        let mut hashed: Vec<Vec<u32>> = Vec::with_capacity(step.rows());
        for segment in &step.segments {
            let slot = segment.folded.expect("a program with n-grams has folded state").slot;
            let tokens: Vec<u32> = segment.tokens.iter().map(|&token| self.id_of(token)).collect();
            let mut history = self.history(changed, slot);
            let known = history.advance(segment, &tokens, self.remembered);
            changed.insert(slot, history);
            let rows = known.len() - tokens.len()..known.len();
            hashed.extend(rows.map(|row| known[row.saturating_sub(self.remembered)..=row].to_vec()));
        }
        let read = |(node, ngram): (Value, &Ngram)| {
            let rows = hashed.par_iter().with_min_len(TASK_ROWS).map(|tokens| ngram.embed(tokens));
            Ok((node, rows.collect::<Result<Vec<_>>>()?.concat()))
        };
        self.program.ngrams().map(read).collect()
    }

    /// The most tokens in a history.
    fn capacity(&self) -> usize {
        self.remembered + self.limits.tentative
    }
}

impl<E: TakesRows> Executor for NgramReader<E> {
    fn submit(&mut self, step: &Step) -> Result<()> {
        self.check_room()?;
        step.check(&self.program, &self.limits, &self.pools, self.picked_tokens.len())?;
        let mut tokens = step.segments.iter().flat_map(|segment| &segment.tokens);
        if tokens.any(|token| matches!(token, Token::Picked(_))) {
            while self.running > 0 {
                let output = self.finish_step()?;
                self.ended.push_back(output);
            }
        }
        let mut changed = self.copied_histories(step);
        let rows = self.read_rows(step, &mut changed)?;
        self.inner.supply(rows);
        self.inner.submit(step)?;
        self.histories.extend(changed);
        self.note_started(step);
        Ok(())
    }

    fn submit_draft(&mut self, step: &Step, ahead: usize) -> Result<()> {
        self.check_room()?;
        self.inner.submit_draft(step, ahead)?;
        let changed = self.copied_histories(step);
        self.histories.extend(changed);
        self.note_started(step);
        Ok(())
    }

    fn collect(&mut self) -> Result<StepOutput> {
        match self.ended.pop_front() {
            Some(output) => Ok(output),
            None => self.finish_step(),
        }
    }

    fn logits(&mut self) -> Result<Vec<f32>> {
        self.inner.logits()
    }

    /// A slot's bytes are followed by its history.
    fn save(&mut self, unit: StateUnit) -> Result<Vec<u8>> {
        let mut saved = self.inner.save(unit)?;
        if let StateUnit::Slot(slot) = unit {
            saved.extend(self.history(&HashMap::new(), slot).to_bytes(self.capacity()));
        }
        Ok(saved)
    }

    fn restore(&mut self, unit: StateUnit, saved: &[u8]) -> Result<()> {
        let StateUnit::Slot(slot) = unit else { return self.inner.restore(unit, saved) };
        let misfit = || Error::InvalidStep(format!("{} bytes do not fit {unit:?}", saved.len()));
        let state_bytes = saved.len().checked_sub(History::saved_bytes(self.capacity())).ok_or_else(misfit)?;
        let history = History::from_bytes(&saved[state_bytes..]).ok_or_else(misfit)?;
        self.inner.restore(unit, &saved[..state_bytes])?;
        self.histories.insert(slot, history);
        Ok(())
    }

    fn set_adapter(&mut self, id: AdapterId, adapter: Option<&Adapter>) -> Result<()> {
        self.inner.set_adapter(id, adapter)
    }

    fn release(&mut self, what: Release) -> Result<()> {
        self.inner.release(what)
    }

    /// Rows are read from the new program's tables from then on.
    fn replace_weights(&mut self, program: &Program, progress: Progress) -> Result<()> {
        self.inner.replace_weights(program, progress)?;
        self.program = program.clone();
        Ok(())
    }

    fn reclaim(&mut self, pools: &Pools) -> Result<()> {
        self.inner.reclaim(pools)?;
        self.pools = pools.clone();
        Ok(())
    }

    /// The inner executor would only be waited for.
    fn runs_ahead(&self) -> bool {
        false
    }
}
