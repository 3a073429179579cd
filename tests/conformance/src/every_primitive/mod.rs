//! The promises that all primitives keep, each tested from one source.

mod cancellation;
mod holding;
mod network;
mod processes;

use crate::harness::prelude::*;

pub fn tests() -> Vec<Test> {
    [processes::tests(), network::tests(), holding::tests(), cancellation::tests()].concat()
}
