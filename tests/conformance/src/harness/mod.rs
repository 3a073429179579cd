//! What tests are written with, and what runs them.

#[macro_use]
mod registry;
#[macro_use]
mod waiting;

mod admission;
mod cell;
mod context;
mod evicting;
mod memory;
mod primitive;
mod runner;
mod worker;

pub use runner::main;

/// What every test module imports.
pub mod prelude {
    pub use std::time::{Duration, Instant};

    pub use anyhow::{Context as _, Result};
    pub use dlock::{Client, Error};
    pub use dlock_testkit::{Fault, Options, Server, Then, Topology};

    pub use super::cell::ASYNC_STD_THREADS;
    pub use super::context::{Context, LONG_LEASE, SHORT_HORIZON, SHORT_LEASE};
    pub use super::primitive::{Hold, Primitive, Subject};
    pub use super::registry::{ALL, QUEUED, QUORUM, SINGLE, Test};
    pub use super::runner::stray_panics;
    pub use super::waiting::*;
    pub use super::worker::{Order, Reply};
}
