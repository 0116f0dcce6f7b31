//! All that the host and the kernels must agree on, defined once, in Rust.
//!
//! | Module | Defines | The kernels see it as |
//! |---|---|---|
//! | [`constants`] | The arithmetic's rules, and sizes that both sides use | `constants.cuh` |
//! | [`records`] | The structs that both sides read, write or allocate | `records.cuh` |
//! | [`entries`] | Each kernel's name and parameters | `parameters.cuh` |
//!
//! [`headers`] writes those files, beside the ones in `kernels/`.

pub mod argument;
pub mod constants;
pub mod entries;
pub mod headers;
pub mod records;
pub mod source;
