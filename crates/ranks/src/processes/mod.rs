//! Ranks that are processes, on one machine or on several.
//!
//! Rank 0 *leads*: it alone schedules, and it sends each call on its executor to the *followers*, which have opened the
//! same model for themselves. Each follower has one TCP connection, to rank 0. What ranks exchange through the host goes
//! by way of rank 0 too; GPUs use that only to find each other.
//!
//! | Module | Job |
//! |---|---|
//! | `wire` | Frames that are signed with the shared key |
//! | `connection` | Heartbeats, and the end of a connection as an [`Alarm`](crate::Alarm) |
//! | `meeting` | Finding each other, and comparing [`Facts`] |
//! | `messages` | What rank 0 asks, and what a follower answers |
//! | `shelf` | The programs that rank 0 may name |
//! | `leader`, `follower` | The two sides |

mod connection;
mod follower;
mod leader;
mod meeting;
mod messages;
mod shelf;
mod wire;

pub use follower::follow;
pub use leader::RankProcesses;
pub use meeting::{Facts, KEY_VARIABLE, Lobby, Meeting, OpenModel};
