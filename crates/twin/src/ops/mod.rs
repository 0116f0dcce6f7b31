//! What each op computes on the card, in the order that its kernel adds. Each module names the kernel that it mirrors.

pub mod attention;
pub mod branches;
pub mod cache;
pub mod folded;
pub mod indexer;
pub mod mixture;
pub mod product;
pub mod rowwise;
pub mod sample;
mod weights;
