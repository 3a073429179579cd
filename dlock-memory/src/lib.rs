//! A server inside the process for dlock, which runs the same Lua as Redis does.

pub mod engine;
