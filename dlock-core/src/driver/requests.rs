//! Requests that a caller awaits itself, outside the machine.

use std::sync::Arc;

use super::Driver;
use crate::backend::Value;
use crate::clock::{Instant, back_off};
use crate::protocol::keys::Deployment;
use crate::protocol::{Answer, Failure, Op, Outcome};
use crate::runtime::{Lane, until};
use crate::target::Address;
pub(crate) use crate::topology::{ServerState, parse_time};
use crate::topology::{Topology, majority_of};
pub(crate) use crate::transport::Call;
use crate::transport::Request;
use crate::{Error, Result};

impl Driver {
    /// Waits until the servers have been found, and checks that they are safe.
    pub(crate) async fn await_servers(&self) -> Result<()> {
        self.refuse_if_inherited()?;
        let is_decided = |topology: &mut Topology, now| {
            Some(if topology.verdict(now, false).is_some() { now } else { Instant::NEVER })
        };
        let limit = 2 * (self.settings.connect_timeout + self.settings.response_timeout);
        until(self.sleep(limit), self.wait_until(is_decided)).await;
        self.topology.lock().verdict(self.now(), true).unwrap_or(Err(Error::ShutDown))
    }

    /// Runs an operation that is safe to repeat.
    pub(crate) async fn run_op(self: &Arc<Self>, op: &Op) -> Result<Answer> {
        let attempt = || async {
            let (request, answer) = Request::op(op.clone());
            self.send(Lane::Foreground, vec![request]);
            match answer.await {
                Answer { outcome: Outcome::Failed(failure), .. } => Err(failure),
                answer => answer
                    .outcome
                    .clone()
                    .into_error(self.now())
                    .map_or(Ok(answer), |it| Err(Failure::not_run(it))),
            }
        };
        self.retry(true, attempt).await
    }

    /// Runs a call. One that is not `repeatable` is only tried again if it certainly did not run.
    pub(crate) async fn run_call(self: &Arc<Self>, call: &Call, repeatable: bool) -> Result<Value> {
        let attempt = || {
            let (request, reply) = Request::call(call.clone());
            self.send(Lane::Foreground, vec![request]);
            reply
        };
        self.retry(repeatable, attempt).await
    }

    /// Every server that has locks: the primaries, or a quorum's members.
    pub(crate) fn addresses(&self) -> Vec<Address> {
        self.primaries().iter().map(|node| node.address().clone()).collect()
    }

    /// How many of them have to answer: most of a quorum, and otherwise all.
    pub(crate) fn majority(&self) -> usize {
        let servers = self.primaries().len();
        if self.keyspace().deployment == Deployment::Quorum {
            majority_of(servers)
        } else {
            servers
        }
    }

    /// Sends a call to this very server, once.
    pub(crate) fn call_server(
        self: &Arc<Self>,
        address: &Address,
        call: Call,
    ) -> impl Future<Output = Result<Value>> + use<> {
        let (request, reply) = Request::call(call);
        let sent = (self.refuse_if_inherited())
            .map(|()| self.send_to(self.node_at(address), Lane::Foreground, vec![request]));
        async {
            sent?;
            reply.await.map_err(|failure| failure.error)
        }
    }

    /// What is known of a server, after a heartbeat if the client has been idle.
    pub(crate) async fn server_state(self: &Arc<Self>, address: &Address) -> ServerState {
        self.update_topology(Topology::handle_use);
        let is_settled = |topology: &mut Topology, now| {
            Some(if topology.is_settled(now, address) { now } else { Instant::NEVER })
        };
        until(self.sleep(self.settings.response_timeout), self.wait_until(is_settled)).await;
        self.topology.lock().server_state(self.now(), address)
    }

    /// Tries until the connect timeout has passed since the first failure.
    pub(crate) async fn retry<T, F>(&self, repeatable: bool, attempt: impl Fn() -> F) -> Result<T>
    where
        F: Future<Output = Result<T, Failure>>,
    {
        self.refuse_if_inherited()?;
        let (mut failures, mut gives_up_at) = (0, Instant::NEVER);
        loop {
            if self.state.lock().machine.is_closed() {
                return Err(Error::ShutDown);
            }
            let Failure { error, may_have_run } = match attempt().await {
                Ok(value) => return Ok(value),
                Err(failure) => failure,
            };
            let now = self.now();
            gives_up_at = gives_up_at.min(now + self.settings.connect_timeout);
            if !error.is_transient() || (may_have_run && !repeatable) || now >= gives_up_at {
                return Err(error);
            }
            failures += 1;
            self.sleep(back_off(failures, &mut fastrand::Rng::with_seed(self.lanes.random())))
                .await;
        }
    }
}
