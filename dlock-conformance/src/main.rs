//! The conformance suite. Each test is written once, and runs on every backend and runtime and on
//! the topologies that it lists, as `topology::backend::runtime::module::test`.
//!
//! Tests must pass on a busy machine: they wait for conditions, compare the order of events, and
//! assert no bound on time but those that dlock promises.

#[allow(dead_code, unused_imports, reason = "most of its users are still to come")]
#[macro_use]
mod harness;

mod mutex;

fn main() -> std::process::ExitCode {
    harness::main([mutex::tests()])
}
