//! One data server, as the rest of the client sees it.

use std::sync::Arc;

use futures::FutureExt;

use super::health::Health;
use super::job::{Call, Job, Parcel};
use super::listener::Listener;
use super::mailbox::Mailbox;
use super::{Context, Info, link};
use crate::Result;
use crate::backend::{Command, Value};
use crate::clock::Instant;
use crate::machine::Lane;
use crate::target::{Address, Endpoint};

/// Dropping it closes its connections and fails what is under way on them.
pub(crate) struct Node {
    pub(super) health: Arc<Health>,
    pub(crate) listener: Arc<Listener>,
    links: Mailbox<Parcel>,
}

impl Node {
    pub(super) fn new(context: &Arc<Context>, endpoint: Endpoint) -> Arc<Self> {
        let health = Arc::new(Health::new(context.clone(), endpoint));
        let listener = Arc::new(Listener::new(health.clone()));
        Arc::new(Self { health, listener, links: Mailbox::default() })
    }

    pub(crate) fn address(&self) -> &Address {
        &self.health.endpoint.address
    }

    pub(crate) fn now(&self) -> Instant {
        self.health.context.now()
    }

    pub(crate) fn info(&self) -> Option<Info> {
        self.health.info()
    }

    pub(crate) fn required_replicas(&self) -> u32 {
        self.health.required_replicas()
    }

    pub(super) fn send(&self, lane: Lane, jobs: Vec<Job>) {
        let context = &self.health.context;
        self.links.send(context, lane, Parcel::new(context, jobs), |lane, parcels| {
            link::run(self.health.clone(), self.listener.clone(), lane, parcels).boxed()
        });
    }

    /// Sends a call to this very server, once.
    pub(crate) fn call(
        &self,
        lane: Lane,
        call: Call,
    ) -> impl Future<Output = Result<Value>> + use<> {
        let (job, reply) = Job::call(call);
        self.send(lane, vec![job]);
        reply.map(|reply| reply.map_err(|failure| failure.error))
    }

    /// Connects, and fails if the server may not grant locks.
    pub(super) async fn check(&self) -> Result<()> {
        self.call(Lane::Foreground, Call::read(Command::new("TIME"))).await?;
        self.health.outlook(self.now()).objection.map_or(Ok(()), Err)
    }
}
