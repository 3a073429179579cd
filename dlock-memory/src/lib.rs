//! A server inside the process for dlock, which runs the same Lua as Redis does.
//!
//! Applications reach it through the `dlock` facade, as `memory://`. A [`Server`] is a
//! [`Backend`](dlock_core::backend::Backend) on any runtime, and its data is an [`engine::Engine`].

mod connection;
pub mod engine;
mod info;
mod server;

pub use dlock_core::Value;
pub use dlock_core::backend::Channel;

pub use crate::server::Server;
