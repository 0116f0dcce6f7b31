//! The limits on a process's own mappings: `ulimit -v` and `-d`, systemd's `LimitAS`, Slurm's `VSizeFactor`.

use std::fs;

use rlimit::{INFINITY, Resource};

/// Each limit, and the line of `/proc/self/status` that counts against it.
const LIMITS: [(Resource, &str); 2] = [(Resource::AS, "VmSize:"), (Resource::DATA, "VmData:")];

/// These limits count what is only reserved, such as each new thread's stack and its 64 MiB of the allocator's. So half
/// of what is left is kept back for those, up to this much.
const MOST_KEPT_BACK: u64 = 2 << 30;

/// Under a limit on address space, makes threads share the allocator's arenas. glibc reserves 64 MiB for each, and makes up
/// to eight for every core, so a busy server would use up the limit with memory that it never touches.
///
/// It is for a program's `main`, before any thread starts.
pub fn spare_address_space() {
    #[cfg(target_env = "gnu")]
    if Resource::AS.get_soft().is_ok_and(|limit| limit != INFINITY) {
        const SHARED_ARENAS: libc::c_int = 2;
        #[allow(unsafe_code)]
        // SAFETY: it takes two integers, and only changes where later allocations are made.
        unsafe {
            libc::mallopt(libc::M_ARENA_MAX, SHARED_ARENAS)
        };
    }
}

/// The fewest bytes that any limit leaves, if there is one.
pub fn least_room() -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let room = |(resource, name): (Resource, &str)| {
        let limit = resource.get_soft().ok().filter(|&limit| limit != INFINITY)?;
        let count = status.lines().find_map(|line| line.strip_prefix(name)?.trim().strip_suffix(" kB"));
        let left = limit.saturating_sub(1024 * count.and_then(|count| count.parse::<u64>().ok()).unwrap_or(0));
        Some(left - (left / 2).min(MOST_KEPT_BACK))
    };
    LIMITS.into_iter().filter_map(room).min()
}
