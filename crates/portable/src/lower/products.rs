//! Embeddings and products. A product only multiplies: its bias, activation, gate and residual are left to the row-wise
//! dispatch after it, which has to run anyway to round the next product's input.

use std::ops::RangeInclusive;

use verbatim_program::{Linear, MAX_ADAPTER_RANK, Matrix, Result, RowSet, Value};

use super::Lowering;
use super::formula::{Formula, call, element, leaf, listed, word};
use super::stage::{Rows, Stage};
use crate::arithmetic::LANES;
use crate::kernel::File;
use crate::layout::stacks::{Piece, Stack};
use crate::plan::{Dispatch, Grid, Resource, View};

const EMBED_THREADS: usize = 64;
/// The outputs that one workgroup adapts.
const ADAPTED_OUTPUTS: usize = 2048;
/// With one thread for each output, small workgroups reach more of a GPU's cores.
const NARROW_FLOAT_THREADS: usize = 32;

/// A kernel for products, and the shape of its tiles.
#[derive(Clone, Copy)]
pub(super) struct Tiling {
    file: File,
    threads: usize,
    pub rows: usize,
    /// For each thread.
    panels: usize,
}

/// A stack, the rows that it multiplies, and where the results go.
#[derive(Clone, Copy)]
pub(super) struct Product<'a> {
    pub stack: &'a Stack,
    pub rows: Rows,
    pub input: View,
    pub output: View,
}

impl Tiling {
    /// The workgroups that cover this many panels.
    pub fn across(&self, panels: usize) -> usize {
        if self.file == File::ProductNarrow { panels } else { panels.div_ceil(self.threads / LANES * self.panels) }
    }
}

impl Lowering<'_> {
    /// Decodes a row of `table` for each of the step's tokens, or for each that `tokens` lists.
    pub(super) fn embed(&mut self, table: &Matrix, rows: Rows, tokens: Option<View>) -> Result<View> {
        let stack = self.stacks.of(vec![table.clone()])?;
        let output = self.float_buffer(rows, table.columns());
        let grid = Grid::Rows { across: table.columns().div_ceil(EMBED_THREADS), times: rows.times };
        for piece in &stack.pieces {
            let dispatch = Dispatch::new(EMBED_THREADS, &[File::Embed], rows.set, grid).on_scratch();
            let dispatch = dispatch.with("tokens", tokens).with("columns", table.columns()).with_view("output", output);
            self.emit(with_weights(dispatch, &stack, piece).with("first_held", piece.panels.start));
        }
        Ok(output)
    }

    /// Lowers a product together with its siblings of the same format. A matrix that has other uses stays by itself.
    pub(super) fn linear(&mut self, node: Value) -> Result<()> {
        let first = self.dataflow.linear(node).expect("the node is a product");
        let joins = |other: &Linear| {
            let are_unshared = [first.weight, other.weight].iter().all(|weight| !self.shared_matrices.contains(weight));
            other.node == node || are_unshared && other.weight.format() == first.weight.format()
        };
        let siblings: Vec<Linear> = self.dataflow.siblings(first.input).into_iter().filter(joins).collect();
        let stack = self.stacks.of(siblings.iter().map(|linear| linear.weight.clone()).collect())?;
        let rows = Rows::from(self.program.node(node).rows);
        let adapted_input = self.program.takes_adapters().then(|| self.floats(first.input));
        let input = self.operand(first.input, first.weight);
        let output = self.float_buffer(rows, stack.panel_count() * LANES);
        for (counts, tiling) in self.tilings(&stack) {
            self.multiply(Product { stack: &stack, rows, input, output }, tiling, counts);
        }
        for (index, linear) in siblings.iter().enumerate() {
            let own = output.after_columns(stack.first_panel(index) * LANES);
            let mut bias = linear.bias.map(listed);
            if let Some(input) = adapted_input {
                self.adapt(linear, rows.set, input, own);
                bias = bias.map(|bias| call("unless_adapted", [bias]));
            }
            match bias {
                Some(bias) => self.formulas[linear.node.0] = Some(element(own).plus(bias)),
                None => self.places[linear.node.0] = Some(own),
            }
        }
        Ok(())
    }

    fn adapt(&mut self, linear: &Linear, rows: RowSet, input: View, output: View) {
        let grid = Grid::Rows { across: linear.weight.rows().div_ceil(ADAPTED_OUTPUTS), times: 1 };
        let dispatch = Dispatch::new(MAX_ADAPTER_RANK, &[File::Adapter], rows, grid)
            .on_scratch()
            .with_count("OUTPUTS", ADAPTED_OUTPUTS)
            .with("is_picked", rows == RowSet::Picked)
            .with("node", linear.node.0)
            .with_view("input", input)
            .with_view("output", output)
            .with("inputs", linear.weight.columns())
            .with("outputs", linear.weight.rows())
            .with("bias", linear.bias);
        self.emit(Dispatch { is_for_adapters: true, ..dispatch });
    }

    fn multiply(&mut self, product: Product, tiling: Tiling, counts: RangeInclusive<usize>) {
        for piece in &product.stack.pieces {
            let grid =
                Grid::Tiles { height: tiling.rows, times: 1, spare: 0, across: tiling.across(piece.panels.len()) };
            let output = product.output.after_columns(piece.panels.start * LANES);
            let dispatch = self
                .product_dispatch(Product { output, ..product }, piece, tiling, File::TilesPlain, grid)
                .with("is_picked", product.rows.set == RowSet::Picked)
                .with("panels", piece.panels.len())
                .with("first_held", 0);
            self.emit(Dispatch { counts: counts.clone(), ..dispatch });
        }
    }

    /// Each head's rows of `weight` are a matrix of the stack, and each head of the input a row of its own.
    pub(super) fn head_linear(&mut self, input: Value, weight: &Matrix, heads: usize) -> Result<Formula> {
        let (outputs, rows) = (weight.rows() / heads, Rows { set: self.program.node(input).rows, times: heads });
        let by_head = |view: View, width: usize| [word(view), word(view.stride), word(heads), word(width)];
        let matrices = (0..heads).map(|head| weight.select_rows(Some(head * outputs..(head + 1) * outputs)));
        let stack = self.stacks.of(matrices.collect::<Result<_>>()?)?;
        let split = leaf("split_by_head", by_head(self.floats(input), weight.columns()));
        let input = self.make_operand(Stage::new(rows, weight.columns(), split), weight);
        let panels = outputs.div_ceil(LANES);
        let output = self.float_buffer(rows, panels * LANES);
        for (counts, tiling) in self.tilings(&stack) {
            let grid = Grid::HeadTiles { height: tiling.rows, heads, across: tiling.across(panels) };
            for piece in &stack.pieces {
                let dispatch = self
                    .product_dispatch(
                        Product { stack: &stack, rows, input, output },
                        piece,
                        tiling,
                        File::TilesHeads,
                        grid,
                    )
                    .with("is_picked", rows.set == RowSet::Picked)
                    .with("heads", heads)
                    .with("panels", panels)
                    .with("first_held", piece.panels.start);
                self.emit(Dispatch { counts: counts.clone(), ..dispatch });
            }
        }
        Ok(leaf("joined_heads", by_head(output, outputs)))
    }

    /// The kernel for each number of rows.
    fn tilings(&self, stack: &Stack) -> Vec<(RangeInclusive<usize>, Tiling)> {
        let most = self.settings.tuning.most_narrow_rows;
        let narrow = match stack.panels.integer_group() {
            Some(_) => vec![(1..=1, 1), (2..=most.min(4), 4), (5..=most, 8)],
            None => vec![(1..=1, 1), (2..=most, 4)],
        };
        let narrow = narrow.into_iter().map(|(counts, rows)| (counts, self.narrow_tiling(stack, rows)));
        narrow.chain([(most + 1..=usize::MAX, self.wide_tiling(stack))]).collect()
    }

    pub(super) fn narrow_tiling(&self, stack: &Stack, rows: usize) -> Tiling {
        match stack.panels.integer_group() {
            Some(_) => {
                Tiling { file: File::ProductNarrow, threads: self.settings.tuning.narrow_threads, rows, panels: 1 }
            }
            None => Tiling { file: File::ProductFloats, threads: NARROW_FLOAT_THREADS, rows, panels: 1 },
        }
    }

    pub(super) fn wide_tiling(&self, stack: &Stack) -> Tiling {
        let tuning = self.settings.tuning;
        let file = if stack.panels.integer_group().is_some() { File::ProductWide } else { File::ProductFloats };
        Tiling { file, threads: tuning.wide_threads, rows: tuning.wide_rows, panels: tuning.wide_panels }
    }

    /// It lacks the parameters of its `tiles`, and `panels` and `first_held`.
    pub(super) fn product_dispatch(
        &self,
        product: Product,
        piece: &Piece,
        tiling: Tiling,
        tiles: File,
        grid: Grid,
    ) -> Dispatch {
        let Product { stack, rows, input, output } = product;
        let panels = stack.panels;
        let registers = (tiling.file != File::ProductNarrow).then_some(File::Registers);
        let files: Vec<File> = [tiles, File::Product].into_iter().chain(registers).chain([tiling.file]).collect();
        let mut dispatch = Dispatch::new(tiling.threads, &files, rows.set, grid)
            .with_count("ROWS", tiling.rows)
            .with_count("PANELS", tiling.panels)
            .bind("input", "vec4u", Resource::Buffer(input.buffer))
            .bind("output", "f32", Resource::Buffer(output.buffer))
            .with("input_start", input.start / 4)
            .with("input_stride", input.stride / 4)
            .with("output_start", output.start)
            .with("output_stride", output.stride)
            .with("blocks", panels.blocks());
        if panels.integer_group().is_some() {
            dispatch.kernel.files.insert(0, File::Blocks);
            dispatch = dispatch.with_count("BLOCKS", self.settings.tuning.narrow_blocks.div_ceil(panels.terms()));
        } else {
            let pieces = if tiling.panels == 1 { (panels.bits() / 4).min(4) } else { 1 };
            dispatch = dispatch.with_count("PIECES", pieces).with_count("QUADS", pieces * 32 / panels.bits());
        }
        dispatch.detail = format!("{} x {} {}", piece.panels.len() * LANES, panels.columns, panels.format);
        with_weights(dispatch, stack, piece)
    }
}

/// Adds all that `weights.wgsl` needs, and the file that reads the stack's kind of codes.
fn with_weights(mut dispatch: Dispatch, stack: &Stack, piece: &Piece) -> Dispatch {
    let panels = stack.panels;
    let codes = if panels.integer_group().is_some() { File::Integers } else { File::Floats };
    dispatch.kernel.files.splice(..0, [File::Weights, codes]);
    dispatch.kernel.constants.extend(panels.constants());
    dispatch
        .bind("weight_pieces", "vec4u", Resource::Piece(piece.index))
        .bind("weight_words", "u32", Resource::Piece(piece.index))
        .with("panel_words", panels.panel_words())
        .with("scales", panels.scales_start())
        .with("units", panels.units_start())
        .with("held", piece.panels.len())
}
