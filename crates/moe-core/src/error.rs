//! The one error type.

/// The result of any moekit call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for callers that react to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A shape, dtype, stride or option does not fit the op.
    InvalidArgument,
    /// The request is valid, but this back end or loader does not implement it.
    Unsupported,
    /// A device, or a library that it needs, is missing.
    Unavailable,
    /// An allocation failed.
    OutOfMemory,
    /// The device or its driver failed.
    Device,
    /// A file is missing, unreadable or malformed.
    File,
}

/// An error whose message names the op, the argument and the cause.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{op}: {message}")]
pub struct Error {
    kind: ErrorKind,
    op: &'static str,
    message: String,
}

impl Error {
    /// An error that displays as `op: message`.
    pub fn new(kind: ErrorKind, op: &'static str, message: impl Into<String>) -> Self {
        Self { kind, op, message: message.into() }
    }

    /// The class of the error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn invalid(op: &'static str, message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidArgument, op, message)
    }
}
