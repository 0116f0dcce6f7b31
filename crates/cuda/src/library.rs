//! The kernels loaded on one device, shared by all of its executors.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, OnceLock};

use verbatim_program::Result;

use crate::compile::Compiler;
use crate::driver::{Device, Function};
use crate::faults::Fault;
use crate::parallel;
use crate::source::Kernel;
use crate::target::Target;

/// Filled by the first thread that wants it, while others that want the same wait.
type Entry<T> = Arc<OnceLock<Result<Arc<T>>>>;

pub struct Library {
    pub device: Arc<Device>,
    /// The device's own target, or its portable one.
    pub target: Target,
    compiler: Compiler,
    functions: Mutex<HashMap<Kernel, Entry<Function>>>,
}

impl Library {
    pub fn new(device: Arc<Device>, target: Target, fault: Option<&Fault>) -> Result<Self> {
        Ok(Self { device, target, compiler: Compiler::new(&target, fault)?, functions: Mutex::default() })
    }

    pub fn function(&self, kernel: &Kernel) -> Result<Arc<Function>> {
        let entry = {
            let mut functions = self.functions.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
            functions.entry(kernel.clone()).or_default().clone()
        };
        let load = || {
            let cubin = self.compiler.cubin(&kernel.source)?;
            self.device.bind()?;
            Function::load(&self.device, &cubin, kernel.entry).map(Arc::new)
        };
        entry.get_or_init(load).clone()
    }

    /// Compiles on all cores, so that no step has to wait for the compiler.
    pub fn prepare(&self, kernels: HashSet<Kernel>) -> Result<()> {
        parallel::for_each(kernels.into_iter().collect(), |(), kernel| self.function(&kernel).map(drop))
    }
}
