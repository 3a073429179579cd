//! Replication: the stream, partial and full syncs, acknowledgements, and promotion.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use dlock_memory::engine::{Change, Snapshot};
use dlock_workload::check::Data;
use dlock_workload::clock::Time;

use super::server::Server;
use super::{Host, State, World};

/// Redis's `repl-timeout`.
const TIMEOUT: Duration = Duration::from_secs(60);
const BACKLOG_WRITES: usize = 1000;

/// A server's history of writes. An offset counts writes, where Redis counts bytes.
pub(super) struct Stream {
    pub(super) id: u64,
    /// The history that this one continues, and up to which offset.
    pub(super) earlier: Option<(u64, u64)>,
    pub(super) offset: u64,
    pub(super) has_backlog: bool,
    backlog: VecDeque<Arc<[Change]>>,
}

impl Stream {
    pub(super) fn new(id: u64) -> Self {
        Self { id, earlier: None, offset: 0, has_backlog: false, backlog: VecDeque::new() }
    }

    pub(super) fn resume(&mut self, id: u64, offset: u64) {
        *self = Self { offset, has_backlog: true, ..Self::new(id) };
    }

    pub(super) fn fork(&mut self, id: u64) {
        (self.earlier, self.id) = (Some((self.id, self.offset)), id);
    }

    fn append(&mut self, write: Arc<[Change]>) {
        if self.backlog.len() == BACKLOG_WRITES {
            self.backlog.pop_front();
        }
        self.backlog.push_back(write);
        self.offset += 1;
    }

    /// The writes after `offset`, if the backlog still has them all.
    fn since(&self, offset: u64) -> Option<impl Iterator<Item = &Arc<[Change]>>> {
        let missing = self.offset.checked_sub(offset)? as usize;
        Some(self.backlog.range(self.backlog.len().checked_sub(missing)?..))
    }

    fn can_continue(&self, other: &Self) -> bool {
        let is_same_history = other.id == self.id
            || self.earlier.is_some_and(|(id, end)| id == other.id && other.offset <= end);
        self.has_backlog
            && other.has_backlog
            && is_same_history
            && self.since(other.offset).is_some()
    }
}

/// A primary's end of a replication link.
pub(super) struct Link {
    id: u64,
    /// `None` is a backup.
    pub(super) replica: Option<Host>,
    pub(super) is_online: bool,
    pub(super) acked: u64,
    pub(super) acked_at: Time,
    opened_at: Time,
    is_sending: bool,
    wants_ack: bool,
}

/// A replica's end.
pub(super) struct Uplink {
    id: u64,
    is_synced: bool,
    heard_at: Time,
}

impl Server {
    /// What `WAIT` counts: every direct link that is online, whoever lists it.
    pub(super) fn replicas_at(&self, offset: u64) -> usize {
        self.links.iter().filter(|link| link.is_online && link.acked >= offset).count()
    }

    pub fn is_synced(&self) -> bool {
        self.uplink.as_ref().is_some_and(|uplink| uplink.is_synced)
    }

    pub(super) fn has_ever_synced(&self) -> bool {
        self.stream.has_backlog
    }

    fn link(&mut self, id: u64) -> Option<&mut Link> {
        self.links.iter_mut().find(|link| link.id == id)
    }
}

impl World {
    /// Puts a server's latest writes into its stream.
    pub(super) fn propagate(&mut self, host: Host) {
        let (now, server) = (self.now, self.server(host));
        let changes = server.engine.take_changes();
        if changes.is_empty() || server.upstream.is_some() {
            return;
        }
        server.note_writes(&changes, now);
        if server.stream.has_backlog {
            server.stream.append(changes.into());
            self.feed_replicas(host);
        }
    }

    pub(super) fn ask_for_acks(&mut self, host: Host) {
        self.server(host).links.iter_mut().for_each(|link| link.wants_ack = true);
        self.feed_replicas(host);
    }

    fn feed_replicas(&mut self, host: Host) {
        let server = self.server(host);
        let (up_to, mut starting) = (server.stream.offset, Vec::new());
        for link in server.links.iter_mut().filter(|link| link.is_online && !link.is_sending) {
            link.is_sending = true;
            starting.extend(
                link.replica.map(|replica| (link.id, replica, std::mem::take(&mut link.wants_ack))),
            );
        }
        for (id, replica, wants_ack) in starting {
            let latency = self.latency(host, replica);
            self.after(latency, move |world| {
                world.receive_stream(host, replica, id, up_to, wants_ack)
            });
        }
    }

    fn receive_stream(&mut self, host: Host, replica: Host, id: u64, up_to: u64, wants_ack: bool) {
        let Some(link) = self.server(host).link(id) else { return };
        link.is_sending = false;
        let is_asked_again = link.wants_ack;
        let follower = &self.servers[&replica];
        let is_listening = follower.uplink.as_ref().is_some_and(|it| it.id == id && it.is_synced);
        if !(is_listening
            && self.is_up(host)
            && self.is_running(replica)
            && self.reaches(host, replica))
        {
            return;
        }
        let (offset, now) = (follower.stream.offset, self.now);
        let Some(writes) = self.servers[&host].stream.since(offset) else {
            return self.server(host).links.retain(|link| link.id != id);
        };
        let writes: Vec<_> = writes.take(up_to.saturating_sub(offset) as usize).cloned().collect();
        let follower = self.server(replica);
        for write in writes {
            write.iter().for_each(|change| follower.engine.apply(change));
            follower.note_writes(&write, now);
            follower.stream.append(write);
        }
        follower.uplink.iter_mut().for_each(|uplink| uplink.heard_at = now);
        self.feed_replicas(replica);
        if wants_ack {
            self.acknowledge(host, replica, id);
        }
        if is_asked_again || self.servers[&host].stream.offset > up_to {
            self.feed_replicas(host);
        }
    }

    fn acknowledge(&mut self, host: Host, replica: Host, id: u64) {
        let (offset, latency) = (self.servers[&replica].stream.offset, self.latency(replica, host));
        self.after(latency, move |world| {
            let (arrives, now) =
                (world.is_running(host) && world.reaches(replica, host), world.now);
            if let Some(link) = world.server(host).link(id).filter(|_| arrives) {
                (link.acked, link.acked_at) = (link.acked.max(offset), now);
                world.serve_waiting(host);
            }
        });
    }

    /// What a server does once a second, as a primary and as a replica.
    pub(super) fn tend_replication(&mut self, host: Host) {
        self.drop_closed_links(host);
        self.feed_replicas(host);
        let server = &self.servers[&host];
        let Some(upstream) = server.upstream.filter(|_| !server.is_loading) else { return };
        let Some(Uplink { id, is_synced, heard_at }) = server.uplink else {
            return self.connect_upstream(host, upstream);
        };
        let is_known = self.servers[&upstream].links.iter().any(|link| link.id == id);
        let is_closed =
            self.processes[upstream].state == State::Crashed || !is_known && self.is_up(upstream);
        if is_closed && self.reaches(upstream, host) || self.now - heard_at > TIMEOUT {
            self.server(host).uplink = None;
        } else if is_synced {
            self.acknowledge(upstream, host, id);
        }
    }

    fn drop_closed_links(&mut self, host: Host) {
        let mut links = std::mem::take(&mut self.server(host).links);
        links.retain(|link| {
            let Some(replica) = link.replica else { return true };
            let is_known =
                self.servers[&replica].uplink.as_ref().is_some_and(|it| it.id == link.id);
            let is_closed =
                self.processes[replica].state == State::Crashed || !is_known && self.is_up(replica);
            !(is_closed && self.reaches(replica, host)) && self.now - link.acked_at < TIMEOUT
        });
        self.server(host).links = links;
    }

    fn connect_upstream(&mut self, host: Host, upstream: Host) {
        let source = &self.servers[&upstream];
        if !self.can_talk(host, upstream) || source.upstream.is_some() && !source.is_synced() {
            return;
        }
        let is_partial = source.stream.can_continue(&self.servers[&host].stream);
        let (history, now) = (source.stream.id, self.now);
        let id = self.open_link(upstream, Some(host), is_partial);
        let server = self.server(host);
        server.uplink = Some(Uplink { id, is_synced: is_partial, heard_at: now });
        server.synced_from = if is_partial { Some(upstream) } else { server.synced_from };
        if !is_partial {
            let transfer = server.sync_times.0;
            self.after(transfer, move |world| world.load_copy(host, upstream, id));
        } else if server.stream.id != history {
            server.stream.fork(history);
            server.links.clear();
        }
    }

    fn open_link(&mut self, host: Host, replica: Option<Host>, is_partial: bool) -> u64 {
        let (id, now) = (self.fresh_number(), self.now);
        let server = self.server(host);
        if !server.stream.has_backlog {
            // A first sync gives the history a new id, and is no promotion.
            server.stream.resume(id, 0);
        }
        *if is_partial { &mut server.partial_syncs } else { &mut server.full_syncs } += 1;
        let (is_sending, wants_ack, is_online) = (false, false, is_partial);
        server.links.push(Link {
            id,
            replica,
            is_online,
            acked: 0,
            acked_at: now,
            opened_at: now,
            is_sending,
            wants_ack,
        });
        id
    }

    /// The replica answers `LOADING` meanwhile, and the primary shows it as online at offset 0.
    fn load_copy(&mut self, host: Host, upstream: Host, id: u64) {
        if self.servers[&host].uplink.as_ref().is_none_or(|uplink| uplink.id != id) {
            return;
        }
        let arrives = self.can_talk(host, upstream);
        let source = self.server(upstream);
        let Some(link) = source.link(id).filter(|_| arrives) else {
            return self.server(host).uplink = None;
        };
        link.is_online = true;
        let (copy, history, offset) =
            (source.engine.snapshot(), source.stream.id, source.stream.offset);
        let (run, server) = (self.processes[host].run, self.server(host));
        server.engine.restore(&Snapshot::default());
        (server.is_loading, server.links) = (true, Vec::new());
        let load = server.sync_times.1;
        self.after(load, move |world| {
            let now = world.now;
            if world.processes[host].run == run {
                let server = world.server(host);
                server.load(&copy, now);
                server.stream.resume(history, offset);
                (server.is_loading, server.synced_from) = (false, Some(upstream));
                server.save();
                if let Some(uplink) = server.uplink.as_mut().filter(|uplink| uplink.id == id) {
                    (uplink.is_synced, uplink.heard_at) = (true, now);
                }
            }
        });
    }

    /// `redis-cli --rdb`: a full sync to something that never acknowledges.
    pub fn back_up(&mut self, host: Host, duration: Duration) {
        let id = self.open_link(host, None, false);
        self.server(host).backups += 1;
        self.after(duration, move |world| world.server(host).links.retain(|link| link.id != id));
    }

    /// `CLIENT KILL` on the primary.
    pub fn kill_link(&mut self, host: Host, replica: Host) {
        self.server(host).links.retain(|link| link.replica != Some(replica));
    }

    /// How many writes a server's history has.
    pub fn offset_of(&self, host: Host) -> u64 {
        self.servers[&host].stream.offset
    }

    /// A replica with no link resumes from the backlog, of which only the part up to `offset` arrives
    /// for now.
    pub fn resume_up_to(&mut self, replica: Host, offset: u64) {
        let primary = self.servers[&replica].upstream.expect("it is a replica");
        self.connect_upstream(replica, primary);
        let uplink = self.servers[&replica].uplink.as_ref().filter(|it| it.is_synced);
        let id = uplink.expect("the backlog has all that it lacks").id;
        self.receive_stream(primary, replica, id, offset, false);
    }

    /// Ends a replica's link. With `forgets`, the next one needs a full sync.
    pub fn break_uplink(&mut self, host: Host, forgets: bool) {
        let id = self.fresh_number();
        let server = self.server(host);
        server.uplink = None;
        if forgets {
            server.stream = Stream::new(id);
        }
    }

    pub fn follow(&mut self, host: Host, upstream: Host) {
        let server = self.server(host);
        if server.upstream != Some(upstream) && host != upstream {
            (server.upstream, server.uplink, server.links) = (Some(upstream), None, Vec::new());
            server.engine.set_read_only(true);
            self.note(format!("server {host} follows server {upstream}"));
        }
    }

    pub fn can_be_promoted(&self, host: Host) -> bool {
        self.is_running(host) && !self.servers[&host].is_loading
    }

    /// `REPLICAOF NO ONE`, with whatever data the server has.
    pub fn promote(&mut self, host: Host) {
        let Some(old) = self.servers[&host].upstream else {
            // Sentinel can choose a deposed primary, which has none of its successor's writes.
            return self.data = Data::PartlyLost;
        };
        if !self.has_every_acknowledged_write(host, old) {
            self.data = Data::PartlyLost;
        }
        let id = self.fresh_number();
        let server = self.server(host);
        server.stream.fork(id);
        server.promotions += u64::from(server.cluster.is_none());
        (server.upstream, server.uplink, server.links) = (None, None, Vec::new());
        server.engine.set_read_only(false);
        server.engine.take_changes();
        self.recoveries.push(self.now);
        self.note(format!("server {host} is promoted"));
    }

    /// True if the old primary is dead, and this replica had been answering it until then.
    fn has_every_acknowledged_write(&self, host: Host, old: Host) -> bool {
        let (primary, stream) = (&self.servers[&old], &self.servers[&host].stream);
        let link = primary.links.iter().rfind(|link| link.replica == Some(host));
        let is_settled = link
            .is_some_and(|it| it.acked > 0 && it.acked_at - it.opened_at > Duration::from_secs(15));
        let is_current =
            stream.id == primary.stream.id && stream.offset + 1 >= primary.stream.offset;
        !self.is_up(old)
            && primary.upstream.is_none()
            && is_settled
            && is_current
            && self.network.impairments.is_empty()
    }
}
