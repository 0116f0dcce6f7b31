//! Takes pictures through a vision tower, one at a time and with no engine.

use std::ops::Range;
use std::sync::Arc;

use verbatim_engine::Picture;
use verbatim_program::{Encoding, Executor, GivenRows, Result, Tower};

use super::backend::Checker;
use crate::progress;

pub struct Encoder<'a> {
    pub tower: &'a Tower,
    checker: &'a Checker,
    /// Bounds the rows of a picture.
    longest_pass: usize,
    /// Loaded for the first picture.
    executor: Option<Box<dyn Executor>>,
}

impl<'a> Encoder<'a> {
    pub fn new(tower: &'a Tower, checker: &'a Checker, longest_pass: usize) -> Self {
        Self { tower, checker, longest_pass, executor: None }
    }

    /// The rows that `picture` gives its placeholders, which are at `positions`.
    pub fn encode(&mut self, positions: Range<usize>, picture: &Picture) -> Result<GivenRows> {
        let Tower { program, patches, .. } = self.tower;
        let (limits, pools) = self.tower.sizes(self.checker.step_rows, self.longest_pass);
        let loaded = match self.executor.take() {
            Some(loaded) => loaded,
            None => progress::over_matrices("loading", &[program], |progress| {
                self.checker.backend.load(program, &limits, &pools, progress)
            })?,
        };
        let executor = self.executor.insert(loaded).as_mut();
        let mut encoding = Encoding::new(program, *patches, picture.pixels())?;
        let numbers = encoding.advance(executor, picture.pixels(), limits.rows, || true)?;
        Ok(GivenRows { positions, numbers: Arc::new(numbers.expect("nothing stops it before its end")) })
    }
}
