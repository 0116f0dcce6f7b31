//! Every tiny model gives its recorded bits on a GPU. The CPU's are checked in its own crate.

use std::path::Path;

use verbatim_contract::check_goldens;
use verbatim_cuda::Cuda;
use verbatim_models::{LoadOptions, load};

use crate::support::{testdata, tiny_model, tiny_models};

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn cuda_gives_the_recorded_bits() {
    let program = |name: &str| load(Path::new(&tiny_model(name)), &LoadOptions::default()).unwrap().program;
    let models: Vec<_> = tiny_models().into_iter().map(|name| (name.clone(), program(&name))).collect();
    check_goldens(&Cuda::new().unwrap(), &models, &[250, 33], &testdata().join("../crates/cuda/tests/goldens"))
        .unwrap();
}
