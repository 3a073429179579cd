//! What chaos and the simulation share. A [`worker`] uses every primitive through the public API
//! and records what it was promised in a [`history`], which [`check`] then judges.

#![expect(missing_docs, reason = "only the project's own tests use it")]

pub mod check;
pub mod clock;
pub mod history;
pub mod locks;
pub mod worker;
