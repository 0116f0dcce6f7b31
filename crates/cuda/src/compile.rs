//! Compiles kernels with NVRTC, which needs no GPU, and keeps the results on disk.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::{fs, io};

use sha2::{Digest, Sha256};
use verbatim_program::Result;

use crate::driver;
use crate::faults::Fault;
use crate::kernel::headers::FILES;
use crate::nvrtc::{Compiled, Nvrtc};
use crate::spec::GpuSpec;

/// Cached files are a cubin followed by its SHA-256, named by the SHA-256 of everything that went into it.
const CACHE_FOLDER: &str = "kernels-v1";

pub struct Compiler {
    nvrtc: Nvrtc,
    files: Vec<(&'static str, String)>,
    options: Vec<String>,
    /// Of the compiler's version, the options and every file that a kernel may include.
    identity: Sha256,
    cache: Option<PathBuf>,
}

impl Compiler {
    pub fn new(gpu: &GpuSpec, fault: Option<&Fault>) -> Result<Self> {
        let nvrtc = Nvrtc::choose(&gpu.architecture(), driver::major_version().ok())?;
        let [major, minor] = nvrtc.version;
        let mut options = ["--std=c++17", "--fmad=false", "--ptxas-options=-v"].map(String::from).to_vec();
        options.push(format!("--gpu-architecture={}", gpu.architecture()));
        options.push(format!("-DHOPPER={}", u8::from(gpu.hopper)));
        let mut identity = Sha256::new_with_prefix(format!("{major}.{minor} {options:?}"));
        let planted = |name, text: &String| fault.map_or_else(|| text.clone(), |fault| fault.plant(name, text));
        let files: Vec<_> = FILES.iter().map(|(name, text)| (*name, planted(name, text))).collect();
        files.iter().for_each(|(_, text)| identity.update(text));
        let cache = verbatim_host::cache_folder().map(|folder| folder.join(CACHE_FOLDER));
        Ok(Self { nvrtc, files, options, identity, cache })
    }

    /// From the cache if it is there and whole.
    pub fn cubin(&self, source: &str) -> Result<Vec<u8>> {
        let name = const_hex::encode(self.identity.clone().chain_update(source).finalize());
        if let Some(cubin) = self.cache.as_ref().and_then(|folder| read_cached(&folder.join(&name))) {
            return Ok(cubin);
        }
        let Compiled { cubin, log } = self.compile(source)?;
        tracing::trace!("compiled kernel {name}: {log}");
        if let Some(Err(error)) = self.cache.as_ref().map(|folder| write_cached(folder, &name, &cubin)) {
            tracing::debug!("cannot cache a compiled kernel: {error}");
        }
        Ok(cubin)
    }

    pub fn compile(&self, source: &str) -> Result<Compiled> {
        self.nvrtc.compile(source, &self.files, &self.options)
    }
}

fn read_cached(path: &Path) -> Option<Vec<u8>> {
    let mut cubin = fs::read(path).ok()?;
    let checksum = cubin.split_off(cubin.len().checked_sub(Sha256::output_size())?);
    (Sha256::digest(&cubin)[..] == checksum).then_some(cubin)
}

fn write_cached(folder: &Path, name: &str, cubin: &[u8]) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(cubin)?;
    file.write_all(&Sha256::digest(cubin))?;
    file.persist(folder.join(name))?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::{read_cached, write_cached};

    #[test]
    fn a_damaged_cache_file_is_a_miss() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("kernel");
        write_cached(folder.path(), "kernel", b"machine code").unwrap();
        assert_eq!(read_cached(&path).unwrap(), b"machine code");
        let whole = std::fs::read(&path).unwrap();
        for damaged in [&whole[1..], &whole[..5]] {
            std::fs::write(&path, damaged).unwrap();
            assert_eq!(read_cached(&path), None);
        }
    }
}
