//! The engine against the scripted back end, whose logprobs hash the state that each row finds.

mod caching;
mod drafting;
mod fuzz;
mod oracle;
mod planning;
mod rig;
mod scheduling;
mod serving;
