/// What a backend or the launcher can report. Input is validated above them.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// A driver, compiler or device is missing.
    #[error("{0}")]
    Unavailable(String),
    /// A caller's own buffer, stream or file cannot be used.
    #[error("{0}")]
    Unfit(String),
    /// An allocation cannot fit.
    #[error("out of memory: {0}")]
    OutOfMemory(String),
    /// A size passes a limit of the device.
    #[error("{0}")]
    Limit(String),
    /// The driver or the device failed.
    #[error("{0}")]
    Device(String),
    /// A file cannot be read or written.
    #[error("{0}")]
    Io(String),
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::Io(error.to_string())
    }
}

impl Error {
    /// Says what was being done when this happened.
    pub fn during(mut self, context: impl std::fmt::Display) -> Self {
        let (Self::Unavailable(text)
        | Self::Unfit(text)
        | Self::OutOfMemory(text)
        | Self::Limit(text)
        | Self::Device(text)
        | Self::Io(text)) = &mut self;
        *text = format!("{context}: {text}");
        self
    }
}

/// The result of a backend call.
pub type Result<T, E = Error> = std::result::Result<T, E>;
