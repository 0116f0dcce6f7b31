//! The f64 reference and the gates that every back end passes.
