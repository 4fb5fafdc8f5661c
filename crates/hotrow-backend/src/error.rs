/// What a backend or the launcher can report. Input is validated above them.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// A driver, compiler or device is missing.
    #[error("{0}")]
    Unavailable(String),
    /// A caller's own buffer or stream cannot be used.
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
}

impl Error {
    /// Says what was being done when this happened.
    pub fn during(mut self, context: impl std::fmt::Display) -> Self {
        let (Self::Unavailable(text)
        | Self::Unfit(text)
        | Self::OutOfMemory(text)
        | Self::Limit(text)
        | Self::Device(text)) = &mut self;
        *text = format!("{context}: {text}");
        self
    }
}

/// The result of a backend call.
pub type Result<T> = std::result::Result<T, Error>;
