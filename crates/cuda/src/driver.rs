//! Owned handles over the CUDA driver. Every call expects [`Gpu::bind`] to have run on its thread.

use std::ffi::{CStr, CString, c_void};
use std::ptr::null_mut;
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use verbatim_program::{Error, Result};

use crate::spec::GpuSpec;

/// As a major version of CUDA.
const OLDEST_DRIVER: i32 = 12;
const OLDEST_CAPABILITY: u32 = 80;

fn check(result: CUresult, doing: &str) -> Result<()> {
    match result {
        CUresult::CUDA_SUCCESS => Ok(()),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(Error::OutOfMemory(format!("the GPU ran out while {doing}"))),
        CUresult::CUDA_ERROR_NO_DEVICE => Err(Error::NoDevice("the NVIDIA driver sees no GPU".to_owned())),
        CUresult::CUDA_ERROR_STUB_LIBRARY => {
            Err(Error::Device("libcuda is the toolkit's stub: take its `stubs` folder off the library path".to_owned()))
        }
        failure => Err(Error::Device(format!("CUDA failed while {doing}: {failure:?}"))),
    }
}

/// Calls a driver function that writes its result through a pointer.
fn fetch<T>(mut value: T, doing: &str, call: impl FnOnce(*mut T) -> CUresult) -> Result<T> {
    check(call(&raw mut value), doing).map(|()| value)
}

/// The newest major version of CUDA whose kernels the driver loads.
pub fn major_version() -> Result<i32> {
    // SAFETY: this only tries to load the driver's library.
    if !unsafe { sys::is_culib_present() } {
        return Err(Error::NoDevice("the NVIDIA driver (libcuda) is not installed".to_owned()));
    }
    // SAFETY: the library is present, and the pointer is to a live value.
    Ok(fetch(0, "reading the driver's version", |out| unsafe { sys::cuDriverGetVersion(out) })? / 1000)
}

/// The GPUs that `CUDA_VISIBLE_DEVICES` leaves visible. The driver must have been started.
pub fn gpu_count() -> Result<usize> {
    // SAFETY: the pointer is to a live value.
    Ok(fetch(0, "looking for a GPU", |out| unsafe { sys::cuDeviceGetCount(out) })? as usize)
}

/// A driver handle, which any thread may use.
struct Handle<T>(*mut T);

// SAFETY: the driver's API is thread-safe, and these pointers are only ever passed back to it.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

/// One GPU and its primary context.
pub struct Gpu {
    pub name: String,
    pub spec: GpuSpec,
    /// Whether its memory is the host's, as on a GB10 or a Jetson.
    is_integrated: bool,
    ordinal: sys::CUdevice,
    context: Handle<sys::CUctx_st>,
}

impl Gpu {
    /// `index` counts the GPUs that `CUDA_VISIBLE_DEVICES` leaves visible.
    pub fn open(index: usize) -> Result<Arc<Self>> {
        if major_version()? < OLDEST_DRIVER {
            return Err(Error::Device(format!("the NVIDIA driver is older than CUDA {OLDEST_DRIVER}")));
        }
        // SAFETY: the library is present, and each call gets pointers to live values of the types that it writes.
        unsafe {
            check(sys::cuInit(0), "looking for a GPU")?;
            let count = gpu_count()?;
            if index >= count {
                return Err(Error::Unsupported(format!("GPU {index}: the driver sees {count}, numbered from 0")));
            }
            let ordinal = fetch(0, "looking for a GPU", |out| sys::cuDeviceGet(out, index as i32))?;
            let mut name = [0u8; 256];
            check(sys::cuDeviceGetName(name.as_mut_ptr().cast(), 255, ordinal), "describing the GPU")?;
            let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
            let read =
                |attribute| fetch(0, "describing the GPU", |out| sys::cuDeviceGetAttribute(out, attribute, ordinal));
            let capability = 10 * read(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? as u32
                + read(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)? as u32;
            if capability < OLDEST_CAPABILITY {
                return Err(Error::Device(format!("{name} is sm_{capability}, and bf16 tensor cores need sm_80")));
            }
            let [memory_clock, bus_bits, clock] = [
                Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE,
                Attribute::CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH,
                Attribute::CU_DEVICE_ATTRIBUTE_CLOCK_RATE,
            ]
            .map(|attribute| read(attribute).unwrap_or(0) as usize);
            let spec = GpuSpec {
                capability,
                bytes_per_cycle: (2 * memory_clock * bus_bits / 8).checked_div(clock).unwrap_or(0),
                processors: read(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
                shared_bytes: read(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as usize,
                hopper: capability == 90,
            };
            let is_integrated = read(Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? != 0;
            let context = fetch(null_mut(), "opening the GPU", |out| sys::cuDevicePrimaryCtxRetain(out, ordinal))?;
            Ok(Arc::new(Self { name, spec, is_integrated, ordinal, context: Handle(context) }))
        }
    }

    pub fn bind(&self) -> Result<()> {
        // SAFETY: the context lives as long as `self`.
        check(unsafe { sys::cuCtxSetCurrent(self.context.0) }, "selecting the GPU")
    }

    pub fn free_memory(&self) -> Result<usize> {
        // The driver counts the host's cached files as used, though they give way. Hashing a model fills that cache.
        if self.is_integrated
            && let Some(free) = verbatim_host::free_memory()
        {
            return Ok(free);
        }
        let mut total = 0;
        // SAFETY: both pointers are to live values.
        fetch(0, "reading free memory", |free| unsafe { sys::cuMemGetInfo_v2(free, &raw mut total) })
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        // SAFETY: pairs with the retain in `open`; everything made in the context holds an `Arc` of `self`.
        unsafe { sys::cuDevicePrimaryCtxRelease_v2(self.ordinal) };
    }
}

/// Declares a type that owns one driver object, and keeps the GPU open until it has freed it.
macro_rules! owner {
    ($(#[$doc:meta])* $name:ident($raw:ty) { $($field:ident: $type:ty),* }, |$handle:ident| $free:expr) => {
        $(#[$doc])*
        pub struct $name {
            gpu: Arc<Gpu>,
            raw: $raw,
            $($field: $type),*
        }

        impl Drop for $name {
            fn drop(&mut self) {
                let $handle = &self.raw;
                if self.gpu.bind().is_ok() {
                    // SAFETY: the object came from the matching constructor and has no other owner.
                    unsafe { $free };
                }
            }
        }
    };
}

owner!(
    /// Device memory.
    Memory(u64) { bytes: usize },
    |address| sys::cuMemFree_v2(*address)
);

impl Memory {
    /// The memory is zero for later work on `stream`.
    pub fn zeroed(stream: &Stream, bytes: usize) -> Result<Self> {
        let bytes = bytes.max(1);
        let doing = format!("allocating {} MiB", bytes >> 20);
        // SAFETY: the pointer is to a live value.
        let raw = fetch(0, &doing, |out| unsafe { sys::cuMemAlloc_v2(out, bytes) })?;
        let memory = Self { gpu: stream.gpu.clone(), raw, bytes };
        // SAFETY: the range is the allocation.
        check(unsafe { sys::cuMemsetD8Async(raw, 0, bytes, stream.raw.0) }, &doing).map(|()| memory)
    }

    /// The address of `bytes` bytes from `offset`, which must lie inside.
    pub fn address(&self, offset: usize, bytes: usize) -> u64 {
        assert!(offset + bytes <= self.bytes, "{bytes} bytes at {offset} are outside {}", self.bytes);
        self.raw + offset as u64
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

owner!(
    /// Page-locked host memory, which the device reads and writes at the host's own address.
    Pinned(Handle<c_void>) { words: usize },
    |pointer| sys::cuMemFreeHost(pointer.0)
);

impl Pinned {
    pub fn zeroed(gpu: &Arc<Gpu>, words: usize) -> Result<Self> {
        let bytes = 4 * words.max(1);
        // SAFETY: the pointer is to a live value, and then the bytes cleared are those just allocated.
        unsafe {
            let flags = sys::CU_MEMHOSTALLOC_DEVICEMAP;
            let raw = fetch(null_mut(), "allocating host memory", |out| sys::cuMemHostAlloc(out, bytes, flags))?;
            raw.cast::<u8>().write_bytes(0, bytes);
            Ok(Self { gpu: gpu.clone(), raw: Handle(raw), words })
        }
    }

    pub fn address(&self) -> u64 {
        self.raw.0 as u64
    }

    /// # Safety
    /// No unfinished work on the device may use this memory while the slice lives.
    pub unsafe fn words(&mut self) -> &mut [u32] {
        // SAFETY: the allocation is page-aligned, initialised and this long, and the caller excludes the device.
        unsafe { std::slice::from_raw_parts_mut(self.raw.0.cast(), self.words) }
    }
}

owner!(Event(Handle<sys::CUevent_st>) {}, |event| sys::cuEventDestroy_v2(event.0));

impl Event {
    pub fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: the pointer is to a live value.
        let raw = fetch(null_mut(), "creating an event", |out| unsafe { sys::cuEventCreate(out, flags) })?;
        Ok(Self { gpu: gpu.clone(), raw: Handle(raw) })
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the event is live.
        check(unsafe { sys::cuEventSynchronize(self.raw.0) }, "running a step")
    }

    pub fn has_passed(&self) -> Result<bool> {
        // SAFETY: the event is live.
        match unsafe { sys::cuEventQuery(self.raw.0) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            result => check(result, "running a step").map(|()| true),
        }
    }
}

owner!(
    /// One loaded kernel.
    Function(Handle<sys::CUmod_st>) { entry: Handle<sys::CUfunc_st> },
    |module| sys::cuModuleUnload(module.0)
);

impl Function {
    /// `cubin` is the compiler's output.
    pub fn load(gpu: &Arc<Gpu>, cubin: &[u8], entry: &str) -> Result<Self> {
        use sys::CUfunction_attribute as Setting;
        let doing = format!("loading kernel {entry}");
        let name = CString::new(entry).unwrap_or_default();
        // SAFETY: the image is a whole cubin, the name ends in NUL, and the other pointers are to live values.
        unsafe {
            let module = fetch(null_mut(), &doing, |out| sys::cuModuleLoadData(out, cubin.as_ptr().cast()))?;
            let mut function = Self { gpu: gpu.clone(), raw: Handle(module), entry: Handle(null_mut()) };
            let entry = fetch(null_mut(), &doing, |out| sys::cuModuleGetFunction(out, module, name.as_ptr()))?;
            function.entry = Handle(entry);
            let fixed = Setting::CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES;
            let room =
                gpu.spec.shared_bytes as i32 - fetch(0, &doing, |out| sys::cuFuncGetAttribute(out, fixed, entry))?;
            check(
                sys::cuFuncSetAttribute(entry, Setting::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, room),
                &doing,
            )?;
            // Kernels can share a processor only if they agree on how it divides shared memory and L1.
            check(
                sys::cuFuncSetAttribute(entry, Setting::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100),
                &doing,
            )?;
            Ok(function)
        }
    }
}

/// The value of one parameter. An address is a `u64`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Scalar {
    U32(u32),
    U64(u64),
    F32(f32),
}

impl Scalar {
    /// Where the driver reads the value from.
    fn as_pointer(&self) -> *mut c_void {
        match self {
            Self::U32(value) => std::ptr::from_ref(value).cast_mut().cast(),
            Self::U64(value) => std::ptr::from_ref(value).cast_mut().cast(),
            Self::F32(value) => std::ptr::from_ref(value).cast_mut().cast(),
        }
    }
}

/// A loaded kernel with its grid and arguments.
#[derive(Clone)]
pub struct Call {
    pub function: Arc<Function>,
    pub grid: [usize; 2],
    pub threads: usize,
    pub shared_bytes: usize,
    /// One for each parameter.
    pub arguments: Vec<Scalar>,
    /// May start before the kernel ahead of it ends.
    pub overlaps: bool,
}

owner!(Graph(Handle<sys::CUgraphExec_st>) {}, |graph| sys::cuGraphExecDestroy(graph.0));

owner!(Stream(Handle<sys::CUstream_st>) {}, |stream| sys::cuStreamDestroy_v2(stream.0));

impl Stream {
    pub fn new(gpu: &Arc<Gpu>) -> Result<Self> {
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        // SAFETY: the pointer is to a live value.
        let raw = fetch(null_mut(), "creating a stream", |out| unsafe { sys::cuStreamCreate(out, flags) })?;
        Ok(Self { gpu: gpu.clone(), raw: Handle(raw) })
    }

    pub fn wait(&self) -> Result<()> {
        // SAFETY: the stream is live.
        check(unsafe { sys::cuStreamSynchronize(self.raw.0) }, "waiting for the GPU")
    }

    /// The handle, for another library to put its work on.
    pub fn handle(&self) -> *mut c_void {
        self.raw.0.cast()
    }

    pub fn record(&self, event: &Event) -> Result<()> {
        // SAFETY: both are live.
        check(unsafe { sys::cuEventRecord(event.raw.0, self.raw.0) }, "marking a step")
    }

    pub fn write<T: Pod>(&self, to: &Memory, offset: usize, values: &[T]) -> Result<()> {
        // SAFETY: the values outlive the copy, which is waited for.
        unsafe { self.start_write(to, offset, values) }?;
        self.wait()
    }

    /// # Safety
    /// `values` must stay as they are until the stream has passed this point.
    pub unsafe fn start_write<T: Pod>(&self, to: &Memory, offset: usize, values: &[T]) -> Result<()> {
        let (from, bytes) = (values.as_ptr().cast(), size_of_val(values));
        // SAFETY: `address` checks the destination, and the caller keeps the source.
        check(unsafe { sys::cuMemcpyHtoDAsync_v2(to.address(offset, bytes), from, bytes, self.raw.0) }, "copying in")
    }

    pub fn read<T: Pod>(&self, from: &Memory, offset: usize, count: usize) -> Result<Vec<T>> {
        let mut values = vec![T::zeroed(); count];
        self.read_into(from, offset, &mut values).map(|()| values)
    }

    pub fn read_into<T: Pod>(&self, from: &Memory, offset: usize, into: &mut [T]) -> Result<()> {
        // SAFETY: `address` checks that as many bytes lie inside the memory.
        unsafe { self.read_at(from.address(offset, size_of_val(into)), bytemuck::cast_slice_mut(into)) }
    }

    /// Copies from the device, to which `from` is any address.
    ///
    /// # Safety
    /// As many bytes at `from` are live.
    pub unsafe fn read_at(&self, from: u64, to: &mut [u8]) -> Result<()> {
        // SAFETY: the caller vouches for the source, and the copy is waited for.
        check(unsafe { sys::cuMemcpyDtoHAsync_v2(to.as_mut_ptr().cast(), from, to.len(), self.raw.0) }, "copying out")?;
        self.wait()
    }

    /// The other way round.
    ///
    /// # Safety
    /// As many bytes at `to` are live.
    pub unsafe fn write_at(&self, to: u64, from: &[u8]) -> Result<()> {
        // SAFETY: the caller vouches for the destination, and the copy is waited for.
        check(unsafe { sys::cuMemcpyHtoDAsync_v2(to, from.as_ptr().cast(), from.len(), self.raw.0) }, "copying in")?;
        self.wait()
    }

    /// Copies one record of `bytes` to another, in memory that is an array of them.
    pub fn copy_record(&self, memory: &Memory, bytes: usize, from: usize, to: usize) -> Result<()> {
        let [from, to] = [from, to].map(|index| memory.address(index * bytes, bytes));
        // SAFETY: `address` checks both ranges.
        check(unsafe { sys::cuMemcpyDtoDAsync_v2(to, from, bytes, self.raw.0) }, "copying state")
    }

    /// # Safety
    /// The arguments must match the kernel's parameters, and all that it touches must be live until it ends.
    pub unsafe fn launch(&self, call: &Call) -> Result<()> {
        let mut overlap = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let configuration = sys::CUlaunchConfig {
            gridDimX: call.grid[0] as u32,
            gridDimY: call.grid[1] as u32,
            gridDimZ: 1,
            blockDimX: call.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: call.shared_bytes as u32,
            hStream: self.raw.0,
            attrs: &raw mut overlap,
            numAttrs: call.overlaps.into(),
        };
        let mut arguments: Vec<*mut c_void> = call.arguments.iter().map(Scalar::as_pointer).collect();
        // SAFETY: the driver only reads the configuration and arguments, during the call; the caller vouches for the rest.
        let result = unsafe {
            sys::cuLaunchKernelEx(&raw const configuration, call.function.entry.0, arguments.as_mut_ptr(), null_mut())
        };
        check(result, "launching a kernel")
    }

    /// Records what `enqueue` puts on the stream instead of running it.
    pub fn capture(&self, enqueue: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let doing = "recording a graph";
        // SAFETY: the stream is live, the pointers are to live values, and the template is freed once.
        unsafe {
            check(
                sys::cuStreamBeginCapture_v2(self.raw.0, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED),
                doing,
            )?;
            let enqueued = enqueue();
            let template = fetch(null_mut(), doing, |out| sys::cuStreamEndCapture(self.raw.0, out))?;
            let raw = enqueued
                .and_then(|()| fetch(null_mut(), doing, |out| sys::cuGraphInstantiateWithFlags(out, template, 0)));
            sys::cuGraphDestroy(template);
            Ok(Graph { gpu: self.gpu.clone(), raw: Handle(raw?) })
        }
    }

    /// # Safety
    /// As for [`launch`](Self::launch), for every recorded call.
    pub unsafe fn replay(&self, graph: &Graph) -> Result<()> {
        // SAFETY: both handles are live, and the caller vouches for the kernels.
        check(unsafe { sys::cuGraphLaunch(graph.raw.0, self.raw.0) }, "launching a graph")
    }
}
