//! The task that hears of forced unlocks. It runs on the watchdog, since a holder that is stuck has
//! often blocked its executor.
//!
//! Whoever unlocks repeats the message until the hold has gone, so none has to be made up for.

use std::sync::Arc;
use std::time::Duration;

use super::Driver;
use super::node::Node;
use crate::Result;
use crate::backend::{Channel, Event};
use crate::clock::Instant;
use crate::protocol::EntryId;
use crate::runtime::{Lane, until};

const RETRY_AFTER: Duration = Duration::from_millis(500);
/// Holders that may not subscribe learn of a forced unlock by their next renewal.
const RETRY_AFTER_REFUSAL: Duration = Duration::from_secs(60);

pub(super) async fn run(driver: Arc<Driver>) {
    // Any one server will do: a Cluster passes the message on, and all of a quorum send it.
    for attempt in 0.. {
        let (primaries, mut pause) = (driver.primaries(), RETRY_AFTER);
        if let Some(node) = primaries.iter().cycle().nth(attempt) {
            node.while_open(async {
                if driver.hear_revocations(node).await.is_err_and(|it| !it.is_transient()) {
                    pause = RETRY_AFTER_REFUSAL;
                }
            })
            .await;
        }
        let retry_at = driver.now() + pause;
        if !driver.wait_until(|_, _| Some(retry_at)).await {
            return;
        }
    }
}

impl Driver {
    async fn hear_revocations(self: &Arc<Self>, node: &Node) -> Result<()> {
        let (driver, on_close) = (self.clone(), event_listener::Event::new());
        let closed = on_close.listen();
        let events = move |event: Event<'_>| match event {
            Event::Message { payload, .. } => {
                if let Some(entry) = EntryId::from_bytes(payload) {
                    driver.update(|machine, now| machine.handle_revocation(now, entry.number));
                }
            }
            Event::Closed => drop(on_close.notify(1)),
        };
        let (run, runtime) =
            (self.topology.lock().run_of(node.address()), self.lanes.runtime(Lane::Watchdog));
        let connection = self.dialer.connect(runtime, &node.endpoint, events).await?;
        let name = self.keyspace().revocations(&self.client);
        connection.subscribe(&Channel { name, sharded: false }).await?;
        let has_moved = self.wait_until(|topology, _| {
            (topology.run_of(node.address()) == run).then_some(Instant::NEVER)
        });
        until(closed, has_moved).await;
        Ok(())
    }
}
