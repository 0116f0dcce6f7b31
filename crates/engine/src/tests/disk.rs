//! Restarts. [`Rig::complete`] checks every reply against the oracle's, so state that was restored wrongly shows.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use super::oracle::{language, right_at};
use super::rig::{LAYOUTS, RECURRENT, Rig, Setup, request, text, with_key};
use crate::scripted::backend::PAGE_BYTES;
use crate::scripted::script::Layout;
use crate::{DiskCache, DraftPolicy, Request};

fn setup(layout: Layout, folder: &Path) -> Setup {
    let mut setup = Setup::new(layout);
    let disk = DiskCache { folder: folder.to_owned(), max_bytes: 1 << 30, weights: "weights".to_owned() };
    setup.options.disk_cache = Some(disk);
    setup
}

fn files(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).unwrap().map(|file| file.unwrap().path()).collect()
}

fn bytes(folder: &Path) -> u64 {
    files(folder).iter().map(|file| file.metadata().unwrap().len()).sum()
}

/// Runs a turn and saves it. Returns the next turn's prompt, of which all but 11 tokens are cached.
fn converse(rig: &mut Rig, prompt: Vec<u32>) -> Vec<u32> {
    let reply = rig.complete(Request { snapshots: vec![70], ..request(prompt.clone(), 30) });
    rig.scheduler.save_all().unwrap();
    [prompt, reply.choices[0].ids(), text(99, 10)].concat()
}

fn computed(rig: &mut Rig, prompt: &[u32]) -> usize {
    prompt.len() - rig.complete(request(prompt.to_vec(), 5)).cached_tokens
}

#[test]
fn a_conversation_resumes_after_each_restart_with_its_drafter() {
    for layout in LAYOUTS {
        let folder = TempDir::new().unwrap();
        let mut prompt = text(1, 300);
        for turn in 0..4 {
            let mut setup = Setup { drafter: Some(layout), ..setup(layout, folder.path()) };
            setup.backend.drafter = right_at(100, std::sync::Arc::new(language));
            (setup.options.policy, setup.backend.runs_ahead) = (DraftPolicy::DrafterOnly, turn % 2 == 0);
            let (mut rig, length) = (setup.start(), prompt.len());
            prompt = converse(&mut rig, prompt);
            let (reply, drafter_rows) = (&rig.replies[0], rig.log.lock().unwrap().drafter_rows);
            assert_eq!(reply.choices[0].drafts.accepted, reply.choices[0].drafts.drafted, "{layout:?}");
            assert!(turn == 0 || (reply.cached_tokens == length - 11 && drafter_rows < 80), "{layout:?}");
        }
    }
}

#[test]
fn files_are_private_shared_between_entries_and_removed_with_them() {
    let parent = TempDir::new().unwrap();
    let folder = parent.path().join("made for the cache");
    let mut rig = setup(Layout::DENSE, &folder).start();
    for last in 0..3 {
        converse(&mut rig, [text(1, 640), vec![last]].concat());
    }
    assert_eq!(files(&folder).len(), 10 + 3 * 2);
    assert!(
        files(&folder).iter().chain([&folder]).all(|path| path.metadata().unwrap().permissions().mode() & 0o77 == 0)
    );
    let mut rig = setup(Layout::DENSE, &folder).start();
    assert_eq!(rig.scheduler.statistics().cached_bytes, 13 * PAGE_BYTES);
    fs::write(folder.join("notes.entry"), "not the cache's").unwrap();
    rig.scheduler.clear_cache();
    rig.scheduler.save_all().unwrap();
    assert_eq!(files(&folder), [folder.join("notes.entry")]);
}

#[test]
fn a_damaged_file_costs_only_its_entries_and_is_replaced() {
    let damages: [fn(&Path); 4] = [
        |file| fs::remove_file(file).unwrap(),
        |file| fs::write(file, &fs::read(file).unwrap()[..60]).unwrap(),
        |file| fs::write(file, [&fs::read(file).unwrap()[..], &[0; 4]].concat()).unwrap(),
        |file| fs::set_permissions(file, fs::Permissions::from_mode(0o666)).unwrap(),
    ];
    let folder = TempDir::new().unwrap();
    let mut rig = setup(RECURRENT, folder.path()).start();
    let (next, other) = (converse(&mut rig, text(1, 100)), converse(&mut rig, text(2, 100)));
    let mut losses = 0;
    for (file, damage) in files(folder.path()).iter().zip(damages.iter().cycle()) {
        let copy = TempDir::new().unwrap();
        for file in files(folder.path()) {
            fs::copy(&file, copy.path().join(file.file_name().unwrap())).unwrap();
        }
        damage(&copy.path().join(file.file_name().unwrap()));
        let mut rig = setup(RECURRENT, copy.path()).start();
        let rows = [&next, &other].map(|prompt| computed(&mut rig, prompt));
        assert!(rows.contains(&11), "{rows:?}");
        losses += usize::from(rows != [11, 11]);
        rig.scheduler.save_all().unwrap();
        assert_eq!(computed(&mut setup(RECURRENT, copy.path()).start(), &next), 1);
    }
    // The last entry of each has a file of its own, three pages and a slot.
    assert_eq!(losses, 2 * 5);
}

#[test]
fn foreign_entries_are_not_read_and_go_only_to_make_room() {
    let folder = TempDir::new().unwrap();
    let start = |weights: &str, max_drafts| {
        let mut setup = setup(RECURRENT, folder.path());
        (setup.options.disk_cache.as_mut().unwrap().weights, setup.options.max_drafts) =
            (weights.to_owned(), max_drafts);
        setup.start()
    };
    let next = converse(&mut start("first", 15), text(1, 100));
    for (weights, max_drafts, rows) in [("second", 15, next.len()), ("first", 7, next.len()), ("first", 15, 11)] {
        let mut rig = start(weights, max_drafts);
        assert_eq!(computed(&mut rig, &next), rows);
        rig.scheduler.save_all().unwrap();
    }
}

#[test]
fn the_folder_keeps_to_its_size_and_holds_the_newest() {
    let folder = TempDir::new().unwrap();
    let start = |weights: u64, cache_pages| {
        let mut setup = setup(Layout::DENSE, folder.path());
        let disk = setup.options.disk_cache.as_mut().unwrap();
        (disk.weights, disk.max_bytes) = (weights.to_string(), 20_000);
        setup.options.prompt_cache_bytes = Some(cache_pages * PAGE_BYTES);
        setup.start()
    };
    for weights in 0..5 {
        let mut rig = start(weights, 100);
        let prompts: Vec<_> = (0..5).map(|seed| converse(&mut rig, text(seed, 300))).collect();
        assert!(bytes(folder.path()) <= 20_000);
        let cached_pages = |pages| start(weights, pages).scheduler.statistics().cached_bytes / PAGE_BYTES;
        assert_eq!([100, 8].map(cached_pages), [12, 6]);
        let mut rig = start(weights, 8);
        assert_eq!(computed(&mut rig, &prompts[4]), 11);
        rig.scheduler.save_all().unwrap();
    }
    assert!(bytes(folder.path()) > 15_000);
}

#[test]
fn a_folder_that_fails_changes_no_reply_and_is_used_again_when_it_can_be() {
    let parent = TempDir::new().unwrap();
    let folder = parent.path().join("cache");
    let mut rig = setup(RECURRENT, &folder).start();
    fs::remove_dir(&folder).unwrap();
    let next = converse(&mut rig, text(1, 100));
    fs::create_dir(&folder).unwrap();
    converse(&mut rig, text(2, 100));
    fs::write(folder.join("of a killed process.verbatim-partial"), [0; 9]).unwrap();
    let before = files(&folder).len();
    let mut rig = setup(RECURRENT, &folder).start();
    assert_eq!((files(&folder).len(), computed(&mut rig, &next)), (before - 1, 11));
    rig.scheduler.save_all().unwrap();
}

#[test]
fn identities_share_no_file_and_stay_apart_after_a_restart() {
    let folder = TempDir::new().unwrap();
    let cached_after_a_restart = |key| {
        let mut rig = setup(Layout::DENSE, folder.path()).start();
        let reply = rig.complete(with_key(key, request(text(1, 300), 1)));
        rig.scheduler.save_all().unwrap();
        (reply.cached_tokens, files(folder.path()).len())
    };
    assert_eq!(["first", "second", "first"].map(cached_after_a_restart), [(0, 6), (0, 12), (299, 12)]);
}

/// The engine of version 0.1.0 wrote these files, on the scripted back end, for this prompt and under the same name of
/// weights. They are tried as they are, and renamed as if this version had written them.
#[test]
fn a_cache_of_the_first_format_is_not_read() {
    let released = files(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../../testdata/released/prompt-cache"));
    let name_of = |file: &Path| file.file_name().unwrap().to_str().unwrap().to_owned();
    let owner_of = |file: &Path| name_of(file).split_once('-').unwrap().0.to_owned();
    let prompt: Vec<_> = (0..100).map(|position| position % 90).collect();
    let own_folder = TempDir::new().unwrap();
    converse(&mut setup(Layout::DENSE, own_folder.path()).start(), prompt.clone());
    let (old_owner, new_owner) = (owner_of(&released[0]), owner_of(&files(own_folder.path())[0]));
    assert_ne!(old_owner, new_owner);

    // A foreign entry is left alone. One that passes for this version's is opened, and removed as damaged.
    for (owner, files_left) in [(&old_owner, 3), (&new_owner, 2)] {
        let folder = TempDir::new().unwrap();
        for file in &released {
            let copy = folder.path().join(name_of(file).replace(&old_owner, owner));
            fs::copy(file, &copy).unwrap();
            fs::set_permissions(copy, fs::Permissions::from_mode(0o600)).unwrap();
        }
        let mut rig = setup(Layout::DENSE, folder.path()).start();
        assert_eq!((rig.scheduler.statistics().cached_bytes, files(folder.path()).len()), (0, files_left));
        assert_eq!(computed(&mut rig, &prompt), prompt.len());
        let next = converse(&mut rig, prompt.clone());
        assert_eq!(computed(&mut setup(Layout::DENSE, folder.path()).start(), &next), 11);
    }
}
