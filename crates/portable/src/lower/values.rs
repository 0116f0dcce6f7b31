//! Decides when a row-wise node is computed.
//!
//! Such a node is first only a [`Formula`]. It is computed when some kernel needs it in memory, in one stage with all the
//! formulas that nothing else reads. So a residual sum, the norm after it and the rounding to int8 are one dispatch.

use verbatim_program::{Matrix, Op, Value};

use super::Lowering;
use super::formula::{Formula, call, element, leaf, word};
use super::stage::{Norm, Rows, Stage};
use crate::arithmetic::BLOCK;
use crate::kernel::BLOCK_WORDS;
use crate::layout::panels::Panels;
use crate::plan::View;

/// Where a formula is evaluated, as seen from the element of the stage that it is part of. A workgroup knows the norms
/// only of the groups that its own columns lie in.
#[derive(Clone, Copy)]
enum Reach {
    OwnElement,
    /// Elsewhere in a head of this width.
    Head(usize),
    Anywhere,
}

/// The one norm that a stage may have.
#[derive(Default)]
struct NormSlot {
    is_taken: bool,
    norm: Option<Norm>,
    /// The norm's input, if other nodes read it too.
    shared_input: Option<Value>,
}

fn integer_group(matrix: &Matrix) -> Option<usize> {
    Panels::new(matrix.format(), matrix.columns()).integer_group()
}

impl Lowering<'_> {
    /// A node's floats.
    pub(super) fn floats(&mut self, value: Value) -> View {
        if let Op::Columns { input, start } = self.program.node(value).op {
            return self.floats(input).after_columns(start);
        }
        if self.places[value.0].is_none() {
            self.compute(value, true);
        }
        self.places[value.0].expect("it was computed with floats")
    }

    /// A node in the form that `weight` multiplies: blocks of int8, or floats in aligned and padded rows.
    pub(super) fn operand(&mut self, value: Value, weight: &Matrix) -> View {
        let group = integer_group(weight);
        let is_known = self.operands.keys().any(|&(known, _)| known == value);
        if !is_known && self.formulas[value.0].is_some() && self.places[value.0].is_none() {
            self.compute(value, false);
        }
        if let Some(&view) = self.operands.get(&(value, group)) {
            return view;
        }
        let (node, floats) = (self.program.node(value), self.floats(value));
        let view = match group {
            None if node.width.is_multiple_of(BLOCK) && floats.start.is_multiple_of(4) => floats,
            _ => self.make_operand(Stage::new(node.rows, node.width, element(floats)), weight),
        };
        self.operands.insert((value, group), view);
        view
    }

    /// Runs a stage into the form that `weight` multiplies.
    pub(super) fn make_operand(&mut self, mut stage: Stage, weight: &Matrix) -> View {
        let view = match integer_group(weight) {
            Some(group) => stage.blocks.insert((self.block_buffer(stage.rows, stage.width), group)).0,
            None => *stage.floats.insert(self.float_buffer(stage.rows, stage.width)),
        };
        self.push_stage(stage);
        view
    }

    fn block_buffer(&mut self, rows: Rows, width: usize) -> View {
        self.buffer(rows, width.div_ceil(BLOCK) * BLOCK_WORDS)
    }

    /// Computes a node's formula, into the forms that its readers want.
    fn compute(&mut self, value: Value, wants_floats: bool) {
        let formula = self.formulas[value.0].clone().expect("a node is in memory or has a formula");
        let mut stage = self.stage_of(value, &formula);
        let products = self.dataflow.readers(value).iter().filter(|&&reader| self.dataflow.multiplies(reader, value));
        let groups: Vec<_> =
            products.map(|&reader| integer_group(self.program.node(reader).op.matrices()[0])).collect();
        let group = groups.iter().copied().flatten().next();
        if let Some(group) = group {
            let blocks = self.block_buffer(stage.rows, stage.width);
            stage.blocks = Some((blocks, group));
            self.operands.insert((value, Some(group)), blocks);
        }
        if wants_floats
            || !self.dataflow.feeds_only_products(value)
            || groups.iter().any(|&other| other.is_none() || other != group)
        {
            let floats = self.float_buffer(stage.rows, stage.width);
            (stage.floats, self.places[value.0]) = (Some(floats), Some(floats));
            self.operands.insert((value, None), floats);
        }
        self.push_stage(stage);
    }

    /// A stage that gives this node, and that has nowhere to put it yet. It must be pushed next.
    pub(super) fn stage_reading(&mut self, value: Value) -> Stage {
        self.stage_of(value, &Formula::Node(value))
    }

    fn stage_of(&mut self, value: Value, formula: &Formula) -> Stage {
        let (node, mut slot) = (self.program.node(value), NormSlot::default());
        let formula = self.resolve(formula, Reach::OwnElement, &mut slot);
        if let Some(input) = slot.shared_input.filter(|input| self.places[input.0].is_none())
            && let Some(norm) = &mut slot.norm
        {
            norm.stored = Some(self.float_buffer(node.rows, node.width));
            self.places[input.0] = norm.stored;
        }
        Stage { norm: slot.norm, ..Stage::new(node.rows, node.width, formula) }
    }

    /// Replaces each node in a formula by its own formula, or else by a read of memory.
    fn resolve(&mut self, formula: &Formula, reach: Reach, slot: &mut NormSlot) -> Formula {
        match formula {
            Formula::Row | Formula::Column | Formula::Word(_) => formula.clone(),
            Formula::Call(function, arguments) => {
                call(function, arguments.iter().map(|argument| self.resolve(argument, reach, slot)))
            }
            Formula::At(parts) => self.resolve(&parts[2], Reach::Anywhere, slot).at(parts[0].clone(), parts[1].clone()),
            &Formula::Node(value) => {
                let is_private = self.dataflow.sole_reader(value).is_some();
                self.resolve_node(value, is_private, reach, slot)
            }
            &Formula::Normed { input, group, epsilon } => {
                self.take_slot(input, group, Some(epsilon), slot).times(call("group_result", [Formula::Column]))
            }
            &Formula::Summed { input, group } => {
                self.take_slot(input, group, None, slot);
                call("group_result", [Formula::Column])
            }
            &Formula::Rotated { input, angles, head_width, pairs } => {
                let reach = if matches!(reach, Reach::OwnElement) { Reach::Head(head_width) } else { Reach::Anywhere };
                let own = self.resolve(&Formula::Node(input), reach, slot);
                let partner = call("partner", [word(head_width), word(pairs), Formula::Column]);
                let other = own.clone().at(Formula::Row, partner);
                leaf("rotated", [own, other, word(angles), word(head_width), word(pairs)])
            }
        }
    }

    /// Makes the stage sum groups of `input`, and returns that node's formula.
    fn take_slot(&mut self, input: Value, group: usize, epsilon: Option<f32>, slot: &mut NormSlot) -> Formula {
        slot.is_taken = true;
        let resolved = self.resolve_node(input, true, Reach::Anywhere, slot);
        let is_shared = self.dataflow.sole_reader(input).is_none() && self.formulas[input.0].is_some();
        slot.shared_input = is_shared.then_some(input);
        slot.norm = Some(Norm { input: resolved.clone(), group, epsilon, stored: None });
        resolved
    }

    fn resolve_node(&mut self, value: Value, may_inline: bool, reach: Reach, slot: &mut NormSlot) -> Formula {
        let group = if let Op::Norm { group, .. } | Op::GroupSum { group, .. } = self.program.node(value).op {
            Some(group)
        } else {
            None
        };
        let has_room = group.is_none_or(|group| match reach {
            Reach::OwnElement => !slot.is_taken,
            Reach::Head(width) => !slot.is_taken && group.is_multiple_of(width),
            Reach::Anywhere => false,
        });
        match self.formulas[value.0].clone() {
            Some(formula) if may_inline && has_room && self.places[value.0].is_none() => {
                self.resolve(&formula, reach, slot)
            }
            _ => element(self.floats(value)),
        }
    }
}
