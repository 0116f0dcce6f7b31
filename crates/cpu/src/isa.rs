//! Chooses an instruction set at run time.

use std::fmt;
use std::str::FromStr;

#[cfg(target_arch = "aarch64")]
use crate::simd::neon::Neon;
use crate::simd::scalar::Scalar;
#[cfg(target_arch = "x86_64")]
use crate::simd::{avx2::Avx2, avx512::Avx512};

/// An instruction set. It changes speed, never bits.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Isa {
    Scalar,
    /// With FMA and F16C.
    Avx2,
    /// AVX-512 with BW, DQ and VL.
    Avx512Bw,
    /// With VNNI as well.
    Avx512,
    /// With the dot product extension.
    Neon,
}

impl Isa {
    pub const ALL: [Self; 5] = [Self::Scalar, Self::Avx2, Self::Avx512Bw, Self::Avx512, Self::Neon];

    /// Those that this processor has, slowest first.
    pub fn available() -> Vec<Self> {
        Self::ALL.into_iter().filter(|isa| isa.detect().is_some()).collect()
    }

    pub(crate) fn detect(self) -> Option<Vectors> {
        match self {
            Self::Scalar => Some(Vectors::Scalar(Scalar)),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => Avx2::detect().map(Vectors::Avx2),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Bw => Avx512::detect().map(Vectors::Avx512Bw),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => Avx512::detect().map(Vectors::Avx512),
            #[cfg(target_arch = "aarch64")]
            Self::Neon => Neon::detect().map(Vectors::Neon),
            _ => None,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Scalar => "scalar",
            Self::Avx2 => "avx2",
            Self::Avx512Bw => "avx512bw",
            Self::Avx512 => "avx512",
            Self::Neon => "neon",
        }
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Isa {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let found = Self::ALL.into_iter().find(|isa| isa.name() == name);
        found.ok_or_else(|| format!("{name:?} is not an instruction set (scalar, avx2, avx512bw, avx512 and neon are)"))
    }
}

/// The token of an instruction set that this processor has.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Vectors {
    Scalar(Scalar),
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512Bw(Avx512<false>),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512<true>),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon),
}

/// Evaluates `$body` with `$v` bound to the token inside a [`Vectors`].
macro_rules! with_token {
    ($vectors:expr, $v:ident => $body:expr) => {
        match $vectors {
            $crate::isa::Vectors::Scalar($v) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Vectors::Avx2($v) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Vectors::Avx512Bw($v) => $body,
            #[cfg(target_arch = "x86_64")]
            $crate::isa::Vectors::Avx512($v) => $body,
            #[cfg(target_arch = "aarch64")]
            $crate::isa::Vectors::Neon($v) => $body,
        }
    };
}

/// As [`with_token`], with `$body` compiled for the instruction set.
macro_rules! vectorised {
    ($vectors:expr, $v:ident => $body:expr) => {
        $crate::isa::with_token!($vectors, $v => $crate::simd::Simd::enter($v, #[inline(always)] || $body))
    };
}

pub(crate) use {vectorised, with_token};
