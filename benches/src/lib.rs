//! The harness behind `cargo xtask bench` and `cargo xtask interop`. Its README has the method.

pub mod bench;
mod executor;
pub mod interop;
mod memory;
mod process;
mod program;
mod protocol;
mod report;
mod servers;
mod timeline;
pub mod worker;

pub use executor::Executor;
