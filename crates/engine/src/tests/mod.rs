//! The engine against the scripted back end, whose logprobs hash the state that each row finds.

mod caching;
mod constraints;
mod disk;
mod drafting;
mod fairness;
mod fuzz;
mod oracle;
mod pacing;
mod planning;
mod policy;
mod rig;
mod scheduling;
mod scoring;
mod serving;
