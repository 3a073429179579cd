use std::{io, path::PathBuf, time::Duration};

/// A result whose error is this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why the test kit could not do what was asked.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No server program is installed.
    #[error(
        "found neither redis-server nor valkey-server on PATH: \
         install one, or set DLOCK_TEST_SERVER to its path"
    )]
    NoServer,
    /// The chosen program does not run, or is no server.
    #[error("cannot use {} as a Redis or Valkey server: {reason}", path.display())]
    BadBinary {
        /// The program.
        path: PathBuf,
        /// What went wrong when it was asked for its version.
        reason: String,
    },
    /// The server exited instead of starting, most often over its configuration.
    #[error("the server exited at start-up:\n{log}")]
    Exited {
        /// All that it printed.
        log: String,
    },
    /// Something did not happen in time.
    #[error("waited {limit:?} in vain for {what}")]
    TimedOut {
        /// What was awaited.
        what: String,
        /// For how long.
        limit: Duration,
        /// Why the last check failed, if it did.
        #[source]
        cause: Option<Box<Error>>,
    },
    /// The call makes no sense in the present state, such as pausing a killed server.
    #[error("{0}")]
    Invalid(String),
    /// A command failed.
    #[error(transparent)]
    Redis(#[from] redis::RedisError),
    /// A file, socket or process failed.
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Error {
    pub(crate) fn invalid(reason: impl Into<String>) -> Self {
        Self::Invalid(reason.into())
    }
}
