//! The programs that every rank has built for itself, under names that are the same on all of them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use verbatim_program::Program;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ProgramId {
    /// Counts the times that the ranks have opened weights.
    opening: u64,
    index: usize,
    takes_adapters: bool,
}

/// All ranks make the same changes to theirs.
pub struct Shelf {
    by_opening: BTreeMap<u64, Vec<Program>>,
    /// The opening of the program that was loaded last.
    in_use: u64,
}

impl Shelf {
    pub fn new(programs: Vec<Program>) -> Self {
        Self { by_opening: BTreeMap::from([(0, programs)]), in_use: 0 }
    }

    /// A number for the next opening, which no program here has.
    pub fn next_opening(&self) -> u64 {
        self.by_opening.last_key_value().map_or(0, |(last, _)| last + 1)
    }

    /// Of the older programs only those in use are kept, since new weights may yet be given up.
    pub fn add(&mut self, opening: u64, programs: Vec<Program>) {
        self.by_opening.retain(|&older, _| older == self.in_use);
        self.by_opening.insert(opening, programs);
    }

    /// Matrices are equal only to their own clones, so this tells apart programs that differ only in their weights.
    pub fn find(&self, program: &Program) -> Option<ProgramId> {
        let is_it =
            |known: &Program| known.nodes().len() == program.nodes().len() && known.matrices() == program.matrices();
        self.by_opening.iter().find_map(|(&opening, programs)| {
            Some(ProgramId {
                opening,
                index: programs.iter().position(is_it)?,
                takes_adapters: program.takes_adapters(),
            })
        })
    }

    /// Notes that a program is being loaded, and returns it.
    pub fn take_into_use(&mut self, id: ProgramId) -> Option<Program> {
        let program = self.by_opening.get(&id.opening)?.get(id.index)?.clone();
        self.in_use = id.opening;
        Some(if id.takes_adapters { program.with_adapters() } else { program })
    }
}
