//! What the machine shares with a caller, who reads it without taking the machine's lock.

use std::sync::atomic::{
    AtomicBool, AtomicU32, AtomicU64, AtomicUsize,
    Ordering::{Relaxed, SeqCst},
};
use std::sync::{Arc, OnceLock, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use event_listener::Event;
use futures::task::AtomicWaker;
use parking_lot::Mutex;

use super::fenced::FencedReply;
use super::releases::ReleaseKey;
use super::{QueueId, Request};
use crate::clock::Instant;
use crate::error::{Error, Loss, LossReason};
use crate::protocol::fence::Body;
use crate::protocol::{EntryId, Lock};

/// `Ok(None)` is "busy".
type Verdict = Result<Option<Hold>, Error>;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Hold {
    pub(crate) entry: EntryId,
    pub(crate) token: u64,
    pub(crate) since: Instant,
    /// How many tasks have had this entry before.
    pub(crate) passes: u64,
    /// Whether other readers may have the entry at the same time.
    pub(crate) is_shared: bool,
}

/// What a caller wants to read as soon as it has the lock.
#[derive(Debug)]
pub(super) struct FirstRead {
    pub(super) body: Arc<Body>,
    pub(super) early: Mutex<Option<EarlyRead>>,
}

/// A read that was sent ahead, and is good only for the hold that it was sent for.
#[derive(Debug)]
pub(super) struct EarlyRead {
    pub(super) entry: EntryId,
    pub(super) passes: u64,
    pub(super) reply: FencedReply,
}

/// One request, and then the hold that came of it.
#[derive(Debug)]
pub(crate) struct Claim {
    pub(crate) lock: Arc<Lock>,
    pub(super) number: u64,
    queue: AtomicUsize,
    /// Where it is among its queue's holders.
    place: AtomicUsize,
    pub(super) first_read: Option<Box<FirstRead>>,
    pub(crate) asked_at: Instant,
    verdict: OnceLock<Verdict>,
    pub(crate) on_verdict: AtomicWaker,
    /// Zero before the grant, and for good once the hold is over.
    valid_until: AtomicU64,
    /// Its `max_hold`, which the validity never passes.
    ends_at: AtomicU64,
    pub(super) max_hold: Option<Duration>,
    /// The holds on this client of a guard that has several.
    pub(crate) siblings: OnceLock<Arc<[Weak<Self>]>>,
    /// Whether its loss is no news: it has only followed one of those, or is being committed.
    pub(crate) ends_quietly: AtomicBool,
    pub(crate) weight: AtomicU64,
    /// Whether a hold that is taken back keeps others out until its guard is dropped.
    pub(crate) winds_down: AtomicBool,
    pub(crate) on_end: Event,
    /// Why its renewals are failing.
    pub(super) trouble: Mutex<Option<Box<Error>>>,
    /// Why it has ended, once the machine knows that it has.
    ending: OnceLock<LossReason>,
    /// Fenced writes that may yet reach the server.
    pub(crate) writes_in_doubt: AtomicU32,
    /// Boxed, since most holds never write.
    write_turn: OnceLock<Box<futures::lock::Mutex<()>>>,
}

impl Claim {
    pub(super) fn new(
        request: &Request,
        number: u64,
        queue: QueueId,
        asked_at: Instant,
    ) -> Arc<Self> {
        let first_read = |body| Box::new(FirstRead { body, early: Mutex::new(None) });
        Arc::new(Self {
            first_read: request.first_read.clone().map(first_read),
            max_hold: request.max_hold,
            ..Self::undecided(request.lock.clone(), request.spec.weight, number, queue, asked_at)
        })
    }

    /// The same hold under another number, which no [`Held`](crate::Held) of this one sees.
    pub(super) fn for_last_write(&self, number: u64) -> Arc<Self> {
        let weight = self.weight.load(SeqCst);
        Arc::new(Self {
            place: self.place().into(),
            verdict: self.verdict.clone(),
            valid_until: self.valid_until.load(SeqCst).into(),
            ends_at: self.ends_at().0.into(),
            max_hold: self.max_hold,
            ends_quietly: true.into(),
            // The script may release the entry, so it is never handed to another task.
            writes_in_doubt: 1.into(),
            ..Self::undecided(self.lock.clone(), weight, number, self.queue(), self.asked_at)
        })
    }

    fn undecided(
        lock: Arc<Lock>,
        weight: u64,
        number: u64,
        queue: QueueId,
        asked_at: Instant,
    ) -> Self {
        Self {
            lock,
            number,
            queue: queue.into(),
            place: AtomicUsize::new(0),
            first_read: None,
            asked_at,
            verdict: OnceLock::new(),
            on_verdict: AtomicWaker::new(),
            valid_until: AtomicU64::new(0),
            ends_at: AtomicU64::new(Instant::NEVER.0),
            max_hold: None,
            siblings: OnceLock::new(),
            ends_quietly: AtomicBool::new(false),
            weight: AtomicU64::new(weight),
            winds_down: AtomicBool::new(false),
            on_end: Event::new(),
            trouble: Mutex::new(None),
            ending: OnceLock::new(),
            writes_in_doubt: AtomicU32::new(0),
            write_turn: OnceLock::new(),
        }
    }

    /// Keeps fenced writes in the order of their numbers.
    pub(crate) async fn turn_to_write(&self) -> futures::lock::MutexGuard<'_, ()> {
        self.write_turn.get_or_init(Box::default).lock().await
    }

    pub(super) fn queue(&self) -> QueueId {
        self.queue.load(Relaxed)
    }

    pub(super) fn place(&self) -> usize {
        self.place.load(Relaxed)
    }

    pub(super) fn move_to(&self, queue: QueueId, place: usize) {
        self.queue.store(queue, Relaxed);
        self.place.store(place, Relaxed);
    }

    pub(super) fn release_key(&self) -> Option<ReleaseKey> {
        Some((self.lock.digest, self.verdict()?.as_ref().ok()?.as_ref()?.entry.number))
    }

    /// The reply to its read, if that was sent ahead for this very hold.
    pub(crate) fn early_read(&self, hold: &Hold) -> Option<FencedReply> {
        let early = self.first_read.as_ref()?.early.lock().take()?;
        ((early.entry, early.passes) == (hold.entry, hold.passes)).then_some(early.reply)
    }

    pub(super) fn decide(&self, verdict: Verdict, valid_until: Instant) {
        self.valid_until.store(valid_until.0, SeqCst);
        self.verdict.get_or_init(|| verdict);
    }

    pub(crate) fn verdict(&self) -> Option<&Verdict> {
        self.verdict.get()
    }

    pub(crate) fn poll_verdict(&self, context: &mut Context<'_>) -> Poll<Verdict> {
        if self.verdict().is_none() {
            self.on_verdict.register(context.waker());
        }
        self.verdict().cloned().map_or(Poll::Pending, Poll::Ready)
    }

    /// The end of the hold's validity, if that is after `now`. Whoever first sees it over makes
    /// that final, so that no renewal can bring it back.
    pub(crate) fn valid_until(&self, now: Instant) -> Option<Instant> {
        let expire = |until| (until != 0 && until <= now.0).then_some(0);
        match self.valid_until.fetch_update(SeqCst, SeqCst, expire) {
            Ok(until) if until == self.ends_at().0 => self.end(LossReason::MaxHold),
            Err(until @ 1..) => return Some(Instant(until)),
            _ => {}
        }
        None
    }

    pub(crate) fn ends_at(&self) -> Instant {
        Instant(self.ends_at.load(SeqCst))
    }

    pub(super) fn limit(&self, end: Instant) {
        self.ends_at.store(end.0, SeqCst);
        self.valid_until.fetch_min(end.0, SeqCst);
    }

    /// Returns false if the hold is already over.
    pub(super) fn extend(&self, now: Instant, to: Instant) -> bool {
        let extend = |until| (until > now.0).then_some(to.min(self.ends_at()).0.max(until));
        self.valid_until.fetch_update(SeqCst, SeqCst, extend).is_ok()
    }

    pub(crate) fn trouble(&self) -> Option<Error> {
        self.trouble.lock().as_deref().cloned()
    }

    /// The holder may see the end of its hold on the clock, before the machine does.
    pub(crate) fn loss(&self) -> Loss {
        let reason = self.ending.get().copied().unwrap_or(LossReason::Expired);
        Loss::new(self.lock.name(), reason, self.trouble())
    }

    pub(crate) fn lost(&self) -> Error {
        Error::Lost(self.loss())
    }

    pub(super) fn end(&self, reason: LossReason) {
        self.ending.get_or_init(|| reason);
        self.valid_until.store(0, SeqCst);
    }
}
