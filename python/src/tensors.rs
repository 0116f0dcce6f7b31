//! Python's buffers, lent to the engine for the length of one call and never copied whole.

#![allow(unsafe_code)]

use std::sync::{Arc, PoisonError, RwLock};
use std::{io, ptr};

use pyo3::buffer::PyBuffer;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::PyResult;
use verbatim::embedded::{HeldTensor, TensorBytes};

/// A tensor's name, its type as safetensors spells it, its shape and its bytes.
pub type Given = (String, String, Vec<usize>, PyBuffer<u8>);

/// Dropping it gives the buffers back, since their owner is about to train on them.
pub struct Loan(Vec<Arc<Lent>>);

#[derive(Debug)]
struct Lent {
    size: usize,
    buffer: RwLock<Option<PyBuffer<u8>>>,
}

impl Loan {
    pub fn take(given: Vec<Given>) -> PyResult<(Self, Vec<HeldTensor>)> {
        let (mut loan, mut tensors) = (Self(Vec::new()), Vec::new());
        for (name, dtype, shape, buffer) in given {
            if !buffer.is_c_contiguous() {
                return Err(PyValueError::new_err(format!("the bytes of {name} are not contiguous")));
            }
            let lent = Arc::new(Lent { size: buffer.len_bytes(), buffer: RwLock::new(Some(buffer)) });
            loan.0.push(lent.clone());
            tensors.push(HeldTensor { name, dtype, shape, bytes: lent });
        }
        Ok((loan, tensors))
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        for lent in &self.0 {
            lent.buffer.write().unwrap_or_else(PoisonError::into_inner).take();
        }
    }
}

impl TensorBytes for Lent {
    fn size(&self) -> usize {
        self.size
    }

    fn read_at(&self, into: &mut [u8], offset: usize) -> io::Result<()> {
        let lent = self.buffer.read().unwrap_or_else(PoisonError::into_inner);
        let gone = || io::Error::other("it came from update_weights, which keeps no copy; call that again");
        let start = lent.as_ref().ok_or_else(gone)?.buf_ptr().cast::<u8>();
        assert!(offset.checked_add(into.len()).is_some_and(|end| end <= self.size));
        // SAFETY: the range is inside the buffer, which is contiguous, and which the lock keeps from being released.
        unsafe { ptr::copy_nonoverlapping(start.add(offset), into.as_mut_ptr(), into.len()) };
        Ok(())
    }
}
