//! The names under which a request gave its settings, so that a refusal can use the client's own word.

use verbatim_core::Error::Invalid;

use crate::Error;

/// For each setting, the name that the core knows it by, and its place in the request.
#[derive(Default)]
pub struct Spellings(Vec<(&'static str, String)>);

impl Spellings {
    pub(super) fn note(&mut self, usual: &'static str, path: &str) {
        self.0.retain(|(earlier, _)| *earlier != usual);
        self.0.push((usual, path.to_owned()));
    }

    /// Makes an error of the core blame the field that the client wrote.
    pub fn respell(&self, mut error: verbatim_core::Error) -> Error {
        if let Invalid { field, .. } = &mut error
            && let Some((_, path)) = self.0.iter().find(|(usual, _)| field == usual)
        {
            field.clone_from(path);
        }
        error.into()
    }
}
