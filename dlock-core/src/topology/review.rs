//! Draws the conclusions from an input: what each record should be, and what the machine is told.

use std::time::Duration;

use super::server::Server;
use super::{Output, Topology};
use crate::clock::Instant;
use crate::protocol::keys::Deployment;
use crate::protocol::term::TermId;
use crate::target::Address;

/// A Cluster node in good order is reviewed for a word that is this much newer, and for no less.
const WORD_STEP: Duration = Duration::from_millis(200);

/// What the records of other servers depend on: a record's term and revision, and when the server's
/// slots changed.
pub(super) type Summary = (Option<(TermId, u64)>, Instant);

impl Topology {
    /// One server's record can depend on another's, and on the arbiter. But in a Cluster each review
    /// looks at every node, so a heartbeat that changes nothing leaves most of the others alone.
    pub(super) fn review(&mut self, now: Instant, source: &Address) {
        let summarize =
            |it: &Server| (it.record().map(|it| (it.id, it.revision)), it.slots_changed_at);
        let summaries: Vec<Summary> = self.servers.values().map(summarize).collect();
        let is_quiet = self.deployment() == Deployment::Cluster && summaries == self.reviewed;
        let slots_changed_at = summaries.iter().map(|(_, at)| *at).max().unwrap_or_default();
        self.reviewed = summaries;

        let newest_word = self.cluster.newest_possible_word();
        let is_due = |(address, server): &(&Address, &Server)| {
            !is_quiet
                || *address == source
                || is_waiting(server)
                || server.times.word + WORD_STEP < newest_word
        };
        let due: Vec<_> = self.servers.iter().filter(is_due).map(|(it, _)| it.clone()).collect();
        due.iter().for_each(|address| self.review_server(now, address, slots_changed_at));
    }

    fn review_server(&mut self, now: Instant, address: &Address, slots_changed_at: Instant) {
        let (wanted, word) = (self.wanted_record(now, address, 0), self.word_for(address).half);
        let Some(server) = self.servers.get_mut(address) else { return };
        // A node that has gained slots waits to hear of this one.
        let is_awaited = slots_changed_at > server.times.contact;
        server.schedule.has_work =
            wanted.is_some() && wanted.as_ref() != server.record() || is_awaited;
        server.schedule.can_begin = server.term.is_none() && wanted.is_some();
        server.is_outdated =
            server.term.as_ref().is_some_and(|term| wanted.is_none_or(|it| it.head() != term.head));
        if server.term.is_some() {
            server.times.word = server.times.word.max(word);
        }
        let update = self.term_update(now, address);
        if let Some(server) = self.servers.get_mut(address).filter(|it| it.last_update != update) {
            server.last_update = update.clone();
            self.outputs.extend(update.map(Output::Term));
        }
    }
}

/// Whether any news of another node could help this one.
fn is_waiting(server: &Server) -> bool {
    server.is_outdated
        || server.record().is_none_or(|it| it.slots != server.slots)
        || server.schedule.word_wanted_after > server.times.word
}
