//! The sampler, and the selector that some draft passes have in its place.

use verbatim_program::{MAX_CANDIDATES, Result, RowSet, Selector};

use super::Lowering;
use super::stage::Rows;
use crate::kernel::File;
use crate::plan::{Dispatch, Grid, View};

/// One workgroup reads a whole row. That is a few percent of a step, and saves several dispatches.
const THREADS: usize = 512;
const FEW_THREADS: usize = 32;
const MOST_TOKENS_FOR_FEW_THREADS: usize = 8192;

impl Lowering<'_> {
    /// Returns the logits.
    pub(super) fn pick(&mut self) -> Result<View> {
        let logits = self.floats(self.program.logits());
        match self.program.selector() {
            Some(selector) => self.select(selector, logits)?,
            None => {
                let adjusted = self.buffer(RowSet::Picked, self.program.vocabulary());
                self.emit(
                    self.over_logits(&[File::Noise, File::Outcomes, File::Ranking, File::Sample], logits)
                        .with("adjusted", adjusted),
                );
            }
        }
        Ok(logits)
    }

    fn over_logits(&self, files: &[File], logits: View) -> Dispatch {
        let vocabulary = self.program.vocabulary();
        let threads = if vocabulary <= MOST_TOKENS_FOR_FEW_THREADS {
            FEW_THREADS
        } else {
            THREADS.min(self.settings.most_threads)
        };
        Dispatch::new(threads, files, RowSet::Picked, Grid::Rows { across: 1, times: 1 })
            .on_scratch()
            .with_view("logits", logits)
            .with("vocabulary", vocabulary)
    }

    fn select(&mut self, selector: &Selector, logits: View) -> Result<()> {
        let gates = self.floats(selector.gates);
        let rows = Rows { set: RowSet::Picked, times: selector.candidates + 1 };
        let [tokens, scores] = [(); 2].map(|()| self.buffer(rows, 1));
        let with_lists = |dispatch: Dispatch| {
            dispatch.with("tokens", tokens).with("scores", scores).with("candidates", selector.candidates)
        };
        self.emit(with_lists(self.over_logits(&[File::Ranking, File::Candidates], logits)));
        let predecessors = self.embed(&selector.predecessors, rows, Some(tokens))?;
        let successors = self.embed(&selector.successors, rows, Some(tokens))?;
        let path = Dispatch::new(
            MAX_CANDIDATES,
            &[File::Noise, File::Outcomes, File::Path],
            RowSet::Picked,
            Grid::Segments { across: 1 },
        )
        .on_scratch()
        .with_view("gates", gates)
        .with_view("predecessors", predecessors)
        .with_view("successors", successors)
        .with("rank", selector.successors.columns());
        self.emit(with_lists(path));
        Ok(())
    }
}
