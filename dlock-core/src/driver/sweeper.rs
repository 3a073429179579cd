//! The task that clears what dead clients have left on a server that evicts, where keys have no TTL.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;

use super::Driver;
use super::node::Node;
use crate::backend::{Command, Value};
use crate::clock::Instant;
use crate::protocol::expiry::{self, Member};
use crate::protocol::keys::{Deployment, slot_of};
use crate::protocol::{Kind, script};
use crate::runtime::Lane;
use crate::telemetry::Event;
use crate::transport::{Call, Request, Work};
use crate::{Error, Result};

const SWEEP_EVERY: Duration = Duration::from_secs(4);
/// Members in one command, which keeps each step short.
const STEP: usize = 250;

pub(super) async fn run(driver: &Arc<Driver>, node: &Node) {
    let (mut swept_at, mut has_warned) = (driver.now(), false);
    while driver
        .wait_until(|topology, _| {
            Some(if topology.has_expiries(node.address()) {
                swept_at + SWEEP_EVERY
            } else {
                Instant::NEVER
            })
        })
        .await
    {
        swept_at = driver.now();
        match driver.sweep(node).await {
            Err(error) if !error.is_transient() && !std::mem::replace(&mut has_warned, true) => {
                Event::SweepRefused(error).report()
            }
            _ => {}
        }
    }
}

impl Driver {
    /// Lists the keys that `requests` can make, along with them. Members whose entries have been
    /// released go along, once there are enough to be worth a command.
    pub(super) fn list_expiries(
        self: &Arc<Self>,
        node: &Node,
        lane: Lane,
        requests: &mut Vec<Request>,
        server_ms: u64,
    ) {
        let listing = |request: &Request| match &request.work {
            Work::Op(op, _) => expiry::listing(op).filter(|_| op.lock.kind != Kind::Redisson),
            Work::Call(call, _) => call
                .creates
                .as_ref()
                .map(|key| (expiry::EARLIEST_LOOK_MS, expiry::member_until(server_ms, key))),
        };
        let members: Vec<_> =
            requests.iter().filter_map(listing).map(|(ms, it)| (server_ms + ms, it)).collect();
        if members.is_empty() {
            return;
        }
        let set = self.keyspace().expiries();
        let ended = Some(node.ended.lock())
            .filter(|it| it.len() >= STEP)
            .map(|mut it| std::mem::take(&mut *it));
        let removals =
            ended.iter().flat_map(|ended| ended.chunks(STEP)).map(|it| expiry::remove(&set, it));
        let commands = members.chunks(4 * STEP).map(|it| expiry::add(&set, it)).chain(removals);
        let calls = commands
            .map(|command| Request::call(Call { slot: slot_of(&set), ..Call::read(command) }).0);
        if self.has_set(node) {
            requests.extend(calls);
        } else {
            self.send(lane, calls.collect());
        }
    }

    /// A Cluster has one set, and a quorum one on each member.
    fn has_set(&self, node: &Node) -> bool {
        let is_owner = || {
            self.primary_of(slot_of(&self.keyspace().expiries()))
                .is_ok_and(|it| it.address() == node.address())
        };
        self.keyspace().deployment != Deployment::Cluster || is_owner()
    }

    async fn sweep(self: &Arc<Self>, node: &Node) -> Result<()> {
        let set = self.keyspace().expiries();
        let ended = std::mem::take(&mut *node.ended.lock());
        for members in ended.chunks(STEP) {
            self.tend(node, &set, expiry::remove(&set, members), false).await?;
        }
        while self.has_set(node) {
            let now_ms = self.topology.lock().conditions(self.now(), node.address()).server_ms;
            let due = self.tend(node, &set, expiry::read_due(&set, now_ms, STEP), false).await?;
            let due: Vec<Member> = due
                .as_array()
                .unwrap_or_default()
                .iter()
                .filter_map(Value::as_bytes)
                .map(Into::into)
                .collect();
            if due.is_empty() {
                break;
            }
            let look = async |key: &str| {
                let expires_ms =
                    expiry::read_expiry(&self.tend(node, key, expiry::expire(key), true).await?);
                Ok(expires_ms
                    .map(|ms| (ms.max(now_ms) + 1, expiry::member_until(ms.max(now_ms), key))))
            };
            let looks =
                join_all(due.iter().filter_map(|member| expiry::key_of(member)).map(look)).await;
            let alive: Vec<_> =
                looks.into_iter().filter_map(Result::transpose).collect::<Result<_, Error>>()?;
            // Listed anew before the old members go, in case this client dies in between.
            if !alive.is_empty() {
                self.tend(node, &set, expiry::add(&set, &alive), false).await?;
            }
            let done: Vec<_> =
                due.iter().filter(|it| alive.iter().all(|(_, new)| new != *it)).cloned().collect();
            if !done.is_empty() {
                self.tend(node, &set, expiry::remove(&set, &done), false).await?;
            }
            if due.len() < STEP {
                break;
            }
        }
        Ok(())
    }

    async fn tend(
        self: &Arc<Self>,
        node: &Node,
        key: &str,
        command: Command,
        is_script: bool,
    ) -> Result<Value> {
        let script = is_script.then(|| script::EXPIRE.clone());
        let (request, reply) = Request::call(Call {
            script,
            slot: slot_of(key),
            is_chore: true,
            ..Call::read(command)
        });
        let is_cluster = self.keyspace().deployment == Deployment::Cluster;
        let target =
            if is_cluster { self.primary_of(slot_of(key)) } else { self.node_at(node.address()) };
        self.send_to(target, Lane::Watchdog, vec![request]);
        reply.await.map_err(|failure| failure.error)
    }
}
