//! Distributed locks and synchronizers on Redis and Valkey.
//!
//! ```
//! # #[tokio::main]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let server = dlock_testkit::Server::start()?;
//! # let url = server.url();
//! let locks = dlock::connect(url).await?;
//! let guard = locks.mutex("stock:42").lock().await?;
//! println!("no other process has stock:42; the fencing token is {}", guard.token());
//! guard.release().await?; // or just drop it
//! # Ok(()) }
//! ```
//!
//! | To | Use |
//! |---|---|
//! | let one holder in at a time | [`Client::mutex`], [`Client::fair_mutex`] |
//! | let in many readers or one writer | [`Client::rwlock`] |
//! | let in at most n | [`Client::semaphore`] |
//! | lock several names at once | [`Client::multi`] |
//! | take any free one of several resources | [`Client::pool`] |
//! | wait until n things are done | [`Client::latch`] |
//! | run work once per key and period | [`Client::once`] |
//! | choose a leader | [`Client::election`] |
//! | share out partitions among workers | [`Client::partitions`] |
//! | pass a hold to another process | [`Guard::detach`], [`Client::resume`] |
//! | share a lock with Java | [`Client::redisson_lock`] |
//! | share a lock with Python, Node or Go | [`Client::plain_lock`] |
//! | do any of this without async | [`blocking`] |
//!
//! A process can be paused for longer than its lease, and no lock can stop it from carrying on
//! afterwards. Where a late write must never land, use [`Held::fenced`] or [`Held::token`].
//!
//! # Features
//!
//! At least one backend and one runtime must be on. Features only add.
//!
//! | Feature | Default | Adds |
//! |---|---|---|
//! | `redis-rs` | yes | the backend on the `redis` crate |
//! | `fred` | | the backend on `fred` |
//! | `memory` | | `memory://`, a backend that is a server inside the process, for tests |
//! | `tokio` | yes | the runtime adapter for tokio |
//! | `async-std` | | the runtime adapter for async-std and smol |
//! | `tls` | | `rediss://`, on rustls |
//! | `metrics` | | wait and hold times, renewal failures and losses, through `metrics` |

#[cfg(not(all(
    any(feature = "redis-rs", feature = "fred", feature = "memory"),
    any(feature = "tokio", feature = "async-std")
)))]
compile_error!(
    "dlock needs a backend feature (`redis-rs`, `fred` or `memory`) and a runtime feature (`tokio` or `async-std`)"
);

#[cfg(all(
    any(feature = "redis-rs", feature = "fred", feature = "memory"),
    any(feature = "tokio", feature = "async-std")
))]
mod facade;

/// For bringing a Redis client or an async runtime of your own.
///
/// Implement [`Backend`](extend::Backend) or [`Runtime`](extend::Runtime), and give it to
/// [`Builder::custom_backend`] or [`Builder::custom_runtime`].
pub mod extend {
    pub use dlock_core::backend::{
        Backend, Channel, Command, Connection, Event, Events, connection_error, server_error,
    };
    pub use dlock_core::target::{Address, Credentials, Endpoint};
    pub use dlock_core::{CredentialsProvider, Runtime};
}

/// The futures that take options before they are awaited. They rarely need to be named.
pub mod future {
    pub use dlock_core::{Acquire, ForceUnlock, LatchWait, TryAcquire};
}

/// What [`Client::status`], [`Client::last_run`] and [`Client::servers`] give.
pub mod inspect {
    pub use dlock_core::{
        Access, Kind, LastRun, Participant, ServerFacts, ServerReport, Status, TermReport,
    };
}

/// The parts of a [`Once`].
pub mod once {
    pub use dlock_core::{OnceOutcome, OnceRun, OnceStart};
}

pub use dlock_core::target::Credentials;
pub use dlock_core::{
    Client, Election, Guard, Held, Latch, Leadership, MultiLock, Mutex, Once, Owner, Partitions,
    Pool, RwLock, Semaphore, Value, Write, error, limits,
};
#[doc(no_inline)]
pub use error::{Error, LossReason, PauseCause, ProviderError, Reason, Result};
#[cfg(all(
    any(feature = "redis-rs", feature = "fred", feature = "memory"),
    any(feature = "tokio", feature = "async-std")
))]
pub use facade::*;
#[doc(no_inline)]
pub use {self::future::*, self::inspect::*, self::once::*};
