//! Timers and spawning on tokio, for dlock.
