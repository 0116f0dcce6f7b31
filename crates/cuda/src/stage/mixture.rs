//! Mixtures of experts. See `kernels/route.cu`.
//!
//! [`Routing`] chooses each row's experts. [`Mixture`] sorts the rows into batches by expert, and runs the experts' two
//! products over those. The row-wise chain that reads the result weights and adds each row's outputs.

use verbatim_program::{Error, Experts, Node, Result, Route, RouteScore, RowSet};

use super::product::tiling::PORTABLE_TILE_ROWS;
use super::product::{Epilogue, ExpertBatches, Product};
use super::{Grid, Launch, LaunchContext, Stage};
use crate::kernel::argument::Pointer;
use crate::kernel::constants::{PANEL_ROW_BYTES, SWIZZLE_ROWS, WARP};
use crate::kernel::entries::{DISPATCH, DispatchArguments, ROUTE, RouteArguments};
use crate::kernel::records::{Batch, Choice};
use crate::kernel::source::Defines;
use crate::layout::Reservations;
use crate::layout::pack::{Pack, TILE};
use crate::layout::scratch::{Floats, Panels};

/// A warp routes a row, and each of its lanes marks its chosen experts in one word.
const MOST_EXPERTS: usize = WARP * u32::BITS as usize;
/// The rows that one block routes, and the shortest tile of a product. A step with no more rows needs no sorting: the
/// routing kernel gives each chosen expert a batch of them all.
const UNSORTED_ROWS: usize = 8;
/// The most rows in a batch with `wgmma`.
const MOST_HOPPER_TILE_ROWS: usize = 128;
const DISPATCH_THREADS: usize = 256;
const DISPATCH_BLOCKS_EACH: usize = 2;

fn defines(experts: usize, active: usize) -> Defines {
    Defines::default().with("EXPERTS", experts).with("ACTIVE", active)
}

/// What routing leaves for the experts.
#[derive(Debug, Clone, Copy)]
pub struct Routes {
    /// Each row's experts, in ascending order.
    pub choices: Pointer<Choice>,
    /// For each choice, its row among the experts' outputs.
    pub places: Pointer<u32>,
    batches: Pointer<Batch>,
}

pub struct Routing {
    rows: RowSet,
    active: usize,
    defines: Defines,
    logits: Floats,
    biases: Pointer<f32>,
    scale: f32,
    /// In place of `scale`, if each expert has its own.
    scales: Option<Pointer<f32>>,
    /// The op's own value: a weight for every expert.
    weights: Floats,
    pub routes: Routes,
}

impl Routing {
    pub fn new(memory: &mut Reservations, node: &Node, route: &Route, logits: Floats, weights: Floats) -> Result<Self> {
        let (experts, rows, active) = (node.width, node.rows, route.active);
        if experts > MOST_EXPERTS {
            return Err(Error::Unsupported(format!("more than {MOST_EXPERTS} experts on CUDA")));
        }
        let defines = defines(experts, active)
            .flag("SOFTMAX", route.score == RouteScore::Softmax)
            .flag("NORMALISE", route.normalise)
            .flag("OWN_SCALES", route.expert_scales.is_some());
        let biases = memory.weights.constant(route.selection_bias.as_deref().unwrap_or(&vec![0.0; experts]));
        let scales: Vec<f32> = (0..experts).map(|expert| route.scale_of(expert)).collect();
        let scales = route.expert_scales.is_some().then(|| memory.weights.constant(&scales));
        let routes = Routes {
            choices: memory.scratch.for_each_row(rows, active),
            places: memory.scratch.for_each_row(rows, active),
            batches: memory.scratch.for_each_row(rows, active),
        };
        Ok(Self { rows, active, defines, logits, biases, scale: route.scale, scales, weights, routes })
    }
}

impl Stage for Routing {
    fn rows(&self) -> RowSet {
        self.rows
    }

    fn launches(&self, LaunchContext { shape, .. }: &LaunchContext) -> Vec<Launch> {
        let grid = Grid::new([shape.count(self.rows) / UNSORTED_ROWS, 1], UNSORTED_ROWS * WARP);
        let arguments = RouteArguments {
            picked: self.rows,
            logits: self.logits.first,
            stride: self.logits.stride,
            plane: self.logits.plane(shape, self.rows),
            biases: self.biases,
            scale: self.scale,
            scales: self.scales,
            weights: self.weights.first,
            weight_stride: self.weights.stride,
            choices: self.routes.choices,
            places: self.routes.places,
            batches: self.routes.batches,
            most_batches: UNSORTED_ROWS * self.active,
        };
        vec![Launch::new(ROUTE, &self.defines, grid, arguments)]
    }
}

/// Each chosen expert's output, not yet weighted or summed.
#[derive(Debug, Clone, Copy)]
pub struct ExpertOutputs {
    pub outputs: Floats,
    pub routes: Routes,
}

pub struct Mixture {
    rows: RowSet,
    experts: usize,
    active: usize,
    input: Panels,
    /// The number of panels in a row of the input.
    input_panels: usize,
    /// A copy of a row of the input for each choice, sorted by expert.
    sorted: Panels,
    /// From the input to the hidden rows, and from those to the outputs.
    inward: Product,
    outward: Product,
    /// What the first product writes, and what the second reads. They differ only if ranks divide the hidden columns.
    pub hidden: [Panels; 2],
    pub outputs: ExpertOutputs,
}

/// The room for `choices` rows sorted by expert, when each expert's rows start where a copy can.
pub fn sorted_rows(choices: usize, experts: usize) -> usize {
    let most_padding = (SWIZZLE_ROWS - 1) * choices.min(experts);
    (choices + most_padding).next_multiple_of(SWIZZLE_ROWS)
}

impl Mixture {
    pub fn new(memory: &mut Reservations, rows: RowSet, op: &Experts, input: Panels, routes: Routes) -> Self {
        let (experts, active) = (op.up.len(), op.active);
        let mut inward = match &op.gate {
            Some(gates) => {
                let pairs = gates.iter().zip(&op.up).flat_map(|(gate, up)| [gate.clone(), up.clone()]);
                Pack { interleaved: true, ..Pack::stacked(pairs) }
            }
            None => Pack::stacked(op.up.iter().cloned()),
        };
        let mut outward = Pack::stacked(op.down.iter().cloned());
        for (expert, biases) in op.biases.iter().flatten().enumerate() {
            inward.members[2 * expert].bias = Some(biases.gate.clone());
            inward.members[2 * expert + 1].bias = Some(biases.up.clone());
            outward.members[expert].bias = Some(biases.down.clone());
        }
        let (input_panels, hidden_panels) = (inward.blocks(), outward.blocks());

        let most_rows = sorted_rows(memory.scratch.most(rows) * active, experts);
        let sorted = Panels(memory.scratch.array(most_rows * input_panels * PANEL_ROW_BYTES));
        let hidden = Panels(memory.scratch.array(most_rows * hidden_panels * PANEL_ROW_BYTES));
        let computed = match op.up[0].rows() {
            all if all == op.down[0].columns() => hidden,
            own => Panels(memory.scratch.array(most_rows * own.div_ceil(TILE) * PANEL_ROW_BYTES)),
        };
        let stride = outward.tiles() / experts * TILE;
        let outputs = Floats { first: memory.scratch.array(most_rows * stride), stride, split: false };
        Self {
            rows,
            experts,
            active,
            input,
            input_panels,
            sorted,
            inward: Product::new(
                memory.weights,
                inward,
                rows,
                sorted.into(),
                Epilogue::Activated(op.activation, op.clamp, computed),
            ),
            outward: Product::new(memory.weights, outward, rows, hidden.into(), Epilogue::Sums(outputs)),
            hidden: [computed, hidden],
            outputs: ExpertOutputs { outputs, routes },
        }
    }

    fn batches(&self, context: &LaunchContext) -> ExpertBatches {
        let rows = context.shape.count(self.rows);
        let choices = rows * self.active;
        // Twice an expert's average share, so that most experts' weights are read once.
        let wanted_rows = (2 * choices / self.experts).min(rows).next_power_of_two();
        let most_tile_rows = if context.gpu.hopper { MOST_HOPPER_TILE_ROWS } else { PORTABLE_TILE_ROWS };
        let tile_rows = wanted_rows.clamp(UNSORTED_ROWS, most_tile_rows);
        ExpertBatches {
            batches: self.outputs.routes.batches,
            // At worst, every expert has a batch that is not full.
            most_batches: choices.min(self.experts + choices / tile_rows),
            experts: self.experts,
            tile_rows,
            sorted_rows: sorted_rows(choices, self.experts),
            shared_input: None,
            awaits_batches: false,
        }
    }

    /// The launch that sorts the rows and lists the batches.
    fn dispatch(&self, batches: &ExpertBatches, context: &LaunchContext) -> Launch {
        let (rows, routes) = (context.shape.count(self.rows), self.outputs.routes);
        let blocks = (rows * self.active).min(DISPATCH_BLOCKS_EACH * context.gpu.processors);
        let arguments = DispatchArguments {
            picked: self.rows,
            choices: routes.choices,
            input: self.input.0,
            input_rows: rows,
            panels: self.input_panels,
            tile_rows: batches.tile_rows,
            places: routes.places,
            batches: routes.batches,
            most_batches: batches.most_batches,
            output: self.sorted.0,
            output_rows: batches.sorted_rows,
        };
        Launch::new(DISPATCH, &defines(self.experts, self.active), Grid::new([blocks, 1], DISPATCH_THREADS), arguments)
    }
}

impl Stage for Mixture {
    fn rows(&self) -> RowSet {
        self.rows
    }

    fn launches(&self, context: &LaunchContext) -> Vec<Launch> {
        let batches = self.batches(context);
        let mut launches = Vec::new();
        let mut first_batches = ExpertBatches { awaits_batches: true, ..batches };
        if context.shape.count(self.rows) > UNSORTED_ROWS {
            launches.push(self.dispatch(&batches, context));
        } else {
            first_batches.shared_input = Some(self.input);
        }
        // Which of the outward weights will be read is not known to the host, so the first product fetches none.
        launches.push(self.inward.for_experts(first_batches, &LaunchContext { upcoming: None, ..*context }));
        launches.push(self.outward.for_experts(batches, context));
        launches
    }
}
