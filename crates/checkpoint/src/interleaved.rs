//! Experts in gpt-oss's layout. The projections that share a fused tensor alternate row by row, and a tensor of floats
//! is stored transposed, as `[experts, inputs, outputs]`. Weights are hashed and saved in the plain layout.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use verbatim_program::{Format, Matrix, MatrixSource, Rows, Vector};

use crate::checkpoint::Used;
use crate::stored::Shape;
use crate::{Checkpoint, Error, ExpertNames, Fused, Result, Role};

impl Checkpoint {
    /// As [`experts`](Self::experts), for a family whose fused tensors are in this layout.
    pub fn interleaved_experts(
        &mut self,
        names: &ExpertNames,
        count: usize,
        [rows, columns]: [usize; 2],
    ) -> Result<Vec<Matrix>> {
        let (&Fused { ref name, part, parts }, first) = (&names.fused, names.of(0));
        let aliases = [name.as_str(), &names.stacked, &first];
        let shape = Shape { stack: Some(count), rows: parts * rows, columns };
        let stack = if let Some(stored) = self.stored.as_mut().filter(|stored| stored.find(name).is_some()) {
            let floats = stored.matrix(name, Shape { rows: columns, columns: shape.rows, ..shape })?;
            self.quantized_if_asked(transposed(floats, count)?, &aliases, Role::Projection)?
        } else if parts > 1 && self.is_stored(name) {
            self.find(&aliases, shape, Role::Projection)?
        } else {
            return self.experts(names, count, [rows, columns]);
        };
        let own = stack.select_every(parts, part)?;
        let member = |expert: usize| Ok(own.select_rows(Some(expert * rows..(expert + 1) * rows))?);
        let members: Vec<Matrix> = (0..count).map(member).collect::<Result<_>>()?;
        self.aliases.extend([first, names.stacked.clone()]);
        self.used.push(Used::Matrices { module: names.stacked.clone(), stacked: true, members: members.clone() });
        Ok(members)
    }

    /// The biases of those matrices, which have `rows` rows. Random ones are drawn from `typical`.
    pub fn interleaved_biases(
        &mut self,
        names: &ExpertNames,
        count: usize,
        rows: usize,
        typical: Range<f32>,
    ) -> Result<Vec<Vector>> {
        let Fused { ref name, part, parts } = names.fused;
        let (plain, fused) = (format!("{}.bias", names.stacked), format!("{name}_bias"));
        let all = if self.stored_shape(&fused).is_some() {
            let (float, values) = self.read_vector(&fused, &[count, parts * rows], typical)?;
            self.keep_vector(&plain, &[count, rows], float, values.into_iter().skip(part).step_by(parts).collect())
        } else {
            self.vector(&plain, &[count, rows], typical)?
        };
        Ok(all.chunks(rows).map(Vector::from).collect())
    }
}

/// A stack of `count` float matrices, with each one transposed.
fn transposed(stored: Matrix, count: usize) -> Result<Matrix> {
    let (name, format) = (stored.name().to_owned(), stored.format());
    let Format::Float(float) = format else {
        return Err(Error::tensor(&name, format!("is transposed and in {format}, which is not supported")));
    };
    let shape = [count * stored.columns(), stored.rows() / count];
    let members = (0..count).map(|_| Mutex::default()).collect();
    Ok(Matrix::new(name, shape, format, Transposed { stored, element_bytes: float.bytes(), members })?)
}

thread_local! {
    /// The member that this thread is part of the way through, which it keeps in memory.
    static IN_USE: RefCell<Option<Arc<Rows>>> = const { RefCell::new(None) };
}

/// Any row of a member needs an element from each of its stored rows, so a member is read whole. Threads share that
/// copy, and each keeps one alive at most.
struct Transposed {
    stored: Matrix,
    element_bytes: usize,
    members: Vec<Mutex<Weak<Rows>>>,
}

impl Transposed {
    fn member(&self, index: usize) -> verbatim_program::Result<Arc<Rows>> {
        let mut shared = self.members[index].lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(member) = shared.upgrade() {
            return Ok(member);
        }
        let (height, mut member) = (self.stored.rows() / self.members.len(), Rows::default());
        self.stored.read(index * height..(index + 1) * height, &mut member)?;
        let member = Arc::new(member);
        *shared = Arc::downgrade(&member);
        Ok(member)
    }
}

impl MatrixSource for Transposed {
    fn append(&self, rows: Range<usize>, into: &mut Rows) -> verbatim_program::Result<()> {
        let (height, size) = (self.stored.columns(), self.element_bytes);
        let row_bytes = self.stored.rows() / self.members.len() * size;
        let mut next = rows.start;
        while next < rows.end {
            let (member, first) = (self.member(next / height)?, next % height);
            let own = first..height.min(first + rows.end - next);
            let filled = into.codes.len();
            into.codes.resize(filled + own.len() * row_bytes, 0);
            for (column, stored_row) in member.codes.chunks_exact(height * size).enumerate() {
                let elements = stored_row[own.start * size..own.end * size].chunks_exact(size);
                for (row, element) in into.codes[filled..].chunks_exact_mut(row_bytes).zip(elements) {
                    row[column * size..][..size].copy_from_slice(element);
                }
            }
            IN_USE.set((own.end < height).then_some(member));
            next += own.len();
        }
        Ok(())
    }
}
