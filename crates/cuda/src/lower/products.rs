//! Lowers the products of one input together, in as few launches as their formats allow.

use verbatim_program::{Activation, Format, GatedPair, Linear, Result, Value};

use super::Lowering;
use crate::layout::pack::{Member, Pack, TILE};
use crate::stage::product::shrink::Shrink;
use crate::stage::product::{Epilogue, Product, ProductInput};

/// What products must have in common to be packed as one matrix.
#[derive(Clone, Copy, PartialEq)]
struct PackClass {
    format: Format,
    split: bool,
    fp8_inputs: bool,
}

impl<'a> Lowering<'a, '_> {
    /// Adds a stage for each gated pair among the products of `input`, and then one for each class of the others.
    pub(super) fn products_of(&mut self, input: Value) -> Result<()> {
        let mut waiting = self.dataflow.siblings(input);
        self.lowered_products.extend(waiting.iter().map(|linear| linear.node));
        let (takes_fp8, takes_bf16): (Vec<Linear>, Vec<Linear>) =
            waiting.iter().partition(|linear| self.class(linear).fp8_inputs);
        let needs_bf16 = !takes_bf16.is_empty() || self.program.takes_adapters();
        let panels = if needs_bf16 { Some(self.in_panels(input)?.into()) } else { None };
        let rounded = if takes_fp8.is_empty() { None } else { Some(self.in_fp8(input, &takes_fp8)?.into()) };
        let input_for = |class: PackClass| -> ProductInput {
            let form = if class.fp8_inputs { rounded } else { panels };
            form.expect("the input was stored for each of its products")
        };
        while let Some((pair, activation)) = waiting.iter().find_map(|&gate| self.fusable_pair(gate)) {
            waiting.retain(|linear| linear.node != pair.gate.node && linear.node != pair.up.node);
            self.gated_product(input_for(self.class(&pair.gate)), pair, activation);
        }
        if let [only] = waiting[..]
            && let Some((output, activation)) = self.fusable_activation(only)
        {
            let pack =
                Pack { fp8_inputs: self.class(&only).fp8_inputs, members: vec![member(&only)], interleaved: false };
            let epilogue = Epilogue::Activated(activation, None, self.output_panels(output));
            self.push_product(input, pack, input_for(self.class(&only)), epilogue);
            return Ok(());
        }
        while let Some(first) = waiting.first() {
            let class = self.class(first);
            let alike: Vec<Linear> = waiting.extract_if(.., |linear| self.class(linear) == class).collect();
            self.stacked_product(input_for(class), &alike, class);
        }
        Ok(())
    }

    fn class(&self, linear: &Linear) -> PackClass {
        PackClass {
            format: linear.weight.format(),
            split: self.orders.product_parts(linear.node) > 1,
            fp8_inputs: self.arithmetic.takes_fp8_inputs(linear.weight),
        }
    }

    /// The pair that `gate` leads, and its activation, if the product's kernel can finish it. For that, one thread must
    /// have both whole sums, and panels must be all that the result's readers need.
    fn fusable_pair(&self, gate: Linear<'a>) -> Option<(GatedPair<'a>, Activation)> {
        let pair = self.dataflow.gated_pair(gate)?;
        let class = self.class(&gate);
        let fits = class == self.class(&pair.up) && !class.split && self.dataflow.feeds_only_products(pair.output);
        if fits { Some((pair, pair.activation?)) } else { None }
    }

    /// The same for a product that is only activated. A clamp's bounds may differ in each layer, and would each take a
    /// kernel.
    fn fusable_activation(&self, linear: Linear) -> Option<(Value, Activation)> {
        let (output, activation) = self.dataflow.sole_activation(linear.node)?;
        let fits =
            !self.class(&linear).split && self.dataflow.feeds_only_products(output) && !self.program.takes_adapters();
        (fits && !matches!(activation, Activation::Clamp { .. })).then_some((output, activation))
    }

    fn gated_product(&mut self, input: ProductInput, pair: GatedPair, activation: Activation) {
        let pack = Pack {
            members: vec![member(&pair.gate), member(&pair.up)],
            interleaved: true,
            fp8_inputs: input.scales.is_some(),
        };
        let epilogue = Epilogue::Activated(activation, None, self.output_panels(pair.output));
        self.push_product(pair.gate.input, pack, input, epilogue);
    }

    /// One launch writes the outputs of all of `linears` side by side, each from the start of a tile.
    fn stacked_product(&mut self, input: ProductInput, linears: &[Linear], class: PackClass) {
        let pack =
            Pack { members: linears.iter().map(member).collect(), interleaved: false, fp8_inputs: class.fp8_inputs };
        let (rows, width) = (self.program.node(linears[0].input).rows, pack.tiles() * TILE);
        let scratch = &mut self.memory.scratch;
        let output = if class.split { scratch.split_floats(rows, width) } else { scratch.floats(rows, width) };
        let mut first_column = 0;
        for linear in linears {
            self.stored.floats.insert(linear.node, output.skip_columns(first_column));
            first_column += linear.weight.rows().next_multiple_of(TILE);
        }
        self.push_product(linears[0].input, pack, input, Epilogue::Sums(output));
    }

    /// `input` holds the rows of `value`.
    fn push_product(&mut self, value: Value, pack: Pack, input: ProductInput, epilogue: Epilogue) {
        let rows = self.program.node(value).rows;
        let shrink =
            self.program.takes_adapters().then(|| Shrink::new(&mut self.memory, &pack, rows, self.panels[&value]));
        self.stages.push(Product::new(self.memory.weights, pack, rows, input, epilogue).with_shrink(shrink));
    }
}

fn member(linear: &Linear) -> Member {
    Member { matrix: linear.weight.clone(), bias: linear.bias.cloned() }
}
