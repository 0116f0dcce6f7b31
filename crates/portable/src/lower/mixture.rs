//! Routers and mixtures of experts. Between its products, a mixture has a row for each choice of an expert by a row.

use verbatim_program::{ExpertBiases, Experts, Matrix, Result, Route, RouteScore, RowSet, Value, Vector};

use super::Lowering;
use super::formula::{Formula, call, element, float, leaf, word};
use super::products::Product;
use super::stage::{Rows, Stage};
use crate::arithmetic::{LANES, unsupported};
use crate::kernel::{CHOICE_WORDS, File};
use crate::layout::stacks::Stack;
use crate::plan::{Dispatch, Grid, List, Resource, View};

/// A router keeps four words of workgroup memory for each.
const MOST_EXPERTS: usize = 1024;
const ROUTE_THREADS: usize = 128;
const GATHER_THREADS: usize = 256;
/// Up to this many choices for each expert, gathering them saves too few reads of weights to pay.
const MOST_UNGATHERED: usize = 2;

/// A mixture's choices, as two lists of tiles.
#[derive(Clone, Copy)]
struct Routing {
    rows: Rows,
    experts: usize,
    /// A tile for each choice.
    choices: View,
    /// The tiles of each expert, in a slice of more than `most_ungathered` rows.
    gathered: View,
    most_ungathered: usize,
}

impl Lowering<'_> {
    pub(super) fn route(&mut self, route: &Route, output: Value) -> Result<View> {
        let (rows, experts) = (self.program.node(output).rows, self.program.node(output).width);
        if experts > MOST_EXPERTS {
            return Err(unsupported(format!("a router of {experts} experts (the most is {MOST_EXPERTS})")));
        }
        let (logits, weights) = (self.floats(route.logits), self.float_buffer(rows, experts));
        let choices = self.buffer(Rows { set: rows, times: route.active }, CHOICE_WORDS);
        let scales: Vector = (0..experts).map(|expert| route.scale_of(expert)).collect();
        let dispatch = Dispatch::new(ROUTE_THREADS, &[File::Route], rows, Grid::Rows { across: 1, times: 1 })
            .on_scratch()
            .with_count("MOST_EXPERTS", MOST_EXPERTS)
            .with_flag("IS_SOFTMAX", route.score == RouteScore::Softmax)
            .with_view("logits", logits)
            .with_view("output", weights)
            .with("choices", choices)
            .with("experts", experts)
            .with("chosen", route.active)
            .with("selection_bias", route.selection_bias.as_ref())
            .with("normalises", route.normalise)
            .with("scales", &scales);
        self.emit(dispatch);
        self.choices.insert(output, choices);
        Ok(weights)
    }

    pub(super) fn experts(&mut self, experts: &Experts, output: Value) -> Result<Formula> {
        let node = self.program.node(output);
        let routing = self.gather(experts, node.rows)?;
        let biases = |of: fn(&ExpertBiases) -> &Vector| {
            experts.biases.as_ref().map(|all| List::Floats(all.iter().map(of).cloned().collect()))
        };
        let hidden_width = experts.up[0].rows();
        let biased = |view: View, biases: Option<List>| {
            let Some(biases) = biases else { return element(view) };
            let expert = call("expert_of", [word(routing.choices), Formula::Row]);
            element(view).plus(call("listed_by_row", [word(biases), word(hidden_width), expert, Formula::Column]))
        };
        let (gate, up) = self.inward_products(experts, routing)?;
        let up = biased(up, biases(|own| &own.up));
        let hidden = match (gate.map(|gate| biased(gate, biases(|own| &own.gate))), experts.clamp) {
            (None, _) => up.activated(experts.activation),
            (Some(gate), None) => gate.activated(experts.activation).times(up),
            (Some(gate), Some(clamp)) => {
                let up = up.activated(clamp.of_up()).plus(float(clamp.up_offset));
                gate.activated(clamp.of_gate()).activated(experts.activation).times(up)
            }
        };
        let hidden = self.make_operand(Stage::new(routing.rows, hidden_width, hidden), &experts.down[0]);
        let down = self.stacks.of(experts.down.clone())?;
        let results = self.multiply_routed(&down, hidden, 1, routing);
        let sources = [word(routing.choices), word(experts.active), word(results), word(results.stride)];
        Ok(leaf("combined", sources.into_iter().chain([word(biases(|own| &own.down)), word(node.width)])))
    }

    fn gather(&mut self, experts: &Experts, set: RowSet) -> Result<Routing> {
        let choices = self.choices.get(&experts.routes).copied();
        let choices = choices.ok_or_else(|| unsupported("experts for only some of a router's rows"))?;
        let (count, height) = (experts.up.len(), self.settings.tuning.wide_rows);
        let tiles = (self.capacity.of(set) * experts.active).div_ceil(height) + count;
        let gathered = self.buffer_of(tiles, 2 + height);
        let most_ungathered = MOST_UNGATHERED * count / experts.active;
        let dispatch = Dispatch::new(GATHER_THREADS, &[File::Gather], set, Grid::Fixed([1; 3]))
            .on_scratch()
            .with_count("MOST_EXPERTS", MOST_EXPERTS)
            .with_count("ROWS", height)
            .with("is_picked", set == RowSet::Picked)
            .with("choices", choices)
            .with("tiles", gathered)
            .with("experts", count)
            .with("chosen", experts.active);
        self.emit(Dispatch { counts: most_ungathered + 1..=usize::MAX, ..dispatch });
        Ok(Routing { rows: Rows { set, times: experts.active }, experts: count, choices, gathered, most_ungathered })
    }

    /// The gates' outputs, if there are gates, and the other factors. Those of one format are one product.
    fn inward_products(&mut self, experts: &Experts, routing: Routing) -> Result<(Option<View>, View)> {
        let mut multiply = |matrices: Vec<Matrix>| -> Result<View> {
            let input = self.operand(experts.input, &matrices[0]);
            let stack = self.stacks.of(matrices)?;
            Ok(self.multiply_routed(&stack, input, experts.active, routing))
        };
        match &experts.gate {
            Some(gates) if gates[0].format() == experts.up[0].format() => {
                let both = multiply(
                    gates.iter().zip(&experts.up).flat_map(|(gate, up)| [gate.clone(), up.clone()]).collect(),
                )?;
                Ok((Some(both), both.after_columns(gates[0].rows().next_multiple_of(LANES))))
            }
            gates => Ok((gates.clone().map(&mut multiply).transpose()?, multiply(experts.up.clone())?)),
        }
    }

    /// Each row of `input` serves `choices_per_input` choices.
    fn multiply_routed(&mut self, stack: &Stack, input: View, choices_per_input: usize, routing: Routing) -> View {
        let Routing { rows, experts, choices, gathered, most_ungathered } = routing;
        let panels = stack.panel_count() / experts;
        let output = self.float_buffer(rows, panels * LANES);
        for (counts, tiling, tiles, spare) in [
            (1..=most_ungathered, self.narrow_tiling(stack, 1), choices, 0),
            (most_ungathered + 1..=usize::MAX, self.wide_tiling(stack), gathered, experts),
        ] {
            let grid = Grid::Tiles { height: tiling.rows, times: rows.times, spare, across: tiling.across(panels) };
            for piece in &stack.pieces {
                let dispatch = self
                    .product_dispatch(Product { stack, rows, input, output }, piece, tiling, File::TilesRouted, grid)
                    .bind("tiles", "u32", Resource::Buffer(tiles.buffer))
                    .with("tile_words", tiles.stride)
                    .with("choices_per_input", choices_per_input)
                    .with("panels", panels)
                    .with("first_held", piece.panels.start);
                self.emit(Dispatch { counts: counts.clone(), ..dispatch });
            }
        }
        output
    }
}
