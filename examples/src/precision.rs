//! A table's precision, as an argument.

use hotrow::Precision;

/// A [`Precision`], as it is typed.
#[derive(Clone, Copy, clap::ValueEnum)]
#[expect(missing_docs, reason = "clap would print each as help, and the names say all")]
pub enum Stored {
    F32,
    F16,
    Bf16,
    Int8,
    Int4,
}

impl From<Stored> for Precision {
    fn from(stored: Stored) -> Self {
        match stored {
            Stored::F32 => Self::F32,
            Stored::F16 => Self::F16,
            Stored::Bf16 => Self::Bf16,
            Stored::Int8 => Self::Int8,
            Stored::Int4 => Self::Int4,
        }
    }
}
