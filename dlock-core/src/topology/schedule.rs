//! When each server, and the arbiter, is next to be asked.

use std::time::Duration;

use super::Topology;
use super::server::Server;
use super::timing::{HEARTBEAT_EVERY, IDLE_AFTER, IDLE_HEARTBEAT_EVERY, VOUCH};
use crate::clock::{Instant, longest_back_off};
use crate::protocol::keys::Deployment;
use crate::target::Address;

/// A heartbeat that is on time has been answered by then, so the arbiter need not be asked.
const OVERDUE: Duration = Duration::from_millis(1250);
/// A heartbeat has been answered by then, even one that waited for a replica in vain.
const SILENT: Duration = Duration::from_millis(1600);
/// By a busy client. It leaves a second of a first pause in which to reach the server.
const ASK_SENTINELS_EVERY: Duration = Duration::from_secs(2);
/// While an answer is wanted and does not come.
const ASK_AGAIN_AFTER: Duration = Duration::from_millis(200);
/// The least time between two questions that callers are waiting for.
const LEAST_GAP: Duration = Duration::from_millis(5);

impl Topology {
    /// The client holds or asks for something. Returns whether it was idle until now.
    pub(crate) fn handle_use(&mut self, now: Instant) -> bool {
        let was_idle = std::mem::replace(&mut self.busy_until, now + IDLE_AFTER) < now;
        if was_idle {
            self.busy_since = now;
        }
        was_idle
    }

    /// A request has failed, or its reply does not fit what is known of the server.
    pub(crate) fn handle_suspicion(&mut self, address: &Address) {
        self.servers.entry(address.clone()).and_modify(|server| server.schedule.is_suspect = true);
    }

    pub(crate) fn handle_heartbeat_start(
        &mut self,
        now: Instant,
        address: &Address,
        is_in_use: bool,
    ) {
        if is_in_use {
            self.handle_use(now);
        }
        self.servers.entry(address.clone()).and_modify(|server| server.schedule.is_suspect = false);
    }

    /// Whether a busy client should have had an answer to a heartbeat by now.
    pub(crate) fn is_silent(&self, now: Instant, address: &Address) -> bool {
        let heard = self.servers.get(address).map_or(Instant::ZERO, |it| it.times.heard);
        heard.max(self.busy_since) + SILENT < now
    }

    pub(crate) fn heartbeat_due(&self, now: Instant, address: &Address) -> Instant {
        let Some(server @ Server { schedule, facts, .. }) = self.servers.get(address) else {
            return Instant::NEVER;
        };
        let is_refused =
            facts.is_none() && schedule.error.as_ref().is_some_and(|it| !it.is_transient());
        // In a Cluster, one node's heartbeat is the word on the others.
        let word_wanted_after = match self.deployment() {
            Deployment::Cluster => self.word_wanted_after,
            _ => schedule.word_wanted_after,
        };
        // By the next idle heartbeat the word would be too old to begin a term, and with no term the
        // new primary would look stale a minute later.
        let is_idle = now > self.busy_until && !(schedule.can_begin && schedule.error.is_none());
        // If all clients exit before their next heartbeat, the stamp ages and every replica looks stale.
        let has_first_word = schedule.had_no_word && server.times.word > Instant::ZERO;
        let gap = match schedule.unfinished {
            _ if has_first_word && schedule.error.is_none() => Duration::ZERO,
            _ if word_wanted_after > schedule.heartbeat_at => LEAST_GAP,
            0 if schedule.has_work || schedule.is_suspect => 4 * LEAST_GAP,
            0 | 8.. if is_idle => IDLE_HEARTBEAT_EVERY,
            0 => HEARTBEAT_EVERY,
            // A wrong password is no better a moment later.
            _ if is_refused => HEARTBEAT_EVERY,
            // Reading a record and then writing it is no failure.
            unfinished => longest_back_off(unfinished - 1),
        };
        // The other nodes take on no slots until this one has been seen past its first pause.
        let look_again = Some(server.first_pause_ends() + LEAST_GAP).filter(|_| {
            self.deployment() == Deployment::Cluster
                && schedule.heartbeat_at < server.first_pause_ends()
        });
        after(schedule.heartbeat_at, gap).min(look_again.unwrap_or(Instant::NEVER))
    }

    /// When to open a new connection to a server, only to see where that leads. It is the arbiter
    /// of a plain URL, and anywhere shows a restart that the old connections were never told of.
    pub(crate) fn probe_due(&self, now: Instant, address: &Address) -> Instant {
        let Some(server) = self.servers.get(address) else { return Instant::NEVER };
        let (schedule, asked_at) = (&server.schedule, server.schedule.probe_at);
        let Some(facts) = server.facts.as_ref().filter(|_| schedule.heartbeat_at > Instant::ZERO)
        else {
            // The first heartbeat is opening one.
            return Instant::NEVER;
        };
        let is_silent = match now > self.busy_until {
            true => Instant::NEVER,
            false => (schedule.heartbeat_at.max(self.busy_since) + SILENT)
                .max(asked_at + HEARTBEAT_EVERY),
        };
        match self.deployment() {
            Deployment::Plain | Deployment::Quorum => {
                // Heartbeats show that no replica has taken over, but not that the address leads to a
                // new server while this one still runs.
                let is_long_ago = facts.connected_at.max(asked_at) + IDLE_HEARTBEAT_EVERY;
                self.word_due(now, address, asked_at).min(is_silent).min(is_long_ago)
            }
            Deployment::Sentinel | Deployment::Cluster => is_silent,
        }
    }

    pub(crate) fn handle_probe_start(&mut self, now: Instant, address: &Address) {
        self.servers.entry(address.clone()).and_modify(|server| server.schedule.probe_at = now);
    }

    pub(crate) fn sentinel_due(&self, now: Instant, asked_at: Instant) -> Instant {
        let wanted = self.servers.keys().map(|server| self.word_due(now, server, asked_at)).min();
        // Heartbeats show that no replica has taken over, but not that the Sentinels were pointed at
        // another server, whose first pause a holder has to lengthen before it is over.
        let every = if now > self.busy_until { IDLE_HEARTBEAT_EVERY } else { ASK_SENTINELS_EVERY };
        wanted.unwrap_or(after(asked_at, ASK_AGAIN_AFTER)).min(after(asked_at, every))
    }

    /// When to ask for a Cluster's slots on a new connection, besides the heartbeats that do so.
    /// `is_asking` while an earlier question is unanswered.
    pub(crate) fn discovery_due(
        &self,
        now: Instant,
        asked_at: Instant,
        is_asking: bool,
    ) -> Instant {
        let due = |(address, server): (&Address, &Server)| match server.schedule.error {
            _ if self.has_one_primary() => self.word_due(now, address, asked_at),
            Some(_) if now > self.busy_until => asked_at + IDLE_HEARTBEAT_EVERY,
            Some(_) => asked_at + HEARTBEAT_EVERY,
            None => Instant::NEVER,
        };
        let due = self.servers.iter().map(due).min().unwrap_or(after(asked_at, ASK_AGAIN_AFTER));
        if is_asking { due.max(asked_at + HEARTBEAT_EVERY) } else { due }
    }

    /// When the arbiter, which was last asked at `asked_at`, is next wanted for this server.
    fn word_due(&self, now: Instant, address: &Address, asked_at: Instant) -> Instant {
        let Server { times, schedule, .. } = &self.servers[address];
        let word = self.word_for(address).half.max(times.word);
        if schedule.word_wanted_after > word.max(asked_at) {
            return asked_at + LEAST_GAP;
        }
        let lasts = match times.confirmed == times.contact && schedule.unfinished == 0 {
            _ if now > self.busy_until => {
                return word.max(asked_at) + IDLE_HEARTBEAT_EVERY + OVERDUE;
            }
            true if self.is_named_by_address(address) && times.word == times.contact => VOUCH,
            // A new connection is costly, and confirmed heartbeats need one only for the horizon.
            true if self.is_named_by_address(address) => VOUCH / 4,
            true => OVERDUE,
            false => HEARTBEAT_EVERY,
        };
        let by_silence = times.contact.max(self.busy_since) + OVERDUE;
        (word + lasts).min(by_silence).max(asked_at + ASK_AGAIN_AFTER)
    }
}

/// At once, if there has been no first time.
fn after(last: Instant, gap: Duration) -> Instant {
    if last == Instant::ZERO { last } else { last + gap }
}
