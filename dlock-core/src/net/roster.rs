//! Which servers of a quorum may vote.
//!
//! A server that has restarted may have forgotten a hold, so it does not vote until the longest
//! lease has passed. Only the servers of a new deployment, its founders, vote at once. Every
//! server stores the founders and the longest lease, so that any survivor can tell.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashSet;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use parking_lot::Mutex;

use super::info::Incarnation;
use super::tally::majority_of;
use super::{Call, Context, Node};
use crate::backend::Value;
use crate::clock::{Instant, drift_allowance};
use crate::machine::Lane;
use crate::protocol::batch::millis;
use crate::protocol::script;
use crate::runtime::until;
use crate::{Error, Result};

/// How long the slower servers get once a majority has answered.
pub(super) const STRAGGLER_GRACE: Duration = Duration::from_millis(50);

#[derive(Default)]
struct Knowledge {
    founders: String,
    longest_lease: Duration,
    /// The runs for which the roster was read and written again.
    surveyed: HashSet<u64>,
}

#[derive(Default)]
pub(super) struct Roster {
    knowledge: Mutex<Knowledge>,
    /// One for each lane, so that a blocked foreground cannot hold up the watchdog.
    survey_turns: [futures::lock::Mutex<()>; 2],
}

impl Roster {
    pub(super) fn has_surveyed(&self, run: Incarnation) -> bool {
        self.knowledge.lock().surveyed.contains(&run.id)
    }

    /// How long after `time` this run must still wait before it votes.
    pub(super) fn quarantine(&self, run: Incarnation, time: Instant) -> Duration {
        let knowledge = self.knowledge.lock();
        let wait = knowledge.longest_lease + drift_allowance(knowledge.longest_lease);
        let left = wait.saturating_sub(run.uptime_at(time));
        let is_founder = || knowledge.founders.split(' ').any(|id| id.parse() == Ok(run.id));
        if left.is_zero() || is_founder() { Duration::ZERO } else { left }
    }

    /// Reads the roster from the members and writes it back to them, unless that was done since
    /// `newcomer` started. Fails without a majority.
    pub(super) async fn survey(
        &self,
        context: &Context,
        members: &[Arc<Node>],
        lane: Lane,
        newcomer: Option<Incarnation>,
    ) -> Result<()> {
        let _turn = self.survey_turns[lane as usize].lock().await;
        if newcomer.is_some_and(|run| self.has_surveyed(run)) {
            return Ok(());
        }
        let found = exchange(context, members, lane, Duration::ZERO, "").await?;
        let runs: Vec<_> = found.iter().map(|entry| entry.run).collect();
        let (longest, founders) = {
            let mut knowledge = self.knowledge.lock();
            let is_unmarked = found.iter().all(|entry| entry.longest_lease.is_zero());
            if is_unmarked && found.len() == members.len() && knowledge.surveyed.is_empty() {
                knowledge.founders = runs.iter().map(u64::to_string).collect::<Vec<_>>().join(" ");
            }
            for entry in found {
                knowledge.longest_lease = knowledge.longest_lease.max(entry.longest_lease);
                if !entry.founders.is_empty() {
                    knowledge.founders = entry.founders;
                }
            }
            knowledge.longest_lease = knowledge.longest_lease.max(context.settings.lease);
            (knowledge.longest_lease, knowledge.founders.clone())
        };
        exchange(context, members, lane, longest, &founders).await?;
        self.knowledge.lock().surveyed.extend(runs.into_iter().chain(newcomer.map(|run| run.id)));
        Ok(())
    }
}

/// One server's copy of the roster.
struct Entry {
    run: u64,
    longest_lease: Duration,
    founders: String,
}

async fn exchange(
    context: &Context,
    members: &[Arc<Node>],
    lane: Lane,
    longest_lease: Duration,
    founders: &str,
) -> Result<Vec<Entry>> {
    let command = script::ROSTER.call(1, 0).arg(context.keyspace.roster());
    let command = command.number(millis(longest_lease)).arg(founders);
    let call = Call { command, script: Some(script::ROSTER.clone()), slot: 0, writes: false };
    let ask = |member: &Arc<Node>| {
        let (member, reply) = (member.clone(), member.call(lane, call.clone()));
        async move { read_entry(&member, &reply.await?) }
    };
    let mut replies: FuturesUnordered<_> = members.iter().map(ask).collect();
    let (mut found, mut error) = (Vec::<Entry>::new(), None);
    let majority = majority_of(members.len());
    loop {
        // Only an answer from every server can show that the deployment is new.
        let is_enough =
            found.len() >= majority && found.iter().any(|entry| !entry.longest_lease.is_zero());
        let reply = if is_enough {
            until(context.runtime(lane).sleep(STRAGGLER_GRACE), replies.next()).await.flatten()
        } else {
            replies.next().await
        };
        match reply {
            Some(Ok(entry)) if found.iter().any(|other| other.run == entry.run) => {
                return Err(Error::bad_input("two of the quorum's URLs lead to the same server"));
            }
            Some(Ok(entry)) => found.push(entry),
            Some(Err(cause)) if cause.is_transient() => error = Some(cause),
            Some(Err(cause)) => return Err(cause),
            None => {
                return error.filter(|_| found.len() < majority).map_or(Ok(found), Err);
            }
        }
    }
}

fn read_entry(member: &Node, reply: &Value) -> Result<Entry> {
    let address = member.address();
    let info = member.info();
    if info.as_ref().is_some_and(|info| info.is_cluster) {
        return Err(Error::BadInput(format!(
            "{address} is a Cluster node, so it cannot be in a quorum"
        )));
    }
    let run = info.and_then(|info| info.incarnation).ok_or_else(|| {
        Error::UnsafeServer(format!(
            "{address} refuses INFO, which a quorum needs to notice a restart"
        ))
    })?;
    member.health.outlook(member.now()).objection.map_or(Ok(()), Err)?;
    let read = || {
        let [longest, founders] = reply.as_array()? else { return None };
        let longest_lease = Duration::from_millis(longest.as_count()?);
        Some(Entry { run: run.id, longest_lease, founders: founders.as_str()?.into() })
    };
    read().ok_or_else(|| Error::unexpected_reply("the roster script"))
}
