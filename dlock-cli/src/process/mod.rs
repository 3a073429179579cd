//! Processes, signals and terminals. Nothing here knows what a lock is.

mod group;
mod job;
pub mod keeper;
mod moment;
pub mod signals;
mod terminal;

pub use job::{Change, Job};
pub use moment::Moment;
