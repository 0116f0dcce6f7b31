//! Lowers the ops of a rank's share.
//!
//! Each exchange is lowered where its node stands, so all ranks make them in one order. A value that only products read
//! travels as the bf16 panels that they take, and any other in f32.

use std::sync::Arc;

use verbatim_program::{Experts, Matrix, Partition, Result, RowSet, ShareOp, Value};

use super::Lowering;
use crate::kernel::argument::Pointer;
use crate::kernel::constants::{OCTET, PANEL_COLUMNS};
use crate::layout::scratch::Panels;
use crate::stage::inputs::Embed;
use crate::stage::rowwise::chain::Sink;
use crate::stage::share::{Exchange, HalfMixture, Height, MovePanels, Parcels, panel_row_bytes};

impl Lowering<'_, '_> {
    pub(super) fn share(&mut self, value: Value, op: &ShareOp) -> Result<()> {
        match op {
            ShareOp::Gather { input, columns } if self.dataflow.feeds_only_products(value) => {
                self.gather_panels(value, *input, columns)
            }
            ShareOp::Gather { input, columns } => self.gather_floats(value, *input, columns),
            ShareOp::Embed { table, tokens } => {
                self.shared_embed(value, table, tokens);
                Ok(())
            }
            ShareOp::Experts { held, hidden } => self.shared_experts(value, held, hidden),
            // It waits until a stage needs its result.
            ShareOp::Take { .. } => Ok(()),
        }
    }

    fn gather_panels(&mut self, value: Value, input: Value, columns: &Partition) -> Result<()> {
        let (rows, row_bytes) = (self.program.node(value).rows, panel_row_bytes(columns.largest()));
        let (own, whole) = (self.in_panels(input)?, self.output_panels(value));
        // Equal numbers of whole panels, one rank's after another's, are already the panels of the whole.
        let is_even = |width: usize| width == columns.largest() && width.is_multiple_of(PANEL_COLUMNS);
        if widths(columns).into_iter().all(is_even) {
            self.stages.push(Exchange { rows, height: Height::Tiled, row_bytes, sent: own.0, received: whole.0 });
            return Ok(());
        }
        let parcels = Panels(self.exchange(own.0, rows, Height::Tiled, row_bytes));
        let (from, to) = ((parcels, Height::Tiled), (whole, Height::Tiled));
        self.stages.push(MovePanels { rows, each_row: 1, widths: widths(columns), from, to });
        Ok(())
    }

    fn gather_floats(&mut self, value: Value, input: Value, columns: &Partition) -> Result<()> {
        // The other ranks know where a row lies only if it has a buffer to itself. Parts of a sum are added on the way.
        let own_stride = self.program.node(input).width.next_multiple_of(OCTET);
        let own = match self.stored.floats.get(&input) {
            Some(&own) if !own.split && own.stride == own_stride && own.first.location.offset == 0 => own,
            _ => {
                let own = self.reserve_floats(input);
                self.run_rowwise(vec![Sink::Floats(input, own)], &[])?;
                own
            }
        };
        self.exchange_floats(value, own.first, columns.largest().next_multiple_of(OCTET));
        Ok(())
    }

    /// Each rank sends every row, and has written those whose tokens are its own.
    fn shared_embed(&mut self, value: Value, table: &Matrix, tokens: &Partition) {
        let mut stage = Embed::new(&mut self.memory, table);
        stage.first_token = tokens.of(self.program.rank().expect("only a share has such an op")).start;
        let own = stage.output;
        self.stages.push(stage);
        self.exchange_floats(value, own.first, own.stride);
    }

    /// The hidden rows travel in the order of the choices, on which all ranks agree.
    fn shared_experts(&mut self, value: Value, held: &Experts, hidden: &Partition) -> Result<()> {
        let (rows, active, row_bytes) = (self.program.node(value).rows, held.active, panel_row_bytes(hidden.largest()));
        let mixture = Arc::new(self.mixture(value, held)?);
        let ([computed, whole], places) = (mixture.hidden, mixture.outputs.routes.places);
        let (sorted, by_choice) = (Height::Sorted { active, experts: held.up.len(), places }, Height::Sent(active));
        let own = Panels(self.memory.scratch.for_each_row(rows, active * row_bytes));

        self.stages.push(HalfMixture::Inward(Arc::clone(&mixture)));
        let (from, to) = ((computed, sorted), (own, by_choice));
        self.stages.push(MovePanels { rows, each_row: active, widths: vec![held.up[0].rows()], from, to });
        let parcels = Panels(self.exchange(own.0, rows, by_choice, row_bytes));
        let (from, to) = ((parcels, by_choice), (whole, sorted));
        self.stages.push(MovePanels { rows, each_row: active, widths: widths(hidden), from, to });
        self.stages.push(HalfMixture::Outward(mixture));
        Ok(())
    }

    fn exchange_floats(&mut self, value: Value, own: Pointer<f32>, stride: usize) {
        let rows = self.program.node(value).rows;
        let first = self.exchange(own.cast(), rows, Height::Sent(1), stride * size_of::<f32>()).cast();
        self.stored.parcels.insert(value, Parcels { first, stride });
    }

    /// Adds the exchange of the buffer that `sent` starts, and returns a new one that gets all the parcels.
    fn exchange(&mut self, sent: Pointer<u8>, rows: RowSet, height: Height, row_bytes: usize) -> Pointer<u8> {
        let bytes_for_a_row = if let Height::Sent(each) = height { each * row_bytes } else { row_bytes };
        self.memory.scratch.enlarge(sent, rows, bytes_for_a_row);
        let received = self.memory.scratch.for_each_row(rows, self.program.ranks() * bytes_for_a_row);
        self.stages.push(Exchange { rows, height, row_bytes, sent, received });
        received
    }
}

fn widths(partition: &Partition) -> Vec<usize> {
    partition.runs().map(|run| run.len()).collect()
}
