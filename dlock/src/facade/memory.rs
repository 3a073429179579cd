//! A server inside the process, for tests and for a first try. It runs the same Lua as Redis does.
//!
//! Connect to `memory://` for a server of the client's own, to `memory://name` for one that the
//! whole process shares, or to a [`Server`] that the test can break.
//!
//! ```
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> dlock::Result<()> {
//! let server = dlock::memory::Server::new();
//! let locks = dlock::connect(&server).await?;
//! let guard = locks.mutex("stock:42").lock().await?;
//!
//! assert!(server.revoke("stock:42"));
//! guard.lost().await;
//! # Ok(()) }
//! ```

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, PoisonError};

use crate::{Result, Value, extend};

/// A handle on a server inside the process. Its clones are the same server.
#[derive(Clone, Debug, Default)]
pub struct Server {
    server: dlock_memory::Server,
    /// Those of its clients, by which a lock's name leads to its key.
    prefixes: Arc<Mutex<BTreeSet<String>>>,
}

impl Server {
    /// A server that is up, and empty. It lasts as long as its handles and its clients.
    pub fn new() -> Self {
        Self::default()
    }

    /// The server at `memory://name`. It is made on first use, and lasts as long as the process.
    pub fn named(name: &str) -> Self {
        static NAMED: Mutex<BTreeMap<String, Server>> = Mutex::new(BTreeMap::new());
        NAMED.lock().unwrap_or_else(PoisonError::into_inner).entry(name.into()).or_default().clone()
    }

    /// Takes a lock from its holders, under any prefix, and returns whether the name was in use.
    ///
    /// Their fenced writes fail from now on, and [`lost`](crate::Held::lost) is ready in a moment.
    /// The waiters queue anew, in any order. A lock that is shared with another library is not found.
    pub fn revoke(&self, name: &str) -> bool {
        let prefixes = self.prefixes.lock().unwrap_or_else(PoisonError::into_inner).clone();
        let keys = prefixes.iter().map(|prefix| format!("{prefix}lock:{name}"));
        let deleted = self.server.run(&["DEL".into()].into_iter().chain(keys).collect::<Vec<_>>());
        // Without this, a holder would learn of it only at its next renewal.
        self.server.disconnect();
        matches!(deleted, Value::Int(1..))
    }

    /// Takes the server down. It keeps its data, and leases go on running out.
    pub fn stop(&self) {
        self.server.stop();
    }

    /// Brings the server back after [`stop`](Self::stop).
    pub fn start(&self) {
        self.server.start();
    }

    /// Runs one command, such as `["GET", "stock"]`, to set up or to check what fenced writes
    /// change. It works even while the server is down.
    ///
    /// The server has the basic commands on strings and hashes. Any other is [`Error::Refused`](crate::Error::Refused).
    pub fn command(&self, words: &[impl AsRef<[u8]>]) -> Result<Value> {
        match self.server.run(words) {
            Value::Error(text) => Err(dlock_core::backend::server_error(&text)),
            reply => Ok(reply),
        }
    }

    pub(super) fn backend_for(&self, prefix: &str) -> Arc<dyn extend::Backend> {
        self.prefixes.lock().unwrap_or_else(PoisonError::into_inner).insert(prefix.into());
        Arc::new(self.server.clone())
    }
}
