//! The tasks that ask who is in charge: one for each Sentinel, or one for a Cluster.

use std::sync::Arc;

use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt, select_biased};

use super::{Driver, Servers};
use crate::backend::Value;
use crate::clock::Instant;
use crate::runtime::Lane;
use crate::target::{Address, Discovery, Endpoint, Target};
use crate::topology::{cluster_view, sentinel};
use crate::transport::Connection;
use crate::{Error, Result};

/// Each has a task of its own, so that a silent one delays nothing.
pub(super) async fn follow_sentinel(driver: Arc<Driver>, address: Address) {
    let Servers::One(Target {
        discovery: Discovery::Sentinel { service, credentials },
        endpoint,
        ..
    }) = &driver.servers
    else {
        return;
    };
    let endpoint = Endpoint {
        address: address.clone(),
        credentials: credentials.clone(),
        database: 0,
        tls: endpoint.tls,
    };
    let (mut open, mut asked_at) = (None, Instant::ZERO);
    while driver.wait_until(|topology, now| Some(topology.sentinel_due(now, asked_at))).await {
        asked_at = driver.now();
        let view = driver.ask_sentinel(&endpoint, service, &mut open).await;
        driver.update_topology(|topology, now| match view {
            Ok(view) => topology.handle_sentinel(now, address.clone(), view),
            Err(error) => topology.handle_arbiter_failure(address.clone(), error),
        });
    }
}

/// Heartbeats bring each primary's view. This finds the first, and others when they stop answering.
pub(super) async fn follow_cluster(driver: Arc<Driver>) {
    let is_url = |node: &Address| driver.servers.seeds().contains(node);
    let ask = async |node: Address, round: Instant| match driver.ask_for_slots(&node).await {
        Ok(view) => {
            driver.update_topology(|topology, now| {
                topology.handle_slots(now, &node, view, is_url(&node))
            });
            Some(round)
        }
        Err(error) => {
            driver.update_topology(|topology, _| topology.handle_arbiter_failure(node, error));
            None
        }
    };
    // A silent node does not hold up the next questions. An answer to the latest ends them all, but one
    // to an earlier does not: where connections are slow, each word would take two in a row.
    let (mut asking, mut asked_at) = (FuturesUnordered::new(), Instant::ZERO);
    loop {
        let is_asking = !asking.is_empty();
        let due =
            driver.wait_until(move |it, now| Some(it.discovery_due(now, asked_at, is_asking)));
        select_biased! {
            answered = asking.select_next_some() => if answered == Some(asked_at) { asking.clear() },
            is_open = due.fuse() => {
                if !is_open {
                    return;
                }
                asked_at = driver.now();
                let nodes = driver.topology.lock().poll_nodes_to_ask();
                asking.extend(nodes.into_iter().map(|node| ask(node, asked_at).boxed()));
            }
        }
    }
}

impl Driver {
    async fn ask_sentinel(
        &self,
        endpoint: &Endpoint,
        service: &str,
        open: &mut Option<(Connection, String)>,
    ) -> Result<sentinel::View> {
        let (connection, id) = match open.take().filter(|(connection, _)| !connection.is_closed()) {
            Some(still_open) => open.insert(still_open),
            None => {
                let connection = self
                    .dialer
                    .connect_to_sentinel(self.lanes.runtime(Lane::Watchdog), endpoint)
                    .await?;
                let [id] = connection.ask([sentinel::View::identify()]).await?;
                // Without it, a Sentinel that two addresses lead to would have two votes.
                let id = id.into_result().map_err(|error| connection.named(error))?;
                open.insert((connection, id.as_str().unwrap_or_default().into()))
            }
        };
        let asked_at = self.now();
        let replies = connection.ask(sentinel::View::questions(service)).await?;
        if replies[0] == Value::Nil {
            return Err(Error::bad_input(format!(
                "the Sentinel {} monitors no {service:?}",
                endpoint.address
            )));
        }
        sentinel::View::read(id.clone(), asked_at, replies).map_err(|error| connection.named(error))
    }

    async fn ask_for_slots(&self, node: &Address) -> Result<cluster_view::View> {
        let (asked_at, endpoint) = (self.now(), self.servers.endpoint(node));
        let connection =
            self.dialer.connect(self.lanes.runtime(Lane::Watchdog), &endpoint, |_| {}).await?;
        let [reply] = connection.ask([cluster_view::View::question()]).await?;
        let is_url = self.servers.seeds().contains(node);
        let view = self.topology.lock().read_view(reply, node, asked_at, is_url);
        view.map_err(|error| connection.named(error))
    }
}
