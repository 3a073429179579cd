//! Runs the unchanged client on a seeded executor in virtual time.
//!
//! A seed gives a [`Plan`]: a deployment, settings, and faults. A [`Trial`] plays it in a simulated
//! `world`, which the client reaches only through a backend and a runtime like any stranger's.

#![expect(missing_docs, reason = "only the project's own tests use it")]

mod backend;
mod clients;
mod executor;
mod faults;
mod maintenance;
mod plan;
mod report;
#[cfg(test)]
mod scenarios;
mod trial;
mod world;

pub use self::plan::{Kind, Plan, Topology};
pub use self::report::explain;
pub use self::trial::{Problem, Trial};
