//! Small things built on the public lock types.

mod election;
mod once;

pub use self::election::{Election, Leadership};
pub use self::once::{Once, OnceOutcome, OnceRun, OnceStart};
