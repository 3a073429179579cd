//! The harness behind `cargo xtask bench`. Its README has the method. `tests/interop` drives the
//! same workers and servers.

#![expect(missing_docs, reason = "what is public is so only for `tests/interop` and criterion")]

pub mod bench;
mod executor;
mod memory;
pub mod process;
pub mod program;
pub mod protocol;
mod report;
mod sampling;
pub mod servers;
pub mod timeline;
pub mod worker;

pub use executor::Executor;
pub use sampling::brief_criterion;
