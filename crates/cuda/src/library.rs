//! The kernels that are loaded on one GPU, shared by all of its executors.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use rayon::iter::{IntoParallelRefIterator, ParallelIterator};
use verbatim_program::{Error, Result};

use crate::compile::Compiler;
use crate::driver::{Call, Function, Gpu, Scalar};
use crate::faults::Fault;
use crate::kernel::argument::{Argument, Location};
use crate::kernel::source::Kernel;
use crate::spec::GpuSpec;
use crate::stage::{Grid, Launch};

/// Filled by the first thread that wants the kernel, while others that want it wait.
type LazyFunction = Arc<OnceLock<Result<Arc<Function>>>>;

pub struct Library {
    pub gpu: Arc<Gpu>,
    /// The GPU's own, or the same with only the portable instructions.
    pub spec: GpuSpec,
    compiler: Compiler,
    functions: Mutex<HashMap<Kernel, LazyFunction>>,
}

impl Library {
    pub fn new(gpu: Arc<Gpu>, spec: GpuSpec, fault: Option<&Fault>) -> Result<Self> {
        Ok(Self { gpu, spec, compiler: Compiler::new(&spec, fault)?, functions: Mutex::default() })
    }

    /// Compiles and loads `kernels` on all cores, so that no step has to wait for the compiler.
    pub fn prepare(&self, kernels: &HashSet<Kernel>) -> Result<()> {
        kernels.par_iter().try_for_each(|kernel| self.function(kernel).map(drop))
    }

    /// Makes a launch ready for the driver: its kernel loaded, and each location given its `address`.
    pub fn call(&self, launch: &Launch, address: impl Fn(Location) -> u64) -> Result<Call> {
        let Grid { blocks, threads, shared_bytes } = launch.grid;
        let arguments = scalars(launch, address)?;
        let function = self.function(&launch.kernel)?;
        Ok(Call { function, grid: blocks, threads, shared_bytes, arguments, overlaps: false })
    }

    fn function(&self, kernel: &Kernel) -> Result<Arc<Function>> {
        let mut functions = self.functions.lock().unwrap_or_else(PoisonError::into_inner);
        let function = functions.entry(kernel.clone()).or_default().clone();
        drop(functions);
        let load = || {
            let cubin = self.compiler.cubin(&kernel.source)?;
            self.gpu.bind()?;
            Function::load(&self.gpu, &cubin, kernel.entry).map(Arc::new)
        };
        function.get_or_init(load).clone()
    }
}

/// A launch's arguments, each with the width of its parameter.
fn scalars(launch: &Launch, address: impl Fn(Location) -> u64) -> Result<Vec<Scalar>> {
    let too_large = |count| Error::Unsupported(format!("a count of {count} for the CUDA kernel {}", launch.label));
    let scalar = |argument: &Argument| match *argument {
        Argument::Count(count) => u32::try_from(count).map(Scalar::U32).map_err(|_| too_large(count)),
        Argument::U64(value) => Ok(Scalar::U64(value)),
        Argument::F32(value) => Ok(Scalar::F32(value)),
        Argument::Pointer(location) => Ok(Scalar::U64(address(location))),
        Argument::Null => Ok(Scalar::U64(0)),
    };
    launch.arguments.iter().map(scalar).collect()
}

#[cfg(test)]
mod tests {
    use super::scalars;
    use crate::driver::Scalar;
    use crate::kernel::argument::{Pointer, Region};
    use crate::kernel::entries::{ONLY_MULTIPLY, OnlyMultiplyArguments};
    use crate::kernel::source::Defines;
    use crate::stage::{Grid, Launch};

    #[test]
    fn a_count_is_passed_whole_or_refused() {
        let pass = |rounds| {
            let arguments = OnlyMultiplyArguments { rounds, sink: Pointer::new(Region::Weights, 8) };
            let launch = Launch::new(ONLY_MULTIPLY, &Defines::default(), Grid::new([1, 1], 1), arguments);
            scalars(&launch, |location| 100 + location.offset as u64)
        };
        assert_eq!(pass(u32::MAX as usize).unwrap(), [Scalar::U32(u32::MAX), Scalar::U64(108)]);
        assert!(pass(1 << 32).unwrap_err().to_string().contains("4294967296 for the CUDA kernel only_multiply"));
    }
}
