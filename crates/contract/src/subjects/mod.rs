//! The programs that the gates run. Each is small, and sits on one side of some kernel's edge.

mod branches;
mod drafts;
mod fp8;
mod grouped;
mod models;
mod pictures;
mod products;
mod rowwise;
mod sketch;
mod sparse;
mod stateful;
mod subject;

pub use subject::Subject;

use crate::gate::Gate;

/// How the names of the subjects that are tried with adapters begin. They have each kind of product and of epilogue.
const ADAPTED: [&str; 7] =
    ["gated/", "siblings/", "residual/bf16", "split-edge/", "fp8-inputs/gated/", "fp8-inputs/siblings/", "model/dense"];

pub fn all() -> Vec<Subject> {
    [
        products::subjects,
        rowwise::subjects,
        stateful::subjects,
        drafts::subjects,
        models::subjects,
        fp8::subjects,
        grouped::subjects,
        branches::subjects,
        sparse::subjects,
        pictures::subjects,
    ]
    .iter()
    .flat_map(|list| list())
    .map(|subject| match ADAPTED.iter().any(|start| subject.name.starts_with(start)) {
        true => subject.also(&[Gate::Adapters]),
        false => subject,
    })
    .collect()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use verbatim_program::{Format, Op};

    use super::all;
    use super::sketch::{affine, label};
    use crate::gate::Gate;

    #[test]
    fn every_op_and_format_meets_the_reference() {
        let (mut ops, mut formats) = (BTreeSet::new(), BTreeSet::new());
        let is_bounded = |gate: &Gate| matches!(gate, Gate::Accuracy | Gate::DraftAccuracy | Gate::Pictures);
        for subject in all().iter().filter(|subject| subject.gates.iter().any(is_bounded)) {
            let program = (subject.build)().unwrap();
            for node in
                program.passes().chain(program.draft_pass().map(|pass| &pass.program)).flat_map(|pass| pass.nodes())
            {
                ops.insert(node.op.name());
                if let Op::Linear { weight, .. } = &node.op {
                    formats.insert(label(weight.format()));
                }
            }
        }
        assert_eq!(ops.len(), 35, "{ops:?}");
        let affine =
            Format::AFFINE_BITS.iter().flat_map(|&bits| Format::AFFINE_GROUPS.map(|group| affine(bits, group)));
        for format in affine.map(label).chain(["bf16", "f16", "f32", "nvfp4", "fp8", "fp8-block"].map(String::from)) {
            assert!(formats.contains(&format), "{format} has no subject");
        }
    }

    #[test]
    fn names_are_unique() {
        assert_eq!(all().into_iter().map(|subject| subject.name).collect::<BTreeSet<_>>().len(), all().len());
    }
}
