//! What the machine offers this process, whichever device it computes on.

/// All that differs between operating systems.
#[cfg_attr(target_os = "linux", path = "linux/mod.rs")]
#[cfg_attr(not(target_os = "linux"), path = "other.rs")]
mod system;

use std::env;
use std::path::PathBuf;

use etcetera::BaseStrategy;
use sysinfo::{MemoryRefreshKind, RefreshKind, System};

pub use crate::system::spare_address_space;

/// The bytes that the process can still allocate: what the system has available, or less if a container, a service
/// manager, a batch system or a shell limits it. Cached files count as free, since they give way.
///
/// It is `None` if the system does not say how much memory it has.
pub fn free_memory() -> Option<usize> {
    let only_memory = RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram());
    let system = System::new_with_specifics(only_memory);
    if system.total_memory() == 0 {
        return None;
    }
    let free = system.available_memory().min(system::least_room().unwrap_or(u64::MAX));
    Some(usize::try_from(free).unwrap_or(usize::MAX))
}

/// Where results are kept between runs: `$VERBATIM_CACHE`, or `verbatim` in the user's cache folder.
pub fn cache_folder() -> Option<PathBuf> {
    match env::var_os("VERBATIM_CACHE") {
        Some(folder) if !folder.is_empty() => Some(folder.into()),
        _ => Some(etcetera::choose_base_strategy().ok()?.cache_dir().join("verbatim")),
    }
}
