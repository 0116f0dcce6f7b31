//! `verbatim._native`. Requests and replies cross as JSON, and every call that can take long lets go of the GIL.

mod tensors;

use std::ffi::OsString;
use std::path::PathBuf;

use pyo3::exceptions::{PyOSError, PyRuntimeError, PyValueError};
use pyo3::prelude::{PyErr, PyResult, Python, pyclass, pyfunction, pymethods, pymodule};
use verbatim::ErrorKind;
use verbatim::embedded::{Control, Embedded, Halt, WakeTags};

use crate::tensors::{Given, Loan};

/// A Python exception, which one of ours can become.
struct Raised(PyErr);

impl From<verbatim::Error> for Raised {
    fn from(error: verbatim::Error) -> Self {
        Self(match error.kind() {
            ErrorKind::InvalidRequest | ErrorKind::TooLong { .. } => PyValueError::new_err(error.to_string()),
            ErrorKind::Checkpoint | ErrorKind::Io(_) => PyOSError::new_err(error.to_string()),
            _ => PyRuntimeError::new_err(error.to_string()),
        })
    }
}

fn without_gil<T: Send, E: Into<verbatim::Error>>(
    py: Python,
    work: impl FnOnce() -> Result<T, E> + Send,
) -> PyResult<T> {
    py.detach(|| work().map_err(Into::into)).map_err(|error| Raised::from(error).0)
}

#[pyclass(frozen, module = "verbatim._native")]
struct Engine(Embedded);

#[pymethods]
impl Engine {
    #[new]
    fn new(py: Python, model: &str, flags: Vec<String>) -> PyResult<Self> {
        without_gil(py, || Embedded::load(model, &flags)).map(Self)
    }

    fn fingerprint(&self, py: Python, adapter: Option<&str>) -> PyResult<String> {
        without_gil(py, || self.0.fingerprint(adapter))
    }

    fn answer(&self, py: Python, path: &str, bodies: Vec<String>, shows_progress: bool) -> PyResult<Vec<String>> {
        let go_on = || Python::attach(|py| py.check_signals()).map_err(Raised);
        py.detach(|| self.0.answer(path, bodies, shows_progress, go_on)).map_err(|raised| raised.0)
    }

    fn update_from_folder(&self, py: Python, folder: PathBuf) -> PyResult<()> {
        without_gil(py, || self.0.controller.update_weights(&folder, false))
    }

    fn update_from_tensors(&self, py: Python, given: Vec<Given>) -> PyResult<()> {
        let (_loan, tensors) = Loan::take(given)?;
        without_gil(py, || self.0.controller.update_tensors(tensors))
    }

    fn load_adapter(&self, py: Python, name: &str, folder: PathBuf, replaces: bool) -> PyResult<()> {
        without_gil(py, || self.0.controller.load_adapter(name, &folder, replaces))
    }

    fn unload_adapter(&self, py: Python, name: &str) -> PyResult<()> {
        without_gil(py, || self.0.controller.unload_adapter(name))
    }

    fn sleep(&self, py: Python, level: u8) -> PyResult<()> {
        without_gil(py, || self.0.controller.sleep(level, Halt::Wait))
    }

    fn wake(&self, py: Python, weights: bool, cache: bool) -> PyResult<()> {
        without_gil(py, || self.0.controller.wake(WakeTags { weights, cache }))
    }

    fn clear_cache(&self, py: Python) {
        py.detach(|| self.0.clear_cache());
    }
}

/// Runs the `verbatim` command, and gives its exit status.
#[pyfunction]
fn command(py: Python, arguments: Vec<OsString>) -> u8 {
    py.detach(|| verbatim::cli::status_of(arguments))
}

#[pymodule]
mod _native {
    #[pymodule_export]
    use super::{Engine, command};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
