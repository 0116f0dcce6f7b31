//! The f64 reference of every op, and the gates that every back end passes.
//!
//! A *subject* is a tiny program around one op or one fusable shape. A *gate* is a property that must hold of it. A
//! [`Suite`] runs each pair as a case named `subject/gate`, and a failing case never stops another.

mod gates;
mod goldens;
mod operands;
mod programs;
mod reference;
mod report;
mod rewrite;
mod rig;
mod rounding;
mod subjects;
mod suite;

pub use goldens::{check_goldens, check_subject_goldens};
pub use operands::random_tokens;
pub use programs::{Agreement, check_long_prompt, check_program, compare_backends, first_differing_op};
pub use reference::{reference_draft_logits, reference_logits};
pub use report::{Report, Verdict};
pub use rig::{Rig, Stream};
pub use rounding::Rounding;
pub use suite::{Control, Suite, check_controls};
