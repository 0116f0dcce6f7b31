//! Names this build, in `VERBATIM_BUILD`: a hash of the sources, the dependencies' versions, the compiler and its flags.
//!
//! The running executable would not do, since it may be an interpreter that loaded this code as a library.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    let mut hasher = DefaultHasher::new();
    let mut inputs = vec![PathBuf::from("../../Cargo.lock"), PathBuf::from("../../Cargo.toml")];
    for package in children(Path::new(".."))? {
        inputs.extend(["src", "kernels"].map(|folder| package.join(folder)));
    }
    for input in inputs.iter().filter(|input| input.exists()) {
        println!("cargo::rerun-if-changed={}", input.display());
        hash_tree(input, &mut hasher)?;
    }
    ["TARGET", "OPT_LEVEL", "CARGO_ENCODED_RUSTFLAGS"].map(env::var_os).hash(&mut hasher);
    Command::new(env::var_os("RUSTC").unwrap_or("rustc".into())).arg("-vV").output()?.stdout.hash(&mut hasher);
    println!("cargo::rustc-env=VERBATIM_BUILD={:016x}", hasher.finish());
    Ok(())
}

fn hash_tree(path: &Path, hasher: &mut DefaultHasher) -> io::Result<()> {
    if path.is_dir() {
        return children(path)?.iter().try_for_each(|child| hash_tree(child, hasher));
    }
    // Editors leave dangling links as locks.
    fs::read(path).ok().hash(hasher);
    Ok(())
}

fn children(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths = fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}
