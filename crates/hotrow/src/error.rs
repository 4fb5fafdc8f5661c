/// What went wrong. Its text names the argument, table, position or library at fault.
///
/// ```
/// use hotrow::{Device, ErrorKind, Table, Tables};
///
/// let error = Tables::builder(&Device::best()?).table(Table::new("item", 10, 20_000)).build().unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::Limit);
/// assert_eq!(error.to_string(), r#"table "item" has width 20000, and the limit is 16384"#);
/// # Ok::<(), hotrow::Error>(())
/// ```
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

/// The class of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument or a batch is wrong. Nothing was changed.
    InvalidInput,
    /// A size passes a limit of hotrow or of the device. Nothing was changed.
    Limit,
    /// An allocation cannot fit. Nothing was changed.
    OutOfMemory,
    /// A backend's driver, compiler or device is missing.
    Unavailable,
    /// The driver or the device failed.
    Device,
    /// A file cannot be read or written. What was stored before is still there.
    Io,
    /// The caller stopped a long call, through [`crate::Tables::interrupt_when`].
    Interrupted,
}

/// The result of a call.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: String) -> Self {
        Self { kind, message }
    }

    /// Says what was being done when this happened.
    pub(crate) fn during(self, context: impl std::fmt::Display) -> Self {
        Self::new(self.kind, format!("{context}: {}", self.message))
    }

    /// Adds what else the caller should know.
    pub(crate) fn followed_by(self, rest: impl std::fmt::Display) -> Self {
        Self::new(self.kind, format!("{}; {rest}", self.message))
    }

    /// Its class.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

#[doc(hidden)]
impl From<hotrow_backend::Error> for Error {
    fn from(error: hotrow_backend::Error) -> Self {
        let kind = match error {
            hotrow_backend::Error::Unavailable(_) => ErrorKind::Unavailable,
            hotrow_backend::Error::Unfit(_) => ErrorKind::InvalidInput,
            hotrow_backend::Error::OutOfMemory(_) => ErrorKind::OutOfMemory,
            hotrow_backend::Error::Limit(_) => ErrorKind::Limit,
            hotrow_backend::Error::Device(_) => ErrorKind::Device,
            hotrow_backend::Error::Io(_) => ErrorKind::Io,
        };
        Self::new(kind, error.to_string())
    }
}

/// Makes an error of a kind from a format string.
macro_rules! error {
    ($kind:ident, $($message:tt)*) => { $crate::Error::new($crate::ErrorKind::$kind, format!($($message)*)) };
}

/// Returns an error of a kind unless a condition holds.
macro_rules! ensure {
    ($condition:expr, $($error:tt)*) => {{
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error::error!($($error)*));
        }
    }};
}

pub(crate) use {ensure, error};
