//! The memory limits of Linux's control groups.
//!
//! A process is bound by its own group and by each one above it, and a group's limit is shared by all that is below it.
//! `sysinfo` does not set an upper group's limit against that group's own use, and does not read `memory.high`.

use std::fs;
use std::path::{Path, PathBuf};

/// The names in one version of the memory controller.
struct Controller {
    file_system: &'static str,
    /// In `/proc/self/cgroup`, and among its mount's options. Version 2 has one tree for all controllers, and no name.
    name: &'static str,
    /// Files that each hold a number of bytes, or `max`.
    limits: &'static [&'static str],
    /// The counts in `memory.stat` of memory that does not give way, as cached files do.
    held: [&'static str; 2],
}

const CONTROLLERS: [Controller; 2] = [
    Controller {
        file_system: "cgroup",
        name: "memory",
        limits: &["memory.limit_in_bytes"],
        held: ["total_rss", "total_shmem"],
    },
    // Past `memory.high` a process is not killed, but slowed to a crawl.
    Controller { file_system: "cgroup2", name: "", limits: &["memory.max", "memory.high"], held: ["anon", "shmem"] },
];

/// The fewest bytes that any group of this process has left, if any has a limit. `root` holds `proc` and `sys`.
pub fn least_room(root: &Path) -> Option<u64> {
    let read = |file: &str| fs::read(root.join(file)).ok().map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    let (memberships, mounts) = (read("proc/self/cgroup")?, read("proc/self/mountinfo")?);
    let mut rooms = Vec::new();
    for controller in &CONTROLLERS {
        let Some(own_group) = controller.own_group(&memberships) else { continue };
        for mount in mounts.lines().filter_map(|line| controller.mount(line)) {
            // A container's mount shows only the part of the tree from its own group down.
            let Ok(below_top) = own_group.strip_prefix(mount.top_group) else { continue };
            let folders = below_top.ancestors().map(|group| root.join(&mount.folder).join(group));
            rooms.extend(folders.filter_map(|folder| controller.room(&folder)));
        }
    }
    rooms.into_iter().min()
}

struct Mount<'a> {
    top_group: &'a Path,
    /// Relative to the root.
    folder: PathBuf,
}

impl Controller {
    /// From lines such as `4:cpu,memory:/slurm/job_7` and `0::/system.slice/verbatim.service`.
    fn own_group<'a>(&self, memberships: &'a str) -> Option<&'a Path> {
        memberships.lines().find_map(|line| {
            let (names, group) = line.split_once(':')?.1.split_once(':')?;
            self.is_among(names).then(|| Path::new(group))
        })
    }

    /// From a line such as `40 36 0:36 /docker/3f /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory`.
    fn mount<'a>(&self, line: &'a str) -> Option<Mount<'a>> {
        let (place, kind) = line.split_once(" - ")?;
        let (mut place, mut kind) = (place.split(' ').skip(3), kind.split(' '));
        let (file_system, options) = (kind.next()?, kind.next_back()?);
        let (top_group, folder) = (Path::new(place.next()?), place.next()?.trim_start_matches('/').into());
        let is_own = file_system == self.file_system && (self.name.is_empty() || self.is_among(options));
        is_own.then_some(Mount { top_group, folder })
    }

    fn is_among(&self, names: &str) -> bool {
        names.split(',').any(|name| name == self.name)
    }

    /// What one group has left, if it has a limit.
    fn room(&self, folder: &Path) -> Option<u64> {
        let read = |file: &str| fs::read_to_string(folder.join(file)).unwrap_or_default();
        let limit = self.limits.iter().filter_map(|file| read(file).trim().parse::<u64>().ok()).min()?;
        let statistics = read("memory.stat");
        let counts = statistics.lines().filter_map(|line| line.split_once(' '));
        let held = counts.filter(|(name, _)| self.held.contains(name)).filter_map(|(_, bytes)| bytes.parse().ok());
        Some(held.fold(limit, u64::saturating_sub))
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::least_room;

    const VERSION_2: &str = "30 24 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n";

    /// `files` are under `/sys/fs/cgroup`.
    fn room(memberships: &str, mounts: &str, files: &[(&str, &str)]) -> Option<u64> {
        let root = tempfile::tempdir().unwrap();
        let own = [("proc/self/cgroup".to_owned(), memberships), ("proc/self/mountinfo".to_owned(), mounts)];
        for (name, text) in files.iter().map(|&(name, text)| (format!("sys/fs/cgroup/{name}"), text)).chain(own) {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        least_room(root.path())
    }

    #[test]
    fn a_service_is_bound_by_its_own_limits_less_what_does_not_give_way() {
        let with = |max, high| {
            let files = [
                ("system.slice/memory.max", "max\n"),
                ("system.slice/a:b.service/memory.max", max),
                ("system.slice/a:b.service/memory.high", high),
                ("system.slice/a:b.service/memory.stat", "anon 100\nfile 700\nshmem 20\nanon_thp 50\n"),
            ];
            room("0::/system.slice/a:b.service\n", VERSION_2, &files)
        };
        assert_eq!(with("1000\n", "max\n"), Some(880));
        assert_eq!(with("1000\n", "500\n"), Some(380));
        assert_eq!(with("50\n", "max\n"), Some(0));
        assert_eq!(with("max\n", "max\n"), None);
    }

    #[test]
    fn a_task_shares_its_jobs_limit_with_the_other_tasks() {
        let files = [
            ("job/memory.max", "1000\n"),
            ("job/memory.stat", "anon 700\n"),
            ("job/step/memory.max", "800\n"),
            ("job/step/memory.stat", "anon 10\n"),
            ("job/step/task/memory.max", "max\n"),
            ("other/memory.max", "5\n"),
        ];
        assert_eq!(room("0::/job/step/task\n", VERSION_2, &files), Some(300));
    }

    #[test]
    fn a_container_finds_its_limit_at_the_top_of_its_mount() {
        assert_eq!(room("0::/\n", VERSION_2, &[("memory.max", "600\n")]), Some(600));
        let mounts = "39 36 0:35 /docker/3f /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu\n\
                      40 36 0:36 /docker/3f /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n";
        let files = [
            ("memory/memory.limit_in_bytes", "900\n"),
            ("memory/memory.stat", "rss 1\ntotal_cache 400\ntotal_rss 200\n"),
            ("memory/inner/memory.limit_in_bytes", "650\n"),
        ];
        assert_eq!(room("5:cpu:/\n4:memory:/docker/3f\n0::/\n", mounts, &files), Some(700));
        assert_eq!(room("4:memory:/docker/3f/inner\n", mounts, &files), Some(650));
    }
}
