//! Module names. Multimodal checkpoints nest the language model under a prefix, each library in its own way.
//! Everything else uses the plain names of a text-only checkpoint.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Nesting {
    /// `model.layers`, `lm_head`.
    None,
    /// `model.language_model.layers`, `lm_head`.
    Transformers,
    /// `language_model.model.layers`, `language_model.lm_head`.
    Mlx,
    /// `model.text_model.layers`, `lm_head`.
    Idefics,
}

impl Nesting {
    pub fn of<'a>(mut stored: impl Iterator<Item = &'a String>) -> Self {
        let of_one = |name: &String| match name {
            name if name.starts_with("model.language_model.") => Some(Self::Transformers),
            name if name.starts_with("language_model.") => Some(Self::Mlx),
            name if name.starts_with("model.text_model.") => Some(Self::Idefics),
            _ => None,
        };
        stored.find_map(of_one).unwrap_or(Self::None)
    }

    pub fn stored(self, plain: &str) -> String {
        match (self, plain.strip_prefix("model.")) {
            (Self::Transformers, Some(rest)) => format!("model.language_model.{rest}"),
            (Self::Idefics, Some(rest)) => format!("model.text_model.{rest}"),
            (Self::Mlx, _) => format!("language_model.{plain}"),
            _ => plain.to_owned(),
        }
    }
}

pub(crate) fn plain(stored: &str) -> String {
    match stored.strip_prefix("model.language_model.").or_else(|| stored.strip_prefix("model.text_model.")) {
        Some(rest) => format!("model.{rest}"),
        None => stored.strip_prefix("language_model.").unwrap_or(stored).to_owned(),
    }
}

/// Whether `pattern`, in which `*` stands for any text, matches a run of whole dot-separated parts of `name`:
/// `mlp`, `layers.3` and `*.up_proj` all match `model.layers.3.mlp.up_proj`, and `layers.3` does not match layer 30.
pub(crate) fn matches(pattern: &str, name: &str) -> bool {
    let (pattern, name) = (format!(".{pattern}."), format!(".{name}."));
    let pieces =
        pattern.split('*').try_fold(name.as_str(), |rest, piece| Some(&rest[rest.find(piece)? + piece.len()..]));
    pieces.is_some()
}

/// The places where libraries keep one projection of a mixture's experts.
#[derive(Debug, Clone)]
pub struct ExpertNames {
    /// MLX's module, with the experts along a leading axis. This is also the name that is saved.
    pub stacked: String,
    /// A module for each expert, with `{}` in place of its number.
    pub separate: String,
    pub fused: Fused,
}

/// A tensor `[experts, parts * rows, columns]`, of which the projection is part number `part`.
#[derive(Debug, Clone)]
pub struct Fused {
    pub name: String,
    pub part: usize,
    pub parts: usize,
}

impl ExpertNames {
    pub(crate) fn of(&self, expert: usize) -> String {
        self.separate.replace("{}", &expert.to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::{Nesting, matches, plain};

    #[test]
    fn patterns_match_whole_parts() {
        let name = "model.layers.30.mlp.gate_proj";
        for pattern in ["mlp", "layers.30", "*.gate_proj", "layers.*.mlp", "gate*", "*", name] {
            assert!(matches(pattern, name), "{pattern}");
        }
        for pattern in ["layers.3", "mlp.gate", "proj", "", "mlp.*.layers"] {
            assert!(!matches(pattern, name), "{pattern}");
        }
    }

    #[test]
    fn nesting_is_reversible() {
        for nesting in [Nesting::None, Nesting::Transformers, Nesting::Mlx, Nesting::Idefics] {
            for name in ["model.norm.weight", "lm_head.weight"] {
                assert_eq!(plain(&nesting.stored(name)), name);
            }
        }
    }
}
