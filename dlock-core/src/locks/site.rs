//! One name on one client, and how to take it.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;

use super::claiming::Claiming;
use super::{Guard, Owner};
use crate::clock::Instant;
use crate::limits::{self, check};
use crate::machine::{Manner, Request};
use crate::protocol::keys::Keyspace;
use crate::protocol::{Kind, Lock, Terms, WAITER_LEASE};
use crate::{Client, Result};

#[derive(Clone, Debug)]
pub(crate) struct Site {
    pub(crate) client: Client,
    pub(crate) lock: Arc<Lock>,
    /// Whether each task has a place of its own in the server's queue.
    pub(super) is_fair: bool,
}

/// What a caller asks of each site.
#[derive(Clone, Debug)]
pub(super) struct Wish {
    pub(super) weight: u64,
    pub(super) limit: u64,
    pub(super) fixed_lease: Option<Duration>,
    /// Has a fixed lease renewed, until the caller starts it.
    pub(super) defers_fixing: bool,
    /// Caps the client's lease.
    pub(super) longest_lease: Duration,
    pub(super) label: Option<Arc<str>>,
    pub(super) owner: Option<Owner>,
}

impl Wish {
    pub(super) fn weighing(weight: u64, limit: u64) -> Self {
        Self {
            weight,
            limit,
            fixed_lease: None,
            defers_fixing: false,
            longest_lease: Duration::MAX,
            label: None,
            owner: None,
        }
    }

    pub(super) fn terms(&self, client: &Client) -> Terms {
        Terms {
            weight: self.weight,
            limit: self.limit,
            lease: self.fixed_lease.unwrap_or(client.lease().min(self.longest_lease)),
            is_fixed: self.fixed_lease.is_some() && !self.defers_fixing,
            label: self.label.clone(),
        }
    }
}

/// Until when to wait; `None` is one attempt.
pub(super) type Patience = Option<Instant>;

impl Site {
    pub(crate) fn new(client: &Client, name: &str, kind: Kind) -> Self {
        let lock = match kind {
            Kind::Redisson => client.keyspace().redisson_gate(name),
            _ => client.keyspace().lock(Keyspace::LOCKS, name, kind),
        };
        Self { client: client.clone(), lock, is_fair: kind != Kind::Mutex }
    }

    /// The mutex in which dlock's own clients line up for Redisson's key. Java deletes that whole
    /// key, so a queue cannot be kept in it.
    pub(crate) fn redisson_queue(&self) -> Self {
        let lock =
            self.client.keyspace().lock(Keyspace::REDISSON_QUEUES, self.lock.name(), Kind::Mutex);
        Self { client: self.client.clone(), lock, is_fair: false }
    }

    pub(crate) fn check_name(&self) -> Result<()> {
        check("a name's length in bytes", self.lock.name().len(), limits::NAME_BYTES)
    }

    pub(super) fn check(&self, wish: &Wish) -> Result<()> {
        self.check_name()?;
        let label_bytes = wish.label.as_ref().map_or(0, |label| label.len());
        check("a label's length in bytes", label_bytes, limits::LABEL_BYTES)?;
        let unsafe_on_quorum = match self.lock.kind {
            Kind::Mutex => self.is_fair.then_some("a fair mutex"),
            Kind::RwLock => Some("a read-write lock"),
            Kind::Semaphore => Some("a semaphore"),
            Kind::Latch => Some("a latch"),
            Kind::Redisson => Some("a lock shared with Redisson"),
        };
        unsafe_on_quorum.map_or(Ok(()), |what| self.client.refuse_on_quorum(what))?;
        if let Some(lease) = wish.fixed_lease {
            check("a fixed lease", lease, limits::LEASE)?;
            // A restarted server only waits out the clients' own leases.
            if self.client.is_quorum() {
                let allowed = *limits::LEASE.start()..=self.client.lease();
                check(
                    "on a quorum, a fixed lease is limited by the client's lease: it",
                    lease,
                    allowed,
                )?;
            }
        }
        Ok(())
    }

    /// `None` is "busy", and only comes of a single attempt.
    pub(super) async fn take(&self, wish: &Wish, patience: Patience) -> Result<Option<Guard>> {
        // Boxed, since a multi-lock has one of these futures for each of its names.
        match &wish.owner {
            Some(owner) => Box::pin(owner.enter(self, wish, patience)).await,
            None => self.take_afresh(wish, patience).await,
        }
    }

    pub(super) async fn take_afresh(
        &self,
        wish: &Wish,
        patience: Patience,
    ) -> Result<Option<Guard>> {
        if self.lock.kind == Kind::Redisson {
            return Box::pin(self.pass_gate(wish, patience)).await;
        }
        self.queue(wish, patience).await
    }

    /// Whether taking it is one request to the machine, and no more.
    pub(super) fn is_direct(&self, wish: &Wish) -> bool {
        wish.owner.is_none() && self.lock.kind != Kind::Redisson
    }

    pub(super) fn manner(&self, wish: &Wish, patience: Patience) -> Manner {
        match patience {
            None => Manner::Try,
            // A fixed lease starts with its own grant, so it cannot be handed on.
            Some(_) if self.is_fair || wish.fixed_lease.is_some() => Manner::Queue,
            Some(_) => Manner::TakeTurns,
        }
    }

    fn queue(&self, wish: &Wish, patience: Patience) -> Claiming {
        self.request(wish, self.manner(wish, patience), patience)
    }

    async fn pass_gate(&self, wish: &Wish, patience: Patience) -> Result<Option<Guard>> {
        // Whoever is first in line for Redisson's key is still a waiter, and may be a dead one.
        let in_line = Wish { fixed_lease: None, longest_lease: WAITER_LEASE, ..wish.clone() };
        let queue = self.redisson_queue();
        loop {
            let Some(turn) = queue.queue(&in_line, patience).await? else { return Ok(None) };
            let manner = Manner::PassGate { token: turn.token(), waits: patience.is_some() };
            let guard = self.request(wish, manner, patience).await?;
            // If the turn was lost on the way, a higher token may have passed the gate first.
            if turn.is_held() {
                // Sent as an awaited release, so that the guard's own cannot overtake it.
                drop(turn.release().now_or_never());
                return Ok(guard);
            }
        }
    }

    pub(super) fn request(&self, wish: &Wish, manner: Manner, patience: Patience) -> Claiming {
        self.clone().into_request(wish, manner, patience)
    }

    pub(super) fn into_request(self, wish: &Wish, manner: Manner, patience: Patience) -> Claiming {
        let (terms, deadline) = (wish.terms(&self.client), patience.unwrap_or(Instant::NEVER));
        Claiming::new(self.client, Request { lock: self.lock, terms, manner, deadline })
    }
}
