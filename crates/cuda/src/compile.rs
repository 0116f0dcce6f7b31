//! Compiles kernels with NVRTC, which needs no GPU, and keeps the results on disk.

use std::ffi::{CString, c_char};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::ptr::null_mut;
use std::{env, fs, io};

use cudarc::nvrtc::{result, sys};
use sha2::{Digest, Sha256};
use verbatim_program::{Error, Result};

use crate::faults::Fault;
use crate::kernel::headers::FILES;
use crate::spec::GpuSpec;

/// Cached files are a cubin followed by its SHA-256, named by the SHA-256 of everything that went into it.
const CACHE_FOLDER: &str = "verbatim/kernels-v1";

pub struct Compiler {
    files: Vec<(&'static str, String)>,
    options: Vec<String>,
    /// Of the compiler's version, the options and every file that a kernel may include.
    identity: Sha256,
    cache: Option<PathBuf>,
}

pub struct Compiled {
    pub cubin: Vec<u8>,
    /// Warnings, and the assembler's report of registers and spills.
    pub log: String,
}

impl Compiler {
    pub fn new(gpu: &GpuSpec, fault: Option<&Fault>) -> Result<Self> {
        // SAFETY: this only tries to load the library.
        if !unsafe { sys::is_culib_present() } {
            return Err(Error::Device(
                "NVRTC (libnvrtc) is not on the library path; it comes with the CUDA toolkit and with the Python \
                 package nvidia-cuda-nvrtc"
                    .to_owned(),
            ));
        }
        let (mut major, mut minor) = (0, 0);
        // SAFETY: the library is present and both pointers are to live values.
        unsafe { sys::nvrtcVersion(&raw mut major, &raw mut minor) }.result().map_err(nvrtc_error)?;
        if major < 12 {
            return Err(Error::Device(format!("NVRTC {major}.{minor} is older than CUDA 12")));
        }
        let mut options = ["--std=c++17", "--fmad=false", "--ptxas-options=-v"].map(String::from).to_vec();
        options.push(format!("--gpu-architecture={}", gpu.architecture()));
        options.push(format!("-DHOPPER={}", u8::from(gpu.hopper)));
        let mut identity = Sha256::new_with_prefix(format!("{major}.{minor} {options:?}"));
        let planted = |name, text: &String| fault.map_or_else(|| text.clone(), |fault| fault.plant(name, text));
        let files: Vec<_> = FILES.iter().map(|(name, text)| (*name, planted(name, text))).collect();
        files.iter().for_each(|(_, text)| identity.update(text));
        let home = || env::home_dir().map(|home| home.join(".cache"));
        let cache = env::var_os("XDG_CACHE_HOME").filter(|path| !path.is_empty()).map(PathBuf::from).or_else(home);
        Ok(Self { files, options, identity, cache: cache.map(|folder| folder.join(CACHE_FOLDER)) })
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
        let c_string = |text: &str| CString::new(text).unwrap_or_default();
        let pointers = |strings: &[CString]| strings.iter().map(|s| s.as_ptr()).collect::<Vec<*const c_char>>();
        let (names, texts): (Vec<_>, Vec<_>) =
            self.files.iter().map(|(name, text)| (c_string(name), c_string(text))).unzip();
        let (source, mut program) = (c_string(source), null_mut());
        // SAFETY: all strings end in NUL and outlive the program, which is destroyed once, after its last use.
        unsafe {
            let (count, texts, names) = (names.len() as i32, pointers(&texts), pointers(&names));
            sys::nvrtcCreateProgram(
                &raw mut program,
                source.as_ptr(),
                c"kernel.cu".as_ptr(),
                count,
                texts.as_ptr(),
                names.as_ptr(),
            )
            .result()
            .map_err(nvrtc_error)?;
            let cubin = result::compile_program(program, &self.options).and_then(|()| read_cubin(program));
            let log = result::get_program_log(program).unwrap_or_default();
            let log = String::from_utf8_lossy(bytemuck::cast_slice(&log)).trim_end_matches('\0').to_owned();
            result::destroy_program(program).map_err(nvrtc_error)?;
            match cubin {
                Ok(cubin) => Ok(Compiled { cubin, log }),
                Err(error) => Err(Error::Device(format!("{}\n{log}", nvrtc_error(error)))),
            }
        }
    }
}

/// # Safety
/// `program` is live and has been compiled.
unsafe fn read_cubin(program: sys::nvrtcProgram) -> std::result::Result<Vec<u8>, result::NvrtcError> {
    let mut size = 0;
    // SAFETY: the buffer has the size that NVRTC asks for.
    unsafe {
        sys::nvrtcGetCUBINSize(program, &raw mut size).result()?;
        let mut cubin = vec![0u8; size];
        sys::nvrtcGetCUBIN(program, cubin.as_mut_ptr().cast()).result().map(|()| cubin)
    }
}

fn nvrtc_error(error: result::NvrtcError) -> Error {
    Error::Device(format!("NVRTC cannot compile a kernel: {:?}", error.0))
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
