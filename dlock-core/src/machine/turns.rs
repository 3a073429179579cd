//! One grant by the server, which tasks of this client hold one after another, or together.

use std::collections::hash_map::Entry;
use std::hash::BuildHasher;
use std::time::Duration;

use super::queue::Phase;
use super::releases::Ending;
use super::validity::Validity;
use super::{Claim, Hold, Lane, Machine, Mode, Output, QueueId, Receipt, Request, TAKE_OVER_AFTER};
use crate::clock::Instant;
use crate::protocol::{Grant, HoldSpec, Lock};

/// The most tasks that get the lock one after another in a turn.
pub(super) const TURN_PASSES: u16 = 256;
/// A reader that loops with nothing to await has to yield after this many.
const TURN_READERS: u64 = 4096;
/// A hand-off between clients costs about a round trip, so a turn of this many loses some 3% to it.
const ROUND_TRIPS_PER_TURN: u32 = 30;
/// All the clients that wait should have had their turn within this, as far as the shortest allows.
const ROUND: Duration = Duration::from_millis(200);
const SHORTEST_TURN: Duration = Duration::from_micros(500);
const LONGEST_TURN: Duration = Duration::from_millis(50);
/// The server lists a turn under its first token. A later task that holds on for this long has its
/// own listed, so that a forced unlock can name it.
pub(super) const LIST_TOKEN_AFTER: Duration = Duration::from_millis(60);
/// On a quorum, a client that has had the lock for this long leaves it to others for a moment.
const QUORUM_STREAK: Duration = Duration::from_millis(20);
const QUORUM_PAUSE: Duration = Duration::from_millis(2);
/// A task that asks again finds its spare entry among the latest.
const SPARES_SEARCHED: usize = 16;

#[derive(Clone, Copy, Debug)]
pub(super) struct Turn {
    pub(super) validity: Validity,
    pub(super) since: Instant,
    /// No task is handed the lock later than this.
    ends: Instant,
    /// How many tasks have had it.
    pub(super) passes: u64,
    first_token: u64,
    last_token: u64,
    /// Readers share one token.
    is_shared: bool,
    /// The token under which the server lists the hold, or 0 if the members of a quorum may differ.
    pub(super) listed_token: u64,
}

impl Turn {
    /// Whether no further task gets the hold.
    pub(super) fn is_over(&self, now: Instant) -> bool {
        let most =
            if self.is_shared { TURN_READERS } else { self.last_token - self.first_token + 1 };
        now > self.ends || self.passes >= most
    }

    /// That of the latest task.
    pub(super) fn token(&self) -> u64 {
        self.first_token + if self.is_shared { 0 } else { self.passes.saturating_sub(1) }
    }

    pub(super) fn unlisted_token(&self) -> Option<u64> {
        Some(self.token()).filter(|token| *token != self.listed_token)
    }
}

/// Requests that differ can have the same key. The later then takes the earlier's place.
pub(super) fn sharing_key(lock: &Lock, spec: &HoldSpec) -> u64 {
    foldhash::fast::FixedState::default().hash_one((lock, spec))
}

impl Machine {
    pub(super) fn new_turn(
        &self,
        now: Instant,
        id: QueueId,
        grant: Grant,
        validity: Validity,
    ) -> Turn {
        let queue = &self.queues[id];
        let length =
            (self.round_trip * ROUND_TRIPS_PER_TURN).min(ROUND / queue.others_waiting.max(1));
        Turn {
            validity,
            since: now,
            ends: now + length.clamp(SHORTEST_TURN, LONGEST_TURN),
            passes: 0,
            first_token: grant.token,
            last_token: grant.token + grant.reserved.saturating_sub(1),
            is_shared: queue.mode == Mode::Share,
            listed_token: grant.token,
        }
    }

    pub(super) fn note_round_trip(&mut self, took: Duration) {
        // One stall must not make turns long.
        let took = took.min(LONGEST_TURN / ROUND_TRIPS_PER_TURN * 2);
        self.round_trip = (self.round_trip * 7 + took) / 8;
    }

    /// The queue that a request can wait in. If there is none, the next that is made takes that place.
    pub(super) fn queue_for(&mut self, now: Instant, request: &Request) -> Option<QueueId> {
        let Request { lock, spec, mode, .. } = request;
        let queues = &self.queues;
        let is_alike = |id: QueueId| queues[id].lock == *lock && queues[id].spec == *spec;
        match mode {
            Mode::TakeTurns | Mode::Share => {
                let is_closed =
                    |id: QueueId| matches!(queues[id].phase, Phase::Held(it) if it.is_over(now));
                match self.shared_queues.entry(sharing_key(lock, spec)) {
                    // Readers may hold on for long, so one that comes after their turn cannot wait for them.
                    Entry::Occupied(found)
                        if is_alike(*found.get())
                            && (*mode == Mode::TakeTurns || !is_closed(*found.get())) =>
                    {
                        return Some(*found.get());
                    }
                    other => drop(other.insert_entry(queues.vacant_key())),
                }
                None
            }
            Mode::PassOn => {
                let mut latest = self.spares.iter().rev().take(SPARES_SEARCHED).copied();
                latest.find(|id| queues[*id].mode == *mode && is_alike(*id))
            }
            _ => None,
        }
    }

    /// A task has come to a queue that has its grant.
    pub(super) fn join_turn(&mut self, now: Instant, id: QueueId) {
        let queue = &self.queues[id];
        let has_room = queue.holders.is_empty() || queue.mode == Mode::Share;
        if has_room && !self.hand_on(now, id) && self.queues[id].holders.is_empty() {
            self.end_turn(now, id, None);
        }
    }

    /// Gives the hold to the next task, or to all the readers that wait, if the turn allows it.
    pub(super) fn hand_on(&mut self, now: Instant, id: QueueId) -> bool {
        let Phase::Held(mut turn) = self.queues[id].phase else { return false };
        if turn.is_over(now) || now >= turn.validity.until {
            return false;
        }
        let (entry, before) = (self.entry_id(self.queues[id].entry), turn.passes);
        while (turn.passes == before || turn.is_shared)
            && let Some(claim) =
                self.take_first_waiter(id).or_else(|| self.take_waiter_beside(now, id))
        {
            turn.passes += 1;
            let Turn { is_shared, passes, .. } = turn;
            let hold =
                Hold { entry, token: turn.token(), since: now, passes: passes - 1, is_shared };
            claim.move_to(id, self.queues[id].holders.len());
            self.queues[id].holders.push(claim.clone());
            // From now, since a task whose executor has hung is never polled.
            if let Some(most) = claim.max_hold {
                claim.limit(now + most);
                self.arm_queue(id, now + most);
            }
            let until = turn.validity.until.min(claim.ends_at());
            self.decide(claim, Ok(Some(hold)), until);
        }
        if turn.passes == before {
            return false;
        }
        self.queues[id].phase = Phase::Held(turn);
        self.take_from_spares(id);
        if turn.token() == turn.listed_token + 1 {
            self.set_due(id, self.queues[id].due.min(turn.since + LIST_TOKEN_AFTER));
        }
        true
    }

    /// The task that has waited longest for this lock under an entry of its own, if it wants the same.
    /// Its entry is spare from then on.
    fn take_waiter_beside(&mut self, now: Instant, id: QueueId) -> Option<std::sync::Arc<Claim>> {
        let queue = Some(&self.queues[id]).filter(|queue| queue.mode == Mode::PassOn)?;
        let digest = queue.lock.digest;
        let (_, &other) = self.waiting_apart.range((digest, 0)..=(digest, u64::MAX)).next()?;
        if self.queues[other].lock != queue.lock || self.queues[other].spec != queue.spec {
            return None;
        }
        let claim = self.take_first_waiter(other)?;
        self.keep_as_spare(now, other);
        Some(claim)
    }

    /// Keeps a queue that nobody needs until the tasks that are ready have run, since one may ask again.
    pub(super) fn keep_as_spare(&mut self, now: Instant, id: QueueId) {
        self.queues[id].is_spare = true;
        self.spares.push(id);
        self.arm_queue(id, now + TAKE_OVER_AFTER);
        if !std::mem::replace(&mut self.is_closing_spares, true) {
            self.outputs.push(Output::CloseSpares);
        }
    }

    pub(super) fn take_from_spares(&mut self, id: QueueId) {
        if std::mem::take(&mut self.queues[id].is_spare)
            && let Some(at) = self.spares.iter().rposition(|spare| *spare == id)
        {
            self.spares.remove(at);
        }
    }

    /// The tasks that were ready have run.
    pub(crate) fn handle_yield(&mut self, now: Instant) {
        self.is_closing_spares = false;
        self.close_spares(now, Lane::Foreground);
    }

    pub(super) fn close_spares(&mut self, now: Instant, lane: Lane) {
        while let Some(id) = self.spares.pop() {
            self.queues[id].is_spare = false;
            match self.queues[id].phase {
                Phase::Held(_) => self.end_on_server(now, id, Ending::Release(lane), None),
                _ => self.abandon_entry(now, id, lane),
            }
            self.remove_queue(id);
        }
    }

    pub(super) fn end_turn(&mut self, now: Instant, id: QueueId, receipt: Option<Receipt>) {
        self.end_on_server(now, id, Ending::Release(Lane::Foreground), receipt);
        self.carry_on(now, id, Lane::Foreground);
    }

    /// After a turn, the tasks that still wait go to the back of the server's queue.
    pub(super) fn carry_on(&mut self, now: Instant, id: QueueId, lane: Lane) {
        if self.first_waiter(id).is_none() {
            return self.remove_queue(id);
        }
        let queue = &mut self.queues[id];
        // A quorum has no queue, and whoever releases would always be the first to ask again.
        if queue.lock.is_on_quorum() && now - *queue.streak_since.get_or_insert(now) > QUORUM_STREAK
        {
            (queue.phase, queue.streak_since) = (Phase::Resting, None);
            return self.set_due(id, now + QUORUM_PAUSE);
        }
        self.join(now, id, lane);
    }

    /// How many tokens a new entry should ask for: many only if this client seems to want the lock again.
    pub(super) fn tokens_wanted(&self, id: QueueId) -> u16 {
        let queue = &self.queues[id];
        let of_lock = (queue.lock.digest, 0)..=(queue.lock.digest, u64::MAX);
        let is_in_demand = || {
            matches!(queue.phase, Phase::Held(_))
                || self.waiters_of(id).nth(1).is_some()
                || self.waiting_apart.range(of_lock.clone()).nth(1).is_some()
                // A quorum has no queue, so a task that carried its turn on would keep all others out.
                || !queue.lock.is_on_quorum() && self.releases.range(of_lock.clone()).next().is_some()
        };
        if matches!(queue.mode, Mode::TakeTurns | Mode::PassOn) && is_in_demand() {
            TURN_PASSES
        } else {
            1
        }
    }
}
