//! Lists the keys that have no TTL, and clears those that have run out.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, join_all};

use super::Driver;
use super::node::Node;
use crate::backend::Value;
use crate::clock::Instant;
use crate::protocol::expiry::{self, Listing, MEMBERS_PER_STEP, Reason};
use crate::protocol::keys::{Deployment, slot_of};
use crate::protocol::script;
use crate::runtime::{Lane, until};
use crate::telemetry::Event;
use crate::transport::{Call, CallContext, Request, Work};
use crate::{Error, Result};

const SWEEP_EVERY: Duration = Duration::from_secs(4);
/// A ticket is not kept waiting for longer by a Cluster node that has nothing else to do with it.
const LIST_WITHIN: Duration = Duration::from_millis(500);

/// The first sweep is at once, since the command and other short programs may be the only clients.
pub(super) async fn run(driver: &Arc<Driver>, node: &Node) {
    let (mut due, mut has_warned) = (Instant::ZERO, false);
    while driver
        .wait_until(|topology, now| {
            let is_known = now < due || topology.conditions(now, node.address()).term.is_ok();
            Some(if is_known { due } else { Instant::NEVER })
        })
        .await
    {
        due = driver.now() + SWEEP_EVERY;
        match driver.sweep(node).await {
            Err(error) if !error.is_transient() && !std::mem::replace(&mut has_warned, true) => {
                driver.reporter.report(Event::SweepRefused(error))
            }
            _ => {}
        }
    }
}

impl Driver {
    /// Lists the keys that `requests` can leave with no TTL, in calls that go before them. Where the
    /// set is on another node, there may be a listing to await, lest the process exit first.
    pub(super) fn list_expiries(
        self: &Arc<Self>,
        node: &Node,
        lane: Lane,
        requests: &mut Vec<Request>,
        context: &CallContext<'_>,
        not_after_ms: u64,
    ) -> Option<BoxFuture<'static, ()>> {
        let (mut listings, mut made, mut outlives) = (Vec::new(), Vec::new(), false);
        for (reason, key) in requests.iter().filter_map(|it| to_list(it, context.has_no_ttl)) {
            outlives |= reason == Reason::Outlives;
            match reason {
                Reason::Renews => listings.push(expiry::renewal(context.server_ms, key)),
                Reason::Creates | Reason::Outlives => made.push(key),
            }
        }
        // A full server refuses a lone acquire as it does a `ZADD`. But it lets a script change a key,
        // and make one after it has changed another.
        let may_write_when_full = outlives || !listings.is_empty() || requests.len() > 1;
        // No copy of the request can make the key after that, so a look that finds none is the last.
        listings.extend(expiry::listings(not_after_ms, &made));
        if listings.is_empty() {
            return None;
        }
        let set = self.keyspace().expiries();
        let (calls, replies): (Vec<_>, Vec<_>) = expiry::add(&set, &listings, may_write_when_full)
            .map(|command| Request::call(Call { slot: slot_of(&set), ..Call::read(command) }))
            .unzip();
        if self.has_set(node) {
            requests.extend(calls);
            return None;
        }
        self.send(lane, calls);
        outlives.then(|| until(self.sleep(LIST_WITHIN), join_all(replies)).map(drop).boxed())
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
        if !self.has_set(node) {
            return Ok(());
        }
        let set = self.keyspace().expiries();
        let on_set = |command| Call { slot: slot_of(&set), ..Call::read(command) };
        let first = self.tend(node, on_set(expiry::first_due(&set, self.server_ms(node)))).await?;
        let mut has_more = first.as_array().is_some_and(|members| !members.is_empty());
        let (mut claimed, mut alive) = (Vec::new(), Vec::new());
        while has_more || !claimed.is_empty() {
            let claims = if has_more { MEMBERS_PER_STEP } else { 0 };
            let step = on_set(expiry::step(&set, &claimed, &alive, claims));
            let reply =
                self.tend(node, Call { script: Some(script::SWEEP.clone()), ..step }).await?;
            let members = reply.as_array().ok_or_else(|| Error::unexpected_reply("a sweep"))?;
            claimed =
                members.iter().filter_map(Value::as_bytes).take(claims).map(Vec::from).collect();
            has_more = claimed.len() == MEMBERS_PER_STEP;
            alive = self.expire(node, &claimed).await;
        }
        Ok(())
    }

    /// Deletes the keys of `members` that have run out, and returns when to look at the others.
    async fn expire(self: &Arc<Self>, node: &Node, members: &[Vec<u8>]) -> Vec<Listing> {
        let keys = members.iter().flat_map(|member| expiry::keys_of(member));
        let mut keys: Vec<_> =
            keys.map(|key| (self.keyspace().shard_of(slot_of(key)), key)).collect();
        keys.sort_unstable();
        keys.dedup();
        let look = async |shard: &[(u16, &'_ str)]| {
            let keys: Vec<_> = shard.iter().map(|(_, key)| *key).collect();
            let (script, slot) = (Some(script::EXPIRE.clone()), slot_of(keys[0]));
            let reply = self.tend(node, Call { script, slot, ..Call::read(expiry::expire(&keys)) });
            let expiries = reply.await.ok().as_ref().and_then(expiry::read_expiries);
            // Keys on a node that does not answer must not hold up the others.
            expiries.filter(|it| it.len() == keys.len()).unwrap_or(vec![1; keys.len()])
        };
        let mut looks = Vec::new();
        for shard in keys.chunk_by(|a, b| a.0 == b.0) {
            looks.push(look(shard));
        }
        let expiries = join_all(looks).await.into_iter().flatten();
        let (now_ms, mut alive) = (self.server_ms(node), BTreeMap::<u64, Vec<&str>>::new());
        for ((_, key), expires_ms) in keys.iter().zip(expiries).filter(|(_, ms)| *ms > 0) {
            alive.entry(expires_ms.max(now_ms)).or_default().push(key);
        }
        alive.iter().flat_map(|(after_ms, keys)| expiry::listings(*after_ms, keys)).collect()
    }

    fn server_ms(&self, node: &Node) -> u64 {
        self.topology.lock().conditions(self.now(), node.address()).server_ms
    }

    async fn tend(self: &Arc<Self>, node: &Node, call: Call) -> Result<Value> {
        let is_cluster = self.keyspace().deployment == Deployment::Cluster;
        let target =
            if is_cluster { self.primary_of(call.slot) } else { self.node_at(node.address()) };
        let (request, reply) = Request::call(Call { is_chore: true, ..call });
        self.send_to(target, Lane::Watchdog, vec![request]);
        reply.await.map_err(|failure| failure.error)
    }
}

fn to_list(request: &Request, has_no_ttl: bool) -> Option<(Reason, &str)> {
    match &request.work {
        Work::Op(op, _) => Some((expiry::reason(op, has_no_ttl)?, &op.lock.key)),
        Work::Call(call, _) => Some((Reason::Outlives, call.creates.as_ref()?)),
    }
}
