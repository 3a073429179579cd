//! For programs with no async runtime.
//!
//! The client and the locks are the same as in async code. Where that says `.await`, say
//! [`.block()`](Block::block). dlock does its I/O on two threads of its own.
//!
//! ```
//! use std::time::Duration;
//!
//! use dlock::blocking::Block;
//!
//! # let server = dlock_testkit::Server::start()?;
//! # let url = server.url();
//! let locks = dlock::blocking::connect(url)?;
//! let guard = locks.mutex("backup").lock().timeout(Duration::from_secs(5)).block()?;
//! assert!(guard.is_held());
//! guard.release().block()?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use super::Source;
use crate::{Client, Result};

/// Connects with the default settings. For others, use
/// [`Builder::connect_blocking`](crate::Builder::connect_blocking).
pub fn connect(source: impl Into<Source>) -> Result<Client> {
    super::builder(source).connect_blocking()
}

/// Waits for any of dlock's futures on the calling thread.
pub trait Block: Future + Sized {
    /// Blocks the thread until the future is ready. In async code, use `.await`.
    fn block(self) -> Self::Output {
        pollster::block_on(self)
    }
}

impl<F: Future> Block for F {}
