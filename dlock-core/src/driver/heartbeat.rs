//! The tasks that watch one server: its heartbeats, and new connections to see where its address leads.

use std::sync::Arc;
use std::time::Duration;

use futures::channel::oneshot;
use futures::future::{join, join_all, join3};

use super::node::Node;
use super::{Driver, sweeper};
use crate::Result;
use crate::backend::{Command, Value};
use crate::clock::Instant;
use crate::protocol::script;
use crate::protocol::term::StoredRecord;
use crate::runtime::{Lane, until};
use crate::target::Address;
use crate::topology::{Heartbeat, address_has_moved};
use crate::transport::{Call, CallContext, Connection, Pipeline, Reply, Request};

/// A replica that is dead or out of reach must not hold up a heartbeat for long.
const ASK_REPLICAS_WITHIN: Duration = Duration::from_millis(300);
/// A probe that hangs on a dead host would hide for seconds that the address has moved, so the next may
/// start beside it. It is not given up, since all new connections may have become that slow.
const PROBE_ALONE_FOR: Duration = Duration::from_millis(600);

pub(super) async fn run(driver: Arc<Driver>, node: Arc<Node>) {
    struct Disconnect<'a>(&'a Node);
    impl Drop for Disconnect<'_> {
        fn drop(&mut self) {
            self.0.watchdog_connection.clear();
        }
    }
    let _disconnect = Disconnect(&node);
    node.while_open(join3(
        beat(&driver, &node),
        probe(&driver, &node),
        sweeper::run(&driver, &node),
    ))
    .await;
}

async fn beat(driver: &Arc<Driver>, node: &Node) {
    let address = node.address();
    while driver.wait_until(|topology, now| Some(topology.heartbeat_due(now, address))).await {
        let (started, is_in_use) = (driver.now(), driver.state.lock().machine.is_in_use());
        driver.update_topology(|topology, now| {
            topology.handle_heartbeat_start(now, address, is_in_use)
        });
        let error = driver.heartbeat(node).await.err();
        driver.update_topology(|topology, now| {
            topology.handle_heartbeat_end(now, address, started, error);
            *node.durability.lock() = topology.conditions(now, address).durability;
        });
    }
}

async fn probe(driver: &Arc<Driver>, node: &Arc<Node>) {
    while driver.wait_until(|topology, now| Some(topology.probe_due(now, node.address()))).await {
        driver.update_topology(|topology, now| topology.handle_probe_start(now, node.address()));
        let (running, has_ended) = oneshot::channel::<()>();
        let (own_driver, node) = (driver.clone(), node.clone());
        driver.spawn(async move {
            node.while_open(own_driver.probe(&node)).await;
            drop(running);
        });
        until(driver.sleep(PROBE_ALONE_FOR), has_ended).await;
    }
}

impl Driver {
    async fn heartbeat(self: &Arc<Self>, node: &Node) -> Result<()> {
        let address = node.address();
        let link = self.link(node, &node.watchdog_connection, Lane::Watchdog).await?;
        join(self.ask_missing_replicas(node), self.ask_linked_replicas(node)).await;
        let heartbeat = self.topology.lock().poll_heartbeat(self.now(), address, &link.run)?;
        // The server restarts with no reset, and this waits on a dead connection. A probe finds the
        // new process, whose first pause this client has to lengthen before it is over.
        let is_replaced = self.wait_until(|topology, now| {
            Some(if topology.is_current(address, &link.run) { Instant::NEVER } else { now })
        });
        let replies = until(is_replaced, self.send_heartbeat(&link.connection, &heartbeat)).await;
        let replies = replies.ok_or_else(|| address_has_moved(address))??;
        let taken = self.update_topology(|topology, now| {
            topology.handle_heartbeat(now, address, &link.run, &heartbeat, replies)
        });
        taken.map_err(|error| link.connection.named(error))
    }

    async fn send_heartbeat(
        &self,
        connection: &Connection,
        heartbeat: &Heartbeat,
    ) -> Result<Vec<Value>> {
        let wait =
            heartbeat.replicas.map(|replicas| connection.wait_for(replicas, heartbeat.is_census));
        let trailer = wait.into_iter().chain(heartbeat.questions.iter().cloned()).collect();
        self.call_term_script(connection, &heartbeat.calls, heartbeat.server_ms, trailer).await
    }

    /// Returns the replies to `calls`, which must be in the order of their slots, and to `trailer`.
    async fn call_term_script(
        &self,
        connection: &Connection,
        calls: &[(u16, Command)],
        server_ms: u64,
        trailer: Vec<Command>,
    ) -> Result<Vec<Value>> {
        let request = |(slot, command): &(u16, Command)| {
            Request::call(Call {
                script: Some(script::TERM.clone()),
                slot: *slot,
                ..Call::read(command.clone())
            })
            .0
        };
        let mut requests: Vec<_> = calls.iter().map(request).collect();
        let context = CallContext {
            keyspace: self.keyspace(),
            process: "",
            server_ms,
            may_grant: &|_| false,
            must_write: false,
            has_no_ttl: false,
            sharded: false,
        };
        let pipeline = Pipeline::new(&mut requests, connection, &context);
        let replies = pipeline.send(connection, &requests, trailer).await?;
        let to_value = |reply| match reply {
            Reply::Value(value) => value,
            Reply::Error(text) => Value::Error(text),
            Reply::Outcome(..) | Reply::Mismatched => Value::Nil,
        };
        Ok(replies.to_requests.into_iter().map(to_value).chain(replies.to_trailer).collect())
    }

    async fn ask_missing_replicas(self: &Arc<Self>, node: &Node) {
        let missing = self.topology.lock().poll_missing_replicas(self.now(), node.address());
        if missing.is_empty() {
            return;
        }
        let read = [(0, StoredRecord::read(&self.keyspace().term(0)))];
        let read = &read;
        let ask = |connection: Connection| async move {
            let reply =
                self.call_term_script(&connection, read, 0, Vec::new()).await.ok()?.pop()?;
            StoredRecord::decode(reply).ok()
        };
        let answers = self.ask_replicas(node, missing, ask).await;
        self.update_topology(|topology, now| {
            topology.handle_missing_replicas(now, node.address(), answers)
        });
    }

    async fn ask_linked_replicas(&self, node: &Node) {
        let linked = self.topology.lock().poll_linked_replicas(self.now(), node.address());
        let Some((previous, linked)) = linked else { return };
        let ask = |connection: Connection| async move {
            connection.send(&[Command::new("INFO")]).await.ok()?.pop()
        };
        let infos = self.ask_replicas(node, linked, ask).await.into_iter().map(|(_, it)| it);
        self.topology.lock().handle_linked_replicas(&previous, infos.collect());
    }

    /// Asks each on a new connection, and returns the answers that come in time.
    async fn ask_replicas<T, F: Future<Output = Option<T>>>(
        &self,
        node: &Node,
        mut replicas: Vec<Address>,
        question: impl Fn(Connection) -> F,
    ) -> Vec<(Address, T)> {
        // A hosted server may report an address that is a stranger's on this network.
        let has_secret =
            node.endpoint.credentials.password.is_some() || self.settings.credentials.is_some();
        replicas.retain(|it| !has_secret || it.is_on_host_of(node.address()));
        let ask = async |replica: Address| {
            let (runtime, endpoint) =
                (self.lanes.runtime(Lane::Watchdog), node.endpoint.at(replica.clone()));
            let connection = self.dialer.connect(runtime, &endpoint, |_| {}).await.ok()?;
            Some((replica, question(connection).await?))
        };
        let answers =
            replicas.into_iter().map(|it| until(self.sleep(ASK_REPLICAS_WITHIN), ask(it)));
        join_all(answers).await.into_iter().flatten().flatten().collect()
    }
}
