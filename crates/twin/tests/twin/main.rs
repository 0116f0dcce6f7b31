//! The twin against what an H100 recorded, and against the contract. Only the tests in `card` need a GPU.

mod card;
mod contract;
mod goldens;
mod perturbed;
mod special;

use std::path::PathBuf;

use verbatim_program::Error;
use verbatim_twin::Twin;

fn h100() -> Twin {
    Twin::for_id("cuda1-sm90", None).unwrap()
}

fn h100_with_fp8() -> Twin {
    Twin::for_id("cuda1fp8-sm90", None).unwrap()
}

/// Found from the current folder, so that a copied test binary runs too.
fn root() -> PathBuf {
    let here = std::env::current_dir().unwrap();
    here.ancestors().find(|folder| folder.join("testdata/models").is_dir()).expect("run inside the repository").into()
}

#[test]
fn an_id_that_never_ran_on_hardware_has_no_twin() {
    for id in ["cuda1-sm80", "cuda1-sm120", "cuda1fp8-sm89", "cuda9-sm90", "cuda1", "cpu-1", ""] {
        assert!(matches!(Twin::for_id(id, Some(1)), Err(Error::Unsupported(_))), "{id}");
    }
}
