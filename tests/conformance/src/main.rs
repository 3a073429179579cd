//! The conformance suite. Each test is written once, and runs on every backend and runtime and on
//! the topologies that it lists, as `topology::backend::runtime::module::test`.
//! Those for a single server also run on the backend `memory`, unless they ask for a real one.
//!
//! Tests must pass on a busy machine: they wait for conditions, compare the order of events, and
//! assert no bound on time but those that dlock promises.

#[macro_use]
mod harness;

mod commit;
mod connecting;
mod deployments;
mod election;
mod every_primitive;
mod eviction;
mod fair_mutex;
mod fencing;
mod force_unlock;
mod garbage;
mod health;
mod hold_limits;
mod host_changes;
mod hosts;
mod input;
mod latch;
mod misuse;
mod multi;
mod mutex;
mod once;
mod outages;
mod partitions;
mod plain;
mod pool;
mod redisson;
mod round_trips;
mod rwlock;
mod scale;
mod semaphore;
mod server_state;
mod sharding_proxy;
mod stalls;
mod telemetry;
mod terms;
mod tickets;
mod turns;

fn main() -> std::process::ExitCode {
    harness::main([
        // First, since they mostly wait, and the others can run meanwhile.
        terms::tests(),
        eviction::tests(),
        host_changes::tests(),
        stalls::tests(),
        commit::tests(),
        connecting::tests(),
        deployments::tests(),
        election::tests(),
        every_primitive::tests(),
        fair_mutex::tests(),
        fencing::tests(),
        force_unlock::tests(),
        garbage::tests(),
        health::tests(),
        hold_limits::tests(),
        hosts::tests(),
        input::tests(),
        latch::tests(),
        misuse::tests(),
        multi::tests(),
        mutex::tests(),
        once::tests(),
        outages::tests(),
        partitions::tests(),
        pool::tests(),
        plain::tests(),
        redisson::tests(),
        round_trips::tests(),
        rwlock::tests(),
        scale::tests(),
        semaphore::tests(),
        server_state::tests(),
        sharding_proxy::tests(),
        telemetry::tests(),
        tickets::tests(),
        turns::tests(),
    ])
}
