//! The core of dlock: its state machines, its Lua protocol and its lock types.
//!
//! Applications use the `dlock` facade, which re-exports what they need. This crate knows no Redis
//! client and no async runtime: a [`Connector`] joins it to a [`backend::Backend`] and a
//! [`Runtime`].

// First, and the client last, since rustdoc lists the client's methods in the order of these modules.
mod primitives;

pub mod backend;
mod clock;
mod connector;
mod driver;
pub mod error;
mod flights;
mod inspect;
pub mod limits;
mod locks;
mod machine;
mod protocol;
mod recipes;
mod runtime;
mod settings;
pub mod target;
mod telemetry;
#[cfg(feature = "tls")]
pub mod tls;
mod topology;
mod transport;

mod client;

pub use crate::backend::Value;
pub use crate::client::Client;
pub use crate::connector::Connector;
pub use crate::error::{Error, Result};
pub use crate::inspect::{
    Access, ForceUnlock, Participant, ServerFacts, ServerReport, Status, TermReport,
};
pub use crate::locks::{
    Acquire, Guard, Held, Latch, LatchWait, MultiLock, Mutex, Owner, Pool, RwLock, Semaphore,
    TryAcquire, Write,
};
pub use crate::protocol::Kind;
pub use crate::protocol::term::PauseCause;
pub use crate::recipes::{
    Election, LastRun, Leadership, Once, OnceOutcome, OnceRun, OnceStart, Partitions,
};
pub use crate::runtime::Runtime;
pub use crate::settings::{CredentialsProvider, Grouping, ProviderError, Settings};
