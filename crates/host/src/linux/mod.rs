//! The ways in which Linux limits a process's memory.

mod cgroup;
mod resource_limits;

use std::path::Path;

pub use self::resource_limits::spare_address_space;

/// The fewest bytes that any limit leaves, if there is one.
pub fn least_room() -> Option<u64> {
    [cgroup::least_room(Path::new("/")), resource_limits::least_room()].into_iter().flatten().min()
}
