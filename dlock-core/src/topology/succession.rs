//! What a term's record should say: how a term begins, and how its record changes after that.

use std::time::Duration;

use super::info::{Info, Replication};
use super::sentinel::FORGET_AFTER;
use super::timing::{CLOCK_SLACK, DOUBT, FIRST_PAUSE, TIME_TO_BEGIN, TRUST, VOUCH, ms};
use crate::protocol::keys::Deployment;
use crate::protocol::receipts::Receipts;
use crate::protocol::slots::Slots;
use crate::protocol::term::{PauseCause, Predecessor, Record, StoredRecord, TermId};
use crate::target::Address;

/// For how long a replica that has left is asked whether it was promoted by hand.
const ASK_MISSING_FOR: Duration = Duration::from_secs(600);
const MOST_MISSING: usize = 4;

/// All that bears on one server's record.
pub(super) struct Evidence<'a> {
    pub(super) deployment: Deployment,
    pub(super) address: &'a Address,
    /// The address at which the server itself accepts this client, if it has said.
    pub(super) local_address: Option<&'a Address>,
    pub(super) receipts: Option<Receipts>,
    /// Whether only its statistics show that it may have been promoted, since no arbiter would.
    pub(super) may_hide_a_promotion: bool,
    pub(super) info: &'a Info,
    pub(super) replication: &'a Replication,
    /// The most that the server's clock can read now.
    pub(super) now_ms: u64,
    pub(super) horizon: Duration,
    /// How long the arbiter may go on naming an old primary.
    pub(super) lag: Duration,
    /// For how long the arbiter is known to have named this server. Only Sentinels say.
    pub(super) named_for: Duration,
    pub(super) epoch: u64,
    /// When a majority of Sentinels last gave that epoch, on this server's clock.
    pub(super) epoch_heard_ms: Option<u64>,
    /// Whether any Sentinel could promote a server that is not linked to this one.
    pub(super) has_unlinked_replica: bool,
    /// Behind a proxy that shards, that of the slot of the record.
    pub(super) incarnation: Option<u64>,
    pub(super) slots: &'a Slots,
    pub(super) assumes_fsync: bool,
    pub(super) cannot_confirm: bool,
    /// The latest other term that this client has seen in this server's place.
    pub(super) former: Option<&'a Record>,
    /// In a quorum, when the oldest term of another member began, on this server's clock.
    pub(super) oldest_peer_ms: Option<u64>,
    /// In a Cluster, the slots that no other node claims or lists, and that this one gained before
    /// every other primary was last seen with its data.
    pub(super) adoptable: Slots,
    /// In a Cluster, whether the record of another node has migrated to this one.
    pub(super) shows_a_move: bool,
    /// In a Cluster, whether it may have lost holds in a restart, with no term to show for them.
    pub(super) has_lately_restarted: bool,
    /// Whether the record may gain and lose slots now.
    pub(super) may_relist: bool,
    /// In a Cluster, whether another primary could be succeeded by a replica that it has lost.
    pub(super) has_peer_in_doubt: bool,
    /// In a Cluster, the slots that other nodes are importing.
    pub(super) imported_elsewhere: Vec<&'a Slots>,
    /// In a Cluster, when the last pause of any other primary ends, on this server's clock.
    pub(super) peers_open_ms: u64,
    /// The slots whose keys were lost with no term to show it, and when their holds have run out.
    pub(super) abandoned: Vec<(&'a Slots, u64)>,
    pub(super) void_terms: &'a [TermId],
    /// A term whose server has been seen to be a replica since, and its count of syncs then.
    pub(super) stepped_down: Option<(TermId, u64)>,
    /// Whether a missing replica has begun a term of its own.
    pub(super) is_superseded: bool,
}

impl Evidence<'_> {
    /// Neither id alone names a spell: a failover there and back keeps the `run_id`, and a first
    /// sync changes the history. Redis forgets what it followed when it frees its backlog.
    pub(super) fn is_spell_of(&self, record: &Record) -> bool {
        let followed = &self.info.followed;
        record.run == self.info.run
            && (followed.is_empty() || *followed == record.followed)
            && self.epoch <= record.epoch
            && (self.epoch == 0 || !self.have_epochs_started_over(record))
            && self.incarnation.is_none_or(|it| it == record.incarnation)
            && !self.may_have_evicted(record)
            && !self.void_terms.contains(&record.id)
    }

    /// A majority gave the record's epoch before its term began, so a later one gives less only if the
    /// Sentinels have lost their configuration. Any epoch but 0 then shows a failover since.
    fn have_epochs_started_over(&self, record: &Record) -> bool {
        self.epoch < record.epoch && self.epoch_heard_ms > Some(record.began_ms)
    }

    /// Whether the server has evicted keys while locks of this term had a TTL, which is a loss of data.
    fn may_have_evicted(&self, record: &Record) -> bool {
        record.run == self.info.run
            && self.info.evictions > record.evictions
            && record.ttls_until_ms.is_none_or(|until_ms| self.now_ms < until_ms)
    }

    /// A new term. `found` is the record of another spell, if the server has one.
    pub(super) fn begin(&self, id: TermId, found: Option<&StoredRecord>) -> Record {
        // Its pause is inherited, and the clock may have been set back since its last heartbeat.
        let mut previous = found.and_then(|copy| copy.record.clone());
        previous.iter_mut().for_each(|it| self.follow_clock(it));
        let previous = previous.as_ref();
        let Replication { history, syncs, links, addresses, .. } = self.replication.clone();
        let began_ms = self.now_ms + if previous.is_none() { ms(TIME_TO_BEGIN) } else { 0 };
        let mut record = Record {
            id,
            revision: 0,
            run: self.info.run.clone(),
            followed: self.info.followed.clone(),
            epoch: self.epoch,
            incarnation: self.incarnation.unwrap_or(0),
            history,
            cause: PauseCause::FirstUse,
            began_ms,
            opens_ms: began_ms + ms(FIRST_PAUSE),
            old_grants_until_ms: 0,
            doubt_until_ms: 0,
            horizon_ms: ms(self.horizon),
            syncs,
            links,
            has_strays: syncs != links || self.cannot_confirm,
            is_unconfirmed: self.cannot_confirm,
            ttls_until_ms: Some(0),
            evictions: self.info.evictions,
            replicas: addresses,
            missing: Vec::new(),
            missing_until_ms: 0,
            slots: if self.deployment == Deployment::Cluster {
                Slots::default()
            } else {
                Slots::all()
            },
            adopts_after_ms: previous.map_or(0, |it| it.adopts_after_ms),
            began_by_move: self.shows_a_move,
            previous: previous.map(|it| Predecessor {
                id: it.id,
                run: it.run.clone(),
                syncs: it.syncs,
                links: it.links,
                replicas: it.replicas.clone(),
                opens_ms: it.opens_ms,
                was_in_doubt: self.now_ms < it.doubt_until_ms,
            }),
        };
        // Sentinel may choose a deposed primary again before it has made that a replica. A server
        // that hides its replication hides a promotion too, but a lone one that starts to shard has had none.
        let may_be_successor =
            previous.is_some_and(|it| self.incarnation.is_none() || !it.is_lone());
        let was_promoted = !record.followed.is_empty()
            || self.may_hide_a_promotion
            || self.epoch > 0 && previous.is_none_or(|it| it.epoch != self.epoch)
            || self.info.replication.is_none() && self.cannot_confirm && may_be_successor;
        let had_copies = was_promoted || previous.is_some_and(|it| !it.is_lone());
        let horizon_ms = previous.map_or(0, |it| it.horizon_ms);
        let was_in_use = found.is_some_and(|it| is_in_use(it, self.now_ms));
        // Every hold of the old primary has run out since, though nobody began a term to wait for it.
        let is_long_in_charge = ms(self.named_for.min(self.info.least_uptime))
            > horizon_ms.max(ms(self.horizon)) + ms(CLOCK_SLACK);
        // Locks that had a TTL on the old primary still have it, until their holders renew here.
        let ttls_until_ms = previous.map_or(Some(0), |it| it.ttls_until_ms);
        let may_have_evicted = !self.info.is_unlimited
            && self.info.evictions > 0
            && ttls_until_ms.is_none_or(|until_ms| self.now_ms < until_ms);
        if !may_have_evicted && found.is_some_and(|copy| self.was_in_step(copy)) {
            record.ttls_until_ms = ttls_until_ms;
            record.cause = PauseCause::Failover;
            record.opens_ms = self.now_ms + ms(TRUST + self.lag);
            record.old_grants_until_ms = record.opens_ms;
        } else if self.assumes_fsync
            && !may_have_evicted
            && previous.is_some_and(|it| !self.may_have_evicted(it))
            && !had_copies
            && record.is_lone()
        {
            // `Failover` is a cause that no other client's knowledge lengthens.
            (record.cause, record.opens_ms) = (PauseCause::Failover, 0);
            record.ttls_until_ms = ttls_until_ms;
        } else if was_promoted && !is_long_in_charge || was_in_use {
            self.assume_data_loss(&mut record, horizon_ms, had_copies);
        } else if self.info.is_first_run && self.info.was_never_flushed {
            record.opens_ms = 0;
        }
        // A replica that has left may have a recent copy of a record that this server has lost.
        if had_copies || syncs != links || self.has_unlinked_replica {
            self.doubt(&mut record);
        }
        if let Some(previous) = previous {
            record.opens_ms = record.opens_ms.max(previous.opens_ms);
            record.old_grants_until_ms =
                record.old_grants_until_ms.max(previous.old_grants_until_ms);
        }
        if record.cause != PauseCause::FirstUse {
            record.slots = self.slots.clone();
        }
        self.revise(&record)
    }

    /// Keeps the term shut until every earlier holder has claimed its lock back or stopped trusting it.
    fn assume_data_loss(&self, record: &mut Record, horizon_ms: u64, had_copies: bool) {
        // With no copies there is no other server, so the old primary was this one and is gone.
        let (old_grants, lag) = if had_copies { (VOUCH, self.lag) } else { Default::default() };
        // A quorum's horizon counts from a member's last vote, and not from the word before that.
        let last_vote =
            if self.deployment == Deployment::Quorum { old_grants } else { Duration::ZERO };
        let pause_ms = horizon_ms.max(ms(self.horizon)) + ms(lag + last_vote);
        record.opens_ms = record.opens_ms.max(record.began_ms + pause_ms);
        // A pause covers only the slots that the node had when it started. N2 is flushed at 0 and N1
        // at 22, and N1's slot moves at 24: its holders are valid until 52, and N2 opens at 30.
        if std::mem::replace(&mut record.cause, PauseCause::DataLoss) != PauseCause::DataLoss
            && record.slots != *self.slots
        {
            record.slots = self.slots.clone();
            record.opens_ms = record.opens_ms.max(self.now_ms + pause_ms);
        }
        record.old_grants_until_ms =
            record.old_grants_until_ms.max(record.began_ms + ms(old_grants + lag));
        if had_copies && record.doubt_until_ms == 0 {
            self.doubt(record);
        }
    }

    fn doubt(&self, record: &mut Record) {
        record.has_strays = true;
        record.doubt_until_ms = self.now_ms + ms(DOUBT + self.lag + CLOCK_SLACK);
    }

    /// The record of this spell, brought up to date. It is the same if there is nothing to change.
    pub(super) fn revise(&self, old: &Record) -> Record {
        self.revised(old, self.may_relist)
    }

    /// Whether the record can be relied on as it is. Its slots may lag, since in a resharding more have
    /// moved by the end of every heartbeat. A slot that has left is redirected, and no other node takes
    /// it on while this record lists it.
    pub(super) fn accepts(&self, record: &Record) -> bool {
        self.revised(record, false) == *record
    }

    fn revised(&self, old: &Record, may_relist: bool) -> Record {
        let mut record = old.clone();
        // A client that still remembers the old epoch would take the term to have ended.
        if self.have_epochs_started_over(old) && self.named_for > FORGET_AFTER + VOUCH {
            record.epoch = self.epoch;
        }
        self.follow_clock(&mut record);
        self.follow_replicas(&mut record);
        if self.cannot_confirm && !std::mem::replace(&mut record.is_unconfirmed, true) {
            // Until a copy from before this is stale, its replica would take itself to be in step.
            self.doubt(&mut record);
        }
        self.follow_memory_limit(&mut record);
        self.review_pause(&mut record);
        record.horizon_ms = record.horizon_ms.max(ms(self.horizon));
        self.follow_slots(&mut record, may_relist);
        record.revision += u64::from(record != *old);
        record
    }

    fn follow_slots(&self, record: &mut Record, may_relist: bool) {
        // A node that is drained during its pause stops being a peer, so its pause is kept here.
        let gained = self.slots.without(&record.slots);
        let abandoned = self.abandoned.iter().filter(|(slots, _)| slots.overlaps(&gained));
        let safe_ms = abandoned.map(|(_, until_ms)| *until_ms).fold(self.peers_open_ms, u64::max);
        if safe_ms > record.adopts_after_ms.max(self.now_ms) {
            record.adopts_after_ms = safe_ms + ms(CLOCK_SLACK);
        } else if record.adopts_after_ms < self.now_ms {
            record.adopts_after_ms = 0;
        }
        let adopts = may_relist && record.new_slots_open_ms() < self.now_ms;
        let waiting = if adopts { gained.without(&self.adoptable) } else { gained.clone() };
        if may_relist {
            record.slots = self.slots.without(&waiting);
        }
        // N loses its replica, gives a slot to this node and takes it back, and dies. The replica's
        // copy still lists the slot, and lacks what was confirmed here.
        if waiting != gained && self.has_peer_in_doubt {
            self.doubt(record);
        }
        // A's key migrates, and the source fails over. Its replica has the key's deletion, and knows
        // of no migration.
        if record.cause == PauseCause::Failover && self.now_ms < record.opens_ms {
            for slots in &self.imported_elsewhere {
                record.slots = record.slots.without(slots);
            }
        }
    }

    /// A server's clock that is set back must not make a pause or a doubt last that much longer.
    fn follow_clock(&self, record: &mut Record) {
        let ahead = record.began_ms.saturating_sub(self.now_ms);
        if ahead > ms(VOUCH) {
            let Record { began_ms, opens_ms, old_grants_until_ms, .. } = record;
            for time in [began_ms, opens_ms, old_grants_until_ms] {
                *time = time.saturating_sub(ahead);
            }
        }
        // By itself, since a client that stalls as it reads the clock writes a doubt too far ahead.
        let longest_ms = self.now_ms + ms(DOUBT + self.lag + CLOCK_SLACK);
        if record.doubt_until_ms > longest_ms + ms(VOUCH) {
            record.doubt_until_ms = longest_ms;
        }
    }

    fn follow_memory_limit(&self, record: &mut Record) {
        if self.info.is_unlimited {
            (record.ttls_until_ms, record.evictions) = (None, self.info.evictions);
        } else {
            // By then every holder has seen the limit and renewed, or has stopped trusting its lock.
            record.ttls_until_ms.get_or_insert(self.now_ms + record.horizon_ms);
        }
    }

    fn follow_replicas(&self, record: &mut Record) {
        let Replication { history, syncs, links, addresses, .. } = self.replication;
        let has_left = |address: &String| !addresses.contains(address);
        let left: Vec<_> = record.replicas.iter().filter(|it| has_left(it)).cloned().collect();
        // A first sync changes the history, which shows even once the counts have been reset.
        let has_uncounted_sync = record.is_lone()
            && self.info.replication.as_ref().is_some_and(|it| it.syncs == 0)
            && *history != record.history;
        // A link that came and went between two looks shows only in the count of syncs, and a replica
        // that is replaced as the counts are reset only in the addresses.
        if syncs.wrapping_sub(*links) != record.syncs.wrapping_sub(record.links)
            || *syncs < record.syncs
            || !left.is_empty()
            || has_uncounted_sync
        {
            self.doubt(record);
        }
        let runs_short =
            self.is_superseded && record.missing_until_ms < self.now_ms + ms(ASK_MISSING_FOR / 2);
        if self.deployment == Deployment::Plain && (!left.is_empty() || runs_short) {
            record.missing.splice(..0, left);
            record.missing_until_ms = self.now_ms + ms(ASK_MISSING_FOR);
        }
        record.missing.retain(|it| has_left(it) && self.now_ms < record.missing_until_ms);
        record.missing.truncate(MOST_MISSING);
        (record.syncs, record.links) = (*syncs, *links);
        (record.history, record.replicas) = (history.clone(), addresses.clone());
    }

    fn review_pause(&self, record: &mut Record) {
        if record.cause == PauseCause::Failover {
            return self.end_address_lag(record);
        }
        // What this client knows is of no use once every earlier hold has run out.
        let is_news = |horizon_ms: u64| self.now_ms < record.began_ms + horizon_ms + ms(self.lag);
        let joined_late = record.opens_ms > 0
            && self.oldest_peer_ms.is_some_and(|it| it + ms(FIRST_PAUSE) < record.began_ms);
        match self.former.filter(|former| former.id != record.id) {
            Some(former) if is_news(former.horizon_ms) => {
                self.assume_data_loss(record, former.horizon_ms, !former.is_lone())
            }
            _ if (joined_late || self.has_lately_restarted) && is_news(record.horizon_ms) => {
                self.assume_data_loss(record, 0, false)
            }
            _ => {}
        }
    }
}

/// Whether a client of this copy's term may still trust a hold.
pub(super) fn is_in_use(copy: &StoredRecord, now_ms: u64) -> bool {
    now_ms < copy.stamp_ms + copy.record.as_ref().map_or(0, |it| it.horizon_ms) + ms(VOUCH)
}
