//! Matrices that one dispatch multiplies, panel after panel, and the pieces into which the binding limit cuts them.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use verbatim_program::{Matrix, Result};

use super::WORD_BYTES;
use super::panels::Panels;
use crate::arithmetic::{LANES, unsupported};

/// Matrices with the same columns and format: the products of one input, or a mixture's experts.
pub struct Stack {
    pub matrices: Vec<Matrix>,
    pub panels: Panels,
    /// For each matrix, and then the end of the last.
    first_panels: Vec<usize>,
    pub pieces: Vec<Piece>,
}

/// Some panels of a stack, in a buffer of their own. A cut between outputs moves no bit.
#[derive(Clone)]
pub struct Piece {
    /// Among the pieces of all stacks, in order.
    pub index: usize,
    pub panels: Range<usize>,
}

impl Stack {
    pub fn first_panel(&self, matrix: usize) -> usize {
        self.first_panels[matrix]
    }

    pub fn panel_count(&self) -> usize {
        self.first_panels[self.matrices.len()]
    }

    /// The matrix that has a panel, and its rows there.
    pub fn rows_of(&self, panel: usize) -> (&Matrix, Range<usize>) {
        let index = self.first_panels.partition_point(|&first| first <= panel) - 1;
        let (matrix, first_row) = (&self.matrices[index], (panel - self.first_panels[index]) * LANES);
        (matrix, first_row..matrix.rows().min(first_row + LANES))
    }
}

/// All the stacks of a program. A list of matrices that is asked for twice, as a tied head is, is held once.
pub struct Stacks {
    piece_bytes: usize,
    in_order: Vec<Arc<Stack>>,
    known: HashMap<Vec<Matrix>, Arc<Stack>>,
    pieces: usize,
}

impl Stacks {
    pub fn new(piece_bytes: usize) -> Self {
        Self { piece_bytes, in_order: Vec::new(), known: HashMap::new(), pieces: 0 }
    }

    pub fn of(&mut self, matrices: Vec<Matrix>) -> Result<Arc<Stack>> {
        if let Some(stack) = self.known.get(&matrices) {
            return Ok(Arc::clone(stack));
        }
        let panels = Panels::new(matrices[0].format(), matrices[0].columns());
        let mut first_panels = vec![0];
        for matrix in &matrices {
            first_panels.push(first_panels[first_panels.len() - 1] + matrix.rows().div_ceil(LANES));
        }
        let (count, most) = (first_panels[matrices.len()], self.piece_bytes / (panels.panel_words() * WORD_BYTES));
        if most == 0 {
            return Err(unsupported(format!("{:?} in bindings of {} bytes", matrices[0], self.piece_bytes)));
        }
        let each = count.div_ceil(count.div_ceil(most));
        let piece = |(index, first): (usize, usize)| Piece { index, panels: first..count.min(first + each) };
        let pieces: Vec<Piece> = (self.pieces..).zip((0..count).step_by(each)).map(piece).collect();
        self.pieces += pieces.len();
        let stack = Arc::new(Stack { matrices: matrices.clone(), panels, first_panels, pieces });
        self.in_order.push(Arc::clone(&stack));
        self.known.insert(matrices, Arc::clone(&stack));
        Ok(stack)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Stack> {
        self.in_order.iter().map(Arc::as_ref)
    }

    pub fn bytes(&self) -> usize {
        self.iter().map(|stack| stack.panel_count() * stack.panels.panel_words() * WORD_BYTES).sum()
    }
}
