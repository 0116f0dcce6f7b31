//! Mixtures of experts: routing, and the experts' products over rows sorted by expert.

use verbatim_program::{Error, Experts, Node, Result, Route, RouteScore, RowSet};

use super::product::{Batches, Epilogue, PORTABLE_TILE_ROWS, Product};
use super::{Argument, Launch, Setting, Stage, WARP, arguments};
use crate::pack::{Pack, TILE};
use crate::plan::{BufferId, Floats, Plan, Size};
use crate::shape::Shape;
use crate::source::{Defines, Kernel};

/// A lane marks its chosen experts in one word.
const MOST_EXPERTS: usize = 32 * WARP;
const CHOICE_BYTES: usize = 8;
const BATCH_BYTES: usize = 12;
/// Also the rows that one block routes. A step with no more needs no sorting.
const FEWEST_TILE_ROWS: usize = 8;

fn defines(experts: usize, active: usize) -> Defines {
    Defines::default().with("EXPERTS", experts).with("ACTIVE", active)
}

/// What routing leaves for the experts.
#[derive(Debug, Clone, Copy)]
pub struct Routes {
    pub choices: BufferId,
    /// For each choice, its row of the experts' outputs.
    pub places: BufferId,
    batches: BufferId,
}

pub struct Routing {
    rows: RowSet,
    unsorted_batches: usize,
    kernel: Kernel,
    logits: Floats,
    biases: Argument,
    scale: f32,
    weights: Floats,
    pub routes: Routes,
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
        let biases = plan.weights.constant(route.selection_bias.as_deref().unwrap_or(&vec![0.0; node.width]));
        let [choices, places, batches] =
            [CHOICE_BYTES, 4, BATCH_BYTES].map(|bytes| plan.buffer(Size::Rows(node.rows, route.active * bytes)));
        let (routes, unsorted_batches) = (Routes { choices, places, batches }, FEWEST_TILE_ROWS * route.active);
        Ok(Self { rows: node.rows, unsorted_batches, kernel, logits, biases, scale: route.scale, weights, routes })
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
            grid: [shape.count(self.rows) / FEWEST_TILE_ROWS, 1],
            threads: FEWEST_TILE_ROWS * WARP,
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
                self.routes.choices,
                self.routes.places,
                self.routes.batches,
                self.unsorted_batches,
            ],
        }]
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
    input: BufferId,
    input_panels: usize,
    sorted: BufferId,
    products: [Product; 2],
    pub outputs: ExpertOutputs,
}

/// Room for `choices` rows sorted by expert, each expert's starting at a multiple of 8.
fn sorted_rows(choices: usize, experts: usize) -> usize {
    (choices + 7 * choices.min(experts)).next_multiple_of(8)
}

impl Mixture {
    pub fn new(plan: &mut Plan, rows: RowSet, op: &Experts, input: BufferId, routes: Routes) -> Self {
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
        let [sorted, hidden, outputs] = [2 * TILE * input_panels, 2 * TILE * hidden_panels, 4 * TILE * input_panels]
            .map(|row_bytes| plan.buffer(Size::Fixed(most_rows * row_bytes)));
        let products = [
            Product::new(plan, inward, rows, sorted, hidden, Epilogue::Activated(op.activation)),
            Product::new(plan, outward, rows, hidden, outputs, Epilogue::Sums { split: false }),
        ];
        let outputs = Floats { buffer: outputs, first_column: 0, stride: TILE * input_panels, split: false };
        Self {
            rows,
            experts,
            active,
            input,
            input_panels,
            sorted,
            products,
            outputs: ExpertOutputs { outputs, routes },
        }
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
        let most_tile_rows = if setting.target.hopper { 128 } else { PORTABLE_TILE_ROWS };
        let tile_rows =
            (2 * choices / self.experts).min(rows).next_power_of_two().clamp(FEWEST_TILE_ROWS, most_tile_rows);
        let most = choices.min(self.experts + choices / tile_rows);
        let routes = self.outputs.routes;
        let batches = Batches {
            table: routes.batches,
            most,
            experts: self.experts,
            tile_rows,
            shared_input: None,
            settled: false,
        };
        let dispatch = Launch {
            label: "dispatch".to_owned(),
            kernel: defines(self.experts, self.active).kernel("route.cu", "dispatch"),
            grid: [choices.min(2 * setting.target.processors), 1],
            threads: 256,
            shared_bytes: 0,
            arguments: arguments![
                self.rows,
                routes.choices,
                self.input,
                rows,
                self.input_panels,
                tile_rows,
                routes.places,
                routes.batches,
                batches.most,
                self.sorted,
                sorted_rows,
            ],
        };
        let [inward, outward] = &self.products;
        let sorts = rows > FEWEST_TILE_ROWS;
        let first = Batches { shared_input: Some(self.input).filter(|_| !sorts), ..batches };
        let second = Batches { settled: true, ..batches };
        let products = [
            inward.for_experts(first, sorted_rows, &Setting { upcoming: None, ..*setting }),
            outward.for_experts(second, sorted_rows, setting),
        ];
        sorts.then_some(dispatch).into_iter().chain(products).collect()
    }
}
