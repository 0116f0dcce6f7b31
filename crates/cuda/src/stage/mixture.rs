//! Mixtures of experts: routing, and the experts' products over rows sorted by expert.

use verbatim_program::{Error, Experts, Node, Result, Route, RouteScore, RowSet};

use super::product::{Epilogue, Product};
use super::{Argument, Launch, Setting, Stage, WARP, arguments};
use crate::pack::{Pack, TILE};
use crate::plan::{BufferId, Floats, Plan, Size};
use crate::shape::Shape;
use crate::source::{Defines, Kernel};

/// A lane marks its chosen experts in one word.
const MOST_EXPERTS: usize = 32 * WARP;
const CHOICE_BYTES: usize = 8;
const BATCH_BYTES: usize = 12;
const FEWEST_TILE_ROWS: usize = 8;

fn defines(experts: usize, active: usize) -> Defines {
    Defines::default().with("EXPERTS", experts).with("ACTIVE", active)
}

pub struct Routing {
    rows: RowSet,
    kernel: Kernel,
    logits: Floats,
    biases: Argument,
    scale: f32,
    weights: Floats,
    pub choices: BufferId,
}

impl Routing {
    pub fn new(plan: &mut Plan, node: &Node, route: &Route, logits: Floats, weights: Floats) -> Result<Self> {
        if node.width > MOST_EXPERTS {
            return Err(Error::Unsupported(format!("more than {MOST_EXPERTS} experts on CUDA")));
        }
        let kernel = defines(node.width, route.active)
            .flag("SOFTMAX", route.score == RouteScore::Softmax)
            .flag("NORMALISE", route.normalise)
            .kernel("route.cu", "route");
        let biases = plan.constant(route.selection_bias.as_deref().unwrap_or(&vec![0.0; node.width]));
        let choices = plan.buffer(Size::Rows(node.rows, route.active * CHOICE_BYTES));
        Ok(Self { rows: node.rows, kernel, logits, biases, scale: route.scale, weights, choices })
    }
}

impl Stage for Routing {
    fn rows(&self) -> RowSet {
        self.rows
    }

    fn launches(&self, Setting { shape, .. }: &Setting) -> Vec<Launch> {
        vec![Launch {
            label: "route".to_owned(),
            kernel: self.kernel.clone(),
            grid: [shape.count(self.rows), 1],
            threads: WARP,
            shared_bytes: 0,
            arguments: arguments![
                self.rows,
                self.logits.argument(),
                self.logits.stride,
                self.logits.plane(shape, self.rows),
                self.biases,
                self.scale,
                self.weights.argument(),
                self.weights.stride,
                self.choices,
            ],
        }]
    }
}

/// Each chosen expert's output, not yet weighted or summed.
#[derive(Debug, Clone, Copy)]
pub struct ExpertOutputs {
    pub outputs: Floats,
    pub choices: BufferId,
    /// For each choice, its row of `outputs`.
    pub places: BufferId,
}

pub struct Mixture {
    rows: RowSet,
    experts: usize,
    active: usize,
    input: BufferId,
    input_panels: usize,
    sorted: BufferId,
    batches: BufferId,
    products: [Product; 2],
    pub outputs: ExpertOutputs,
}

/// Room for `choices` rows sorted by expert, each expert's starting at a multiple of 8.
fn sorted_rows(choices: usize, experts: usize) -> usize {
    (choices + 7 * choices.min(experts)).next_multiple_of(8)
}

impl Mixture {
    pub fn new(plan: &mut Plan, rows: RowSet, op: &Experts, input: BufferId, choices: BufferId) -> Self {
        let (experts, active) = (op.up.len(), op.active);
        let inward = match &op.gate {
            Some(gates) => {
                let pairs = gates.iter().zip(&op.up).flat_map(|(gate, up)| [gate.clone(), up.clone()]);
                Pack { interleaved: true, ..Pack::stacked(pairs) }
            }
            None => Pack::stacked(op.up.iter().cloned()),
        };
        let outward = Pack::stacked(op.down.iter().cloned());
        let (input_panels, hidden_panels) = (inward.blocks(), outward.blocks());
        let most_rows = sorted_rows(Shape::largest(&plan.limits).count(rows) * active, experts);
        let [sorted, hidden, outputs, batches] =
            [2 * TILE * input_panels, 2 * TILE * hidden_panels, 4 * TILE * input_panels, BATCH_BYTES]
                .map(|row_bytes| plan.buffer(Size::Fixed(most_rows * row_bytes)));
        let products = [
            Product::new(plan, inward, rows, sorted, hidden, Epilogue::Activated(op.activation)),
            Product::new(plan, outward, rows, hidden, outputs, Epilogue::Sums { split: false }),
        ];
        let outputs = Floats { buffer: outputs, first_column: 0, stride: TILE * input_panels, split: false };
        let outputs = ExpertOutputs { outputs, choices, places: plan.buffer(Size::Rows(rows, 4 * active)) };
        Self { rows, experts, active, input, input_panels, sorted, batches, products, outputs }
    }
}

impl Stage for Mixture {
    fn rows(&self) -> RowSet {
        self.rows
    }

    fn launches(&self, setting: &Setting) -> Vec<Launch> {
        let rows = setting.shape.count(self.rows);
        let choices = rows * self.active;
        let sorted_rows = sorted_rows(choices, self.experts);
        // Twice the average, so that most experts' weights are read once.
        let most_tile_rows = if setting.target.hopper { 128 } else { 64 };
        let tile_rows =
            (2 * choices / self.experts).min(rows).next_power_of_two().clamp(FEWEST_TILE_ROWS, most_tile_rows);
        let dispatch = Launch {
            label: "dispatch".to_owned(),
            kernel: defines(self.experts, self.active).kernel("route.cu", "dispatch"),
            grid: [choices.min(2 * setting.target.processors), 1],
            threads: 256,
            shared_bytes: 0,
            arguments: arguments![
                self.rows,
                self.outputs.choices,
                self.input,
                rows,
                self.input_panels,
                tile_rows,
                self.outputs.places,
                self.batches,
                self.sorted,
                sorted_rows,
            ],
        };
        let products = self
            .products
            .iter()
            .map(|product| product.for_experts(self.experts, self.batches, tile_rows, sorted_rows, setting));
        [dispatch].into_iter().chain(products).collect()
    }
}
