//! Errors as Python's own exceptions.

use hotrow::ErrorKind;
use pyo3::{
    PyErr,
    exceptions::{PyMemoryError, PyOSError, PyRuntimeError, PyValueError},
};

/// Making one needs no GIL.
pub struct Error(PyErr);

pub type Result<T> = std::result::Result<T, Error>;

pub fn invalid(message: String) -> Error {
    Error(PyValueError::new_err(message))
}

impl From<hotrow::Error> for Error {
    fn from(error: hotrow::Error) -> Self {
        let message = error.to_string();
        Self(match error.kind() {
            ErrorKind::InvalidInput | ErrorKind::Limit => PyValueError::new_err(message),
            ErrorKind::OutOfMemory => PyMemoryError::new_err(message),
            ErrorKind::Io => PyOSError::new_err(message),
            _ => PyRuntimeError::new_err(message),
        })
    }
}

impl From<PyErr> for Error {
    fn from(error: PyErr) -> Self {
        Self(error)
    }
}

impl From<Error> for PyErr {
    fn from(Error(error): Error) -> Self {
        error
    }
}
