//! Small things built on the public lock types.

mod election;
mod once;
mod partitions;

pub use self::election::{Election, Leadership};
pub use self::once::{LastRun, Once, OnceOutcome, OnceRun, OnceStart};
pub use self::partitions::Partitions;
