//! Throwaway Redis and Valkey servers for tests, and the means to break them.
//!
//! ```
//! let server = dlock_testkit::Server::start()?;
//! let client = dlock_testkit::redis::Client::open(server.url())?;
//! assert_eq!(server.query::<String>(&["PING"])?, "PONG");
//! # Ok::<(), dlock_testkit::Error>(())
//! ```
//!
//! - [`Server`] is one real server on a free loopback port, to kill, restart or pause.
//! - [`Proxy`] stands in front of one, and loses, delays or repeats what passes. It can also
//!   hide, refuse and limit what hosted services do.
//! - [`Deployment`] is any [`Topology`]: one server, [`Replicated`], [`Sentinel`], [`Cluster`] or
//!   [`Quorum`], each with its own ways to fail over.
//! - [`Worker`] is a process of your own to talk to, pause and kill.
//!
//! Every process stops when its handle is dropped, and when the process that started it dies in
//! any way. The server program is the one that `DLOCK_TEST_SERVER` names, else `redis-server` or
//! `valkey-server` on `PATH`: Redis 6.2 or later, or Valkey. The crate is synchronous, and needs a
//! Unix system.

mod error;
mod process;
mod proxy;
mod server;
#[cfg(feature = "tls")]
mod tls;
mod topology;
mod wait;
mod worker;

pub use redis;

pub use error::{Error, Result};
pub use proxy::{Fault, Proxy, Request, Rule, Then};
pub use server::{Binary, Server, ServerBuilder, Version};
#[cfg(feature = "tls")]
pub use tls::{Certificates, Pem};
pub use topology::{
    Cluster, Deployment, Migration, Options, Quorum, Replicated, Sentinel, Topology,
};
pub use wait::wait_until;
pub use worker::Worker;
