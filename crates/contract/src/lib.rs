//! The f64 reference of every op, and the gates that every back end passes.
//!
//! A *subject* is a tiny program around one op or one fusable shape. A *gate* is a property that must hold of it. A
//! [`Suite`] runs each pair as a case named `subject/gate`, and a failing case never stops another.
//!
//! Each module below imports only from those before it.
//!
//! | Module | Job |
//! |---|---|
//! | `report`, `gate`, `operands`, `rounding` | Verdicts; the gates' names; seeded inputs; numbers with a bound |
//! | `rig`, `rewrite`, `compare` | Driving an executor; derived programs; judging one list of rows by another |
//! | `reference` | Each op in f64 |
//! | `subjects` | The programs, each with its gates |
//! | `trial`, `gates` | A subject that is loaded on a back end, and what each gate does with it |
//! | `suite`, `programs`, `goldens` | The whole contract; checks of a caller's program; recorded hashes |

mod compare;
mod gate;
mod gates;
#[cfg(feature = "goldens")]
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
mod trial;

#[cfg(feature = "goldens")]
pub use goldens::{check_goldens, check_subject_goldens, first_moved_subject};
pub use operands::random_tokens;
pub use programs::{check_agreement, check_long_prompt, check_program, first_differing_op};
pub use reference::{reference_draft_logits, reference_logits, reference_logits_with, reference_picture_rows};
pub use report::{Report, Verdict};
pub use rig::{Rig, Stream};
pub use suite::{Control, Suite, check_controls};
