//! NVRTC, the run-time compiler: which of the machine's copies to use, and the calls into it.
//!
//! A machine often has several, from toolkits and from Python packages. `cudarc` would take the first that it finds,
//! whether or not the driver can load its output, so the library is opened here.

use std::cmp::Reverse;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::path::PathBuf;
use std::ptr::null_mut;
use std::{env, fmt};

use libloading::Library;
use verbatim_program::{Error, Result};

const FILE_NAMES: [&str; 3] = ["libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so"];
const OLDEST_MAJOR: c_int = 12;
const NEWEST_MAJOR: c_int = 13;

type Status = c_int;
type Program = *mut c_void;
type Strings = *const *const c_char;
type GetSize = unsafe extern "C" fn(Program, *mut usize) -> Status;
type GetBytes = unsafe extern "C" fn(Program, *mut u8) -> Status;

/// One copy of the library, with its functions as `nvrtc.h` declares them.
pub struct Nvrtc {
    pub version: [c_int; 2],
    path: PathBuf,
    create: unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, c_int, Strings, Strings) -> Status,
    compile: unsafe extern "C" fn(Program, c_int, Strings) -> Status,
    log: (GetSize, GetBytes),
    cubin: (GetSize, GetBytes),
    destroy: unsafe extern "C" fn(*mut Program) -> Status,
    describe: unsafe extern "C" fn(Status) -> *const c_char,
}

pub struct Compiled {
    pub cubin: Vec<u8>,
    /// Warnings, and the assembler's report of registers and spills.
    pub log: String,
}

impl Nvrtc {
    /// The newest copy that compiles for `architecture`, and whose output the driver loads. `driver` is the major
    /// version of CUDA that it supports, if there is one. The error names the package to install.
    pub fn choose(architecture: &str, driver: Option<c_int>) -> Result<Self> {
        let mut copies: Vec<Self> = candidates().filter_map(|path| Self::open(path).ok()).collect();
        copies.sort_by_key(|copy| Reverse(copy.version));
        let mut misfits = Vec::new();
        for copy in copies {
            match copy.misfit(architecture, driver) {
                None => {
                    tracing::debug!("compiling kernels with {copy}");
                    return Ok(copy);
                }
                Some(reason) => misfits.push(format!("NVRTC {}.{} {reason}", copy.version[0], copy.version[1])),
            }
        }
        misfits.dedup();
        let found = if misfits.is_empty() { "NVRTC is not on the library path".to_owned() } else { misfits.join("; ") };
        let (package, folder) = match driver.unwrap_or(NEWEST_MAJOR) {
            ..=OLDEST_MAJOR => ("nvidia-cuda-nvrtc-cu12", "cuda_nvrtc"),
            _ => ("'nvidia-cuda-nvrtc==13.*'", "cu13"),
        };
        Err(Error::Device(format!(
            "{found}. Run `pip install --upgrade --target ~/nvrtc {package}`, and add ~/nvrtc/nvidia/{folder}/lib to \
             LD_LIBRARY_PATH"
        )))
    }

    fn open(path: PathBuf) -> std::result::Result<Self, libloading::Error> {
        // SAFETY: a library of this name is NVRTC, whose functions have these types. It is never unloaded, so they
        // stay valid.
        unsafe {
            let library: &Library = Box::leak(Box::new(Library::new(&path)?));
            let read_version: unsafe extern "C" fn(*mut c_int, *mut c_int) -> Status = *library.get("nvrtcVersion")?;
            let (mut major, mut minor) = (0, 0);
            read_version(&raw mut major, &raw mut minor);
            Ok(Self {
                version: [major, minor],
                path,
                create: *library.get("nvrtcCreateProgram")?,
                compile: *library.get("nvrtcCompileProgram")?,
                log: (*library.get("nvrtcGetProgramLogSize")?, *library.get("nvrtcGetProgramLog")?),
                cubin: (*library.get("nvrtcGetCUBINSize")?, *library.get("nvrtcGetCUBIN")?),
                destroy: *library.get("nvrtcDestroyProgram")?,
                describe: *library.get("nvrtcGetErrorString")?,
            })
        }
    }

    /// Why this copy will not do. An empty kernel shows whether it knows the card, and finds its own built-ins.
    fn misfit(&self, architecture: &str, driver: Option<c_int>) -> Option<String> {
        let [major, _] = self.version;
        if major < OLDEST_MAJOR {
            return Some(format!("is older than CUDA {OLDEST_MAJOR}"));
        }
        if let Some(driver) = driver.filter(|&driver| driver < major) {
            return Some(format!("is too new for a CUDA {driver} driver"));
        }
        let trial = self.compile("__global__ void empty() {}", &[], &[format!("--gpu-architecture={architecture}")]);
        let cause = trial.err()?.to_string();
        Some(format!("cannot compile for {architecture} ({})", cause.lines().nth(1).unwrap_or(&cause).trim()))
    }

    /// `files` are the names and texts that `source` may include.
    pub fn compile(&self, source: &str, files: &[(&str, String)], options: &[String]) -> Result<Compiled> {
        let c_string = |text: &str| CString::new(text).unwrap_or_default();
        let pointers = |strings: &[CString]| strings.iter().map(|string| string.as_ptr()).collect::<Vec<_>>();
        let (names, texts): (Vec<_>, Vec<_>) =
            files.iter().map(|(name, text)| (c_string(name), c_string(text))).unzip();
        let (source, options) = (c_string(source), options.iter().map(|text| c_string(text)).collect::<Vec<_>>());
        let [names, texts, options] = [&names, &texts, &options].map(|strings| pointers(strings));
        let (mut program, count) = (null_mut(), files.len() as c_int);
        // SAFETY: all strings end in NUL and outlive the program, which is destroyed once, after its last use.
        unsafe {
            let name = c"kernel.cu".as_ptr();
            self.check((self.create)(&raw mut program, source.as_ptr(), name, count, texts.as_ptr(), names.as_ptr()))?;
            let compiled = self.check((self.compile)(program, options.len() as c_int, options.as_ptr()));
            let cubin = compiled.and_then(|()| self.read(program, self.cubin));
            let log = self.read(program, self.log).unwrap_or_default();
            let log = String::from_utf8_lossy(&log).trim_end_matches('\0').to_owned();
            self.check((self.destroy)(&raw mut program))?;
            match cubin {
                Ok(cubin) => Ok(Compiled { cubin, log }),
                Err(error) => Err(Error::Device(format!("{error}\n{log}"))),
            }
        }
    }

    /// # Safety
    /// `program` is live.
    unsafe fn read(&self, program: Program, (get_size, get_bytes): (GetSize, GetBytes)) -> Result<Vec<u8>> {
        let mut size = 0;
        // SAFETY: the buffer has the size that NVRTC asks for.
        unsafe {
            self.check(get_size(program, &raw mut size))?;
            let mut bytes = vec![0; size];
            self.check(get_bytes(program, bytes.as_mut_ptr())).map(|()| bytes)
        }
    }

    fn check(&self, status: Status) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: NVRTC gives a static string for any status.
        let name = unsafe { CStr::from_ptr((self.describe)(status)) };
        Err(Error::Device(format!("NVRTC cannot compile a kernel: {}", name.to_string_lossy())))
    }
}

impl fmt::Display for Nvrtc {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "NVRTC {}.{} ({})", self.version[0], self.version[1], self.path.display())
    }
}

/// Each name as the system's loader finds it, and then in every folder of `LD_LIBRARY_PATH`, where an old toolkit's copy
/// may hide a newer one of the same name.
fn candidates() -> impl Iterator<Item = PathBuf> {
    let listed = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let folders: Vec<PathBuf> = [PathBuf::new()].into_iter().chain(env::split_paths(&listed)).collect();
    folders.into_iter().flat_map(|folder| FILE_NAMES.map(|name| folder.join(name)))
}
