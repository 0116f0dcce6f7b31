//! The engine against the scripted back end, whose logprobs hash the state that each row finds.

mod caching;
mod disk;
mod drafting;
mod fuzz;
mod oracle;
mod planning;
mod policy;
mod rig;
mod scheduling;
mod serving;
