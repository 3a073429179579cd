//! One name on one client, and how to take it.

use std::sync::Arc;
use std::time::Duration;

use super::claiming::Claiming;
use super::{Guard, Owner};
use crate::clock::Instant;
use crate::limits::{self, check};
use crate::machine::{Mode, Request};
use crate::protocol::fence::Body;
use crate::protocol::keys::Keyspace;
use crate::protocol::{Action, EntryId, HoldSpec, Kind, Lock, Op, Outcome, WAITER_LEASE};
use crate::{Client, Error, Result};

#[derive(Clone, Debug)]
pub(crate) struct Handle {
    pub(crate) client: Client,
    pub(crate) lock: Arc<Lock>,
    /// Whether each task has a place of its own in the server's queue, and no turn.
    pub(super) is_fair: bool,
}

/// What a caller asks of each handle.
#[derive(Clone, Debug)]
pub(super) struct Options {
    pub(super) weight: u64,
    pub(super) limit: u64,
    /// In place of the client's.
    pub(super) lease: Option<Duration>,
    pub(super) max_hold: Option<Duration>,
    pub(super) fixed_lease: Option<Duration>,
    /// Has a fixed lease renewed, until the caller starts it.
    pub(super) defers_fixing: bool,
    pub(super) label: Option<Arc<str>>,
    pub(super) owner: Option<Owner>,
    pub(super) first_read: Option<Arc<Body>>,
}

impl Options {
    pub(super) fn weighing(weight: u64, limit: u64) -> Self {
        Self {
            weight,
            limit,
            lease: None,
            max_hold: None,
            fixed_lease: None,
            defers_fixing: false,
            label: None,
            owner: None,
            first_read: None,
        }
    }

    pub(super) fn is_default(&self) -> bool {
        self.lease.or(self.max_hold).or(self.fixed_lease).is_none()
            && self.label.is_none()
            && self.owner.is_none()
    }

    pub(super) fn spec(&self, client: &Client) -> HoldSpec {
        HoldSpec {
            weight: self.weight,
            limit: self.limit,
            lease: self.fixed_lease.or(self.lease).unwrap_or(client.lease()),
            is_fixed: self.fixed_lease.is_some() && !self.defers_fixing,
            label: self.label.clone(),
        }
    }
}

/// Until when to wait; `None` is one attempt.
pub(super) type WaitUntil = Option<Instant>;

impl Handle {
    pub(crate) fn new(client: &Client, name: &str, kind: Kind) -> Self {
        let lock = match kind {
            Kind::Redisson => client.keyspace().redisson_key(name),
            Kind::Plain => client.keyspace().plain_key(name),
            _ => client.keyspace().lock(Keyspace::LOCKS, name, kind),
        };
        Self::on(client, lock, name)
    }

    /// The mutex `group:name`, which its holder knows as `name`.
    pub(crate) fn within(client: &Client, group: &str, name: &str) -> Self {
        Self::on(client, client.keyspace().member(group, name), group)
    }

    pub(crate) fn on(client: &Client, lock: Arc<Lock>, name_in_metrics: &str) -> Self {
        if let Some(grouping) = &client.driver().settings.grouping {
            lock.group.get_or_init(|| grouping.0(name_in_metrics).into());
        }
        Self { client: client.clone(), is_fair: false, lock }
    }

    pub(crate) fn fair(self) -> Self {
        Self { is_fair: true, ..self }
    }

    /// The lock in whose queue its waiters are.
    pub(super) fn queue_lock(&self) -> Arc<Lock> {
        if self.lock.kind.is_foreign() { self.foreign_queue().lock } else { self.lock.clone() }
    }

    /// Runs an operation that is about no entry of this client's.
    pub(crate) async fn run(&self, action: Action) -> Result<Outcome> {
        let entry = EntryId { client: self.client.driver().client, number: 0 };
        Ok(self
            .client
            .driver()
            .run_op(&Op { lock: self.lock.clone(), entry, action })
            .await?
            .outcome)
    }

    /// How much more weight fits under `limit`.
    pub(super) async fn room(&self, limit: u64) -> Result<u64> {
        match self.run(Action::Peek(Options::weighing(1, limit).spec(&self.client))).await? {
            Outcome::Room(room) => Ok(room),
            _ => Err(Error::unexpected_reply("the lock script")),
        }
    }

    /// The mutex in which dlock's own clients queue up for another library's key. That library
    /// deletes the whole key, so a queue cannot be kept in it.
    pub(crate) fn foreign_queue(&self) -> Self {
        let family = match self.lock.kind {
            Kind::Plain => Keyspace::PLAIN_QUEUES,
            _ => Keyspace::REDISSON_QUEUES,
        };
        let lock = self.client.keyspace().lock(family, self.lock.name(), Kind::Mutex);
        Self { client: self.client.clone(), lock, is_fair: false }
    }

    pub(crate) fn check_name(&self) -> Result<()> {
        check("a name's length in bytes", self.lock.name().len(), limits::NAME_BYTES)
    }

    pub(super) fn check(&self, options: &Options) -> Result<()> {
        self.check_name()?;
        let label_bytes = options.label.as_ref().map_or(0, |label| label.len());
        check("a label's length in bytes", label_bytes, limits::LABEL_BYTES)?;
        let unsafe_on_quorum = match self.lock.kind {
            Kind::Mutex => self.is_fair.then_some("a fair mutex"),
            Kind::RwLock => Some("a read-write lock"),
            Kind::Semaphore => Some("a semaphore"),
            Kind::Latch => Some("a latch"),
            Kind::Once => Some("the record of a once"),
            Kind::Redisson => Some("a lock shared with Redisson"),
            Kind::Plain => None,
        };
        unsafe_on_quorum.map_or(Ok(()), |what| self.client.refuse_on_quorum(what))?;
        if self.lock.kind == Kind::Mutex && options.limit > 1 && options.owner.is_some() {
            return Err(Error::bad_input(
                "a share of a mutex cannot be re-entered, so it takes no owner",
            ));
        }
        let Options { lease, fixed_lease, max_hold, .. } = *options;
        [("a lease", lease), ("a fixed lease", fixed_lease), ("a max_hold", max_hold)]
            .into_iter()
            .try_for_each(|(what, it)| it.map_or(Ok(()), |it| check(what, it, limits::LEASE)))
    }

    /// `None` is "busy", and only comes of a single attempt.
    pub(super) async fn take(
        &self,
        options: &Options,
        wait_until: WaitUntil,
    ) -> Result<Option<Guard>> {
        // Boxed, since a multi-lock has one of these futures for each of its names.
        match &options.owner {
            Some(owner) => Box::pin(owner.enter(self, options, wait_until)).await,
            None => self.take_afresh(options, wait_until).await,
        }
    }

    pub(super) async fn take_afresh(
        &self,
        options: &Options,
        wait_until: WaitUntil,
    ) -> Result<Option<Guard>> {
        if self.lock.kind.is_foreign() {
            return Box::pin(self.take_foreign(options, wait_until)).await;
        }
        self.queue(options, wait_until).await
    }

    /// Whether taking it is one request to the machine, and no more.
    pub(super) fn is_direct(&self, options: &Options) -> bool {
        options.owner.is_none() && !self.lock.kind.is_foreign()
    }

    pub(super) fn mode(&self, options: &Options, wait_until: WaitUntil) -> Mode {
        match wait_until {
            None => Mode::Try,
            // A fixed lease starts with its own grant, so it cannot be handed on.
            Some(_) if self.is_fair || options.fixed_lease.is_some() => Mode::Queue,
            Some(_) if self.lock.kind == Kind::Mutex => Mode::TakeTurns,
            Some(_) if self.lock.kind == Kind::Semaphore || options.weight > 1 => Mode::PassOn,
            // Readers that share an entry end together.
            Some(_) if options.max_hold.is_some() => Mode::Queue,
            Some(_) => Mode::Share,
        }
    }

    fn queue(&self, options: &Options, wait_until: WaitUntil) -> Claiming {
        self.request(options, self.mode(options, wait_until), wait_until)
    }

    async fn take_foreign(
        &self,
        options: &Options,
        wait_until: WaitUntil,
    ) -> Result<Option<Guard>> {
        // Whoever is first in line for the key is still a waiter, and may be a dead one.
        let lease = options.lease.unwrap_or(self.client.lease());
        let in_queue =
            Options { fixed_lease: None, lease: Some(lease.min(WAITER_LEASE)), ..options.clone() };
        let queue = self.foreign_queue();
        loop {
            let Some(turn) = queue.queue(&in_queue, wait_until).await? else { return Ok(None) };
            let mode = Mode::TakeForeign { token: turn.token(), waits: wait_until.is_some() };
            let guard = self.request(options, mode, wait_until).await?;
            // If the turn was lost on the way, a higher token may have taken the key first.
            if turn.is_held() {
                return Ok(guard);
            }
        }
    }

    pub(super) fn request(&self, options: &Options, mode: Mode, wait_until: WaitUntil) -> Claiming {
        self.clone().into_request(options, mode, wait_until)
    }

    pub(super) fn into_request(
        self,
        options: &Options,
        mode: Mode,
        wait_until: WaitUntil,
    ) -> Claiming {
        let (spec, deadline) = (options.spec(&self.client), wait_until.unwrap_or(Instant::NEVER));
        let (max_hold, first_read) = (options.max_hold, options.first_read.clone());
        Claiming::new(
            self.client,
            Request { lock: self.lock, spec, mode, deadline, max_hold, first_read },
        )
    }
}
