//! What a rank's share of a program sends to the other ranks. The calling thread does all of it.

use bytemuck::{cast_slice, cast_slice_mut};
use verbatim_program::{Exchange, Partition, Result};

use super::Frame;
use crate::memory::Grid;
use crate::plan::{Mailbox, Sharing};

/// A share's place among the ranks.
#[derive(Clone, Copy)]
pub struct Link<'a> {
    pub rank: usize,
    pub exchange: &'a dyn Exchange,
}

pub fn run(frame: &Frame, sharing: &Sharing, output: Grid, rows: usize) -> Result<()> {
    match sharing {
        Sharing::Gather { input, columns, mailbox } => {
            gather(frame, frame.grid(*input), columns, mailbox, output, rows)
        }
        Sharing::Take { input, runs } => {
            for row in 0..rows {
                // SAFETY: no task is running, and the buffers of a kernel do not overlap.
                let (input, output) = unsafe { (frame.grid(*input).row(row), output.row_mut(row)) };
                let taken = runs.iter().flat_map(|run| &input[run.clone()]);
                output.iter_mut().zip(taken).for_each(|(place, &number)| *place = number);
            }
            Ok(())
        }
        Sharing::Embed { table, tokens, mailbox } => {
            let own = tokens.of(frame.link().rank);
            for (row, token) in frame.tokens.iter().map(|&token| token as usize).enumerate() {
                if own.contains(&token) {
                    // SAFETY: no task is running.
                    frame.decode(table, token - own.start, unsafe { output.row_mut(row) });
                }
            }
            let owners: Vec<usize> = frame.tokens.iter().map(|&token| tokens.owner(token as usize)).collect();
            complete_rows(frame, output, &owners, mailbox)
        }
    }
}

fn gather(frame: &Frame, input: Grid, columns: &Partition, mailbox: &Mailbox, output: Grid, rows: usize) -> Result<()> {
    let stride = columns.largest();
    let parcels = all_gather(frame, mailbox, rows * stride, |sent| {
        for (row, place) in sent.chunks_mut(stride).enumerate() {
            // SAFETY: an earlier kernel wrote the input.
            place[..input.shape.width].copy_from_slice(unsafe { input.row(row) });
        }
    })?;
    for (run, parcel) in columns.runs().zip(parcels) {
        for (row, part) in parcel.chunks(stride).enumerate() {
            // SAFETY: no task is running, and the mailbox is another buffer of this kernel.
            let whole = unsafe { output.row_mut(row) };
            whole[run.clone()].copy_from_slice(&part[..run.len()]);
        }
    }
    Ok(())
}

/// Gives every rank the first rows of `grid`, of which each has been written only on the rank that `owners` names.
fn complete_rows(frame: &Frame, grid: Grid, owners: &[usize], mailbox: &Mailbox) -> Result<()> {
    let rows_of = |rank: usize| (0..owners.len()).filter(move |&row| owners[row] == rank);
    let (width, most) = (grid.shape.width, (0..mailbox.ranks).map(|rank| rows_of(rank).count()).max().unwrap_or(0));
    let parcels = all_gather(frame, mailbox, most * width, |sent| {
        for (row, place) in rows_of(frame.link().rank).zip(sent.chunks_mut(width)) {
            // SAFETY: no task is running.
            place.copy_from_slice(unsafe { grid.row(row) });
        }
    })?;
    for (rank, parcel) in parcels.into_iter().enumerate() {
        for (row, numbers) in rows_of(rank).zip(parcel.chunks(width)) {
            // SAFETY: no task is running, and the mailbox is another buffer of this kernel.
            unsafe { grid.row_mut(row) }.copy_from_slice(numbers);
        }
    }
    Ok(())
}

/// Every rank's parcel of `length` numbers, of which `pack` writes this rank's. With none to send, no rank waits.
fn all_gather<'a>(
    frame: &'a Frame,
    mailbox: &Mailbox,
    length: usize,
    pack: impl FnOnce(&mut [f32]),
) -> Result<Vec<&'a [f32]>> {
    if length == 0 {
        return Ok(Vec::new());
    }
    // SAFETY: no task is running, and these two buffers are the kernel's own, which it uses only through this call.
    let (sent, received) = unsafe { (frame.grid(mailbox.sent).row_mut(0), frame.grid(mailbox.received).row_mut(0)) };
    let (sent, received) = (&mut sent[..length], &mut received[..length * mailbox.ranks]);
    pack(sent);
    frame.link().exchange.all_gather(cast_slice(sent), cast_slice_mut(received))?;
    Ok(received.chunks(length).collect())
}
