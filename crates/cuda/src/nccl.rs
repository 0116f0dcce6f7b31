//! NCCL, which carries what ranks exchange from GPU to GPU. It is loaded when the first share is.
//!
//! `cudarc` never looks for `libnccl.so.2`, which is the only name that NVIDIA's Python package has, so the library is
//! opened here. Only its all-gather is used, which copies bytes and so cannot change a bit.

use std::env;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::LazyLock;

use libloading::Library;
use verbatim_program::{Error, Result};

use crate::driver::{self, Stream};

const FILE_NAME: &str = "libnccl.so.2";
/// Each as `nccl.h` has it.
const SUCCESS: Status = 0;
const UINT8: c_int = 1;
pub const ID_BYTES: usize = 128;

type Status = c_int;
type Handle = *mut c_void;

/// Where the ranks of one communicator find each other.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct UniqueId(pub [u8; ID_BYTES]);

/// The library's functions, as `nccl.h` declares them.
pub struct Nccl {
    pub version: c_int,
    unique_id: unsafe extern "C" fn(*mut UniqueId) -> Status,
    join: unsafe extern "C" fn(*mut Handle, c_int, UniqueId, c_int) -> Status,
    all_gather: unsafe extern "C" fn(u64, u64, usize, c_int, Handle, *mut c_void) -> Status,
    late_error: unsafe extern "C" fn(Handle, *mut Status) -> Status,
    abort: unsafe extern "C" fn(Handle) -> Status,
    describe: unsafe extern "C" fn(Status) -> *const c_char,
    last_warning: unsafe extern "C" fn(Handle) -> *const c_char,
}

/// NCCL opens ports of its own, by default on the machine's first outward interface. Ranks that all run on one machine
/// call this first, so that it takes loopback unless the user has chosen otherwise.
pub fn keep_nccl_on_loopback() {
    const VARIABLE: &str = "NCCL_SOCKET_IFNAME";
    if env::var_os(VARIABLE).is_none() {
        // SAFETY: NCCL has no other way to be told. This runs before the driver and NCCL, which read the environment
        // from C, have started any thread, and Rust's own reads take the same lock as this write.
        unsafe { env::set_var(VARIABLE, "lo") };
    }
}

impl Nccl {
    /// The error names the package to install.
    pub fn get() -> Result<&'static Self> {
        static LOADED: LazyLock<std::result::Result<Nccl, libloading::Error>> = LazyLock::new(Nccl::open);
        LOADED.as_ref().map_err(|cause| {
            let major = driver::major_version().unwrap_or(13).min(13);
            Error::Device(format!(
                "GPUs need NCCL to reach each other, and {FILE_NAME} cannot be loaded ({cause}). Run `pip install \
                 --target ~/nccl nvidia-nccl-cu{major}`, and add ~/nccl/nvidia/nccl/lib to LD_LIBRARY_PATH"
            ))
        })
    }

    fn open() -> std::result::Result<Self, libloading::Error> {
        // SAFETY: a library of this name is NCCL, whose functions have these types; a device address is a pointer's
        // size. It is never unloaded, so they stay valid.
        unsafe {
            let library: &Library = Box::leak(Box::new(Library::new(FILE_NAME)?));
            let read_version: unsafe extern "C" fn(*mut c_int) -> Status = *library.get("ncclGetVersion")?;
            let mut version = 0;
            read_version(&raw mut version);
            Ok(Self {
                version,
                unique_id: *library.get("ncclGetUniqueId")?,
                join: *library.get("ncclCommInitRank")?,
                all_gather: *library.get("ncclAllGather")?,
                late_error: *library.get("ncclCommGetAsyncError")?,
                abort: *library.get("ncclCommAbort")?,
                describe: *library.get("ncclGetErrorString")?,
                last_warning: *library.get("ncclGetLastError")?,
            })
        }
    }

    /// Starts to listen for the ranks of a new communicator.
    pub fn unique_id(&self) -> Result<UniqueId> {
        let mut id = UniqueId([0; ID_BYTES]);
        // SAFETY: the pointer is to a live value.
        self.check(unsafe { (self.unique_id)(&raw mut id) }, "opening its port").map(|()| id)
    }

    /// Blocks until every rank has called it. The communicator belongs to the GPU that is bound to this thread.
    pub fn join(&'static self, id: UniqueId, rank: usize, ranks: usize) -> Result<Communicator> {
        let mut handle = null_mut();
        // SAFETY: the pointer is to a live value.
        let status = unsafe { (self.join)(&raw mut handle, ranks as c_int, id, rank as c_int) };
        self.check(status, "connecting the GPUs").map(|()| Communicator { nccl: self, handle })
    }

    fn check(&self, status: Status, doing: &str) -> Result<()> {
        if status == SUCCESS {
            return Ok(());
        }
        // SAFETY: both give static strings, and the second ignores its argument.
        let [kind, warning] =
            unsafe { [(self.describe)(status), (self.last_warning)(null_mut())].map(|text| CStr::from_ptr(text)) };
        let (kind, warning) = (kind.to_string_lossy(), warning.to_string_lossy());
        Err(Error::Device(format!("NCCL failed while {doing}: {kind}. {warning}")))
    }
}

/// Dropping it ends every exchange that is under way. That waits until no graph holds one of its exchanges.
pub struct Communicator {
    nccl: &'static Nccl,
    handle: Handle,
}

// SAFETY: any one thread at a time may use a communicator, and this type is not `Sync`.
unsafe impl Send for Communicator {}

impl Communicator {
    /// # Safety
    /// `bytes` at `sent`, and as many for each rank at `received`, stay live until the stream has passed this point.
    pub unsafe fn all_gather(&self, stream: &Stream, sent: u64, received: u64, bytes: usize) -> Result<()> {
        // SAFETY: the communicator and the stream are live, and the caller vouches for the memory.
        let status = unsafe { (self.nccl.all_gather)(sent, received, bytes, UINT8, self.handle, stream.handle()) };
        self.nccl.check(status, "starting an exchange")
    }

    /// Fails if NCCL's own threads have found a fault, such as a connection that closed.
    pub fn check(&self) -> Result<()> {
        let (mut late, doing) = (SUCCESS, "exchanging");
        // SAFETY: the communicator is live, and the pointer is to a live value.
        self.nccl.check(unsafe { (self.nccl.late_error)(self.handle, &raw mut late) }, doing)?;
        self.nccl.check(late, doing)
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        // SAFETY: the handle came from `join` and has no other owner.
        unsafe { (self.nccl.abort)(self.handle) };
    }
}
