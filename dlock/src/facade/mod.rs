//! Everything that needs a backend and a runtime.

pub mod blocking;
mod builder;
mod choices;
#[cfg(feature = "memory")]
pub mod memory;
mod source;

pub use self::builder::{Builder, builder, connect, quorum};
pub use self::choices::{Backend, Runtime};
pub use self::source::Source;
