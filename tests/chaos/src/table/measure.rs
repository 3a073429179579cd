//! One event on one topology, as its clients see it.

use std::collections::BTreeSet;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, bail};
use dlock_testkit::{Options, ServerBuilder, Topology, wait_until};
use dlock_workload::clock::Time;

use super::Event;
use super::operator::{Operator, Timing};
use crate::clock::now;
use crate::network::Network;
use crate::probe::{Orders, Probe, Report};
use crate::stage::Stage;

pub const HOLDS: usize = 100;
/// The seat of the client that has the holds.
pub const HOLDER: usize = 0;
/// The seat of one that waits for them, on the other side of a partition.
pub const RIVAL: usize = 1;
const TAGS: usize = 20;
/// Only holds that are more than a moment old are promised to last.
const WARM_UP: Duration = Duration::from_secs(5);
/// Longer than the default lease, so that a hold which is no longer renewed shows as lost.
const AFTERMATH: Duration = Duration::from_secs(35);
const PATIENCE: Duration = Duration::from_secs(90);

pub struct Measurement {
    pub servers_took: Option<Duration>,
    /// The longest wait for a fresh name, not counting the time that the servers took.
    pub pause: Duration,
    pub holders_lost: usize,
    /// How many locks the rival got before the holder had stopped trusting them.
    pub overlaps: usize,
}

pub fn measure(
    event: Event,
    topology: Topology,
    server: &ServerBuilder,
    network: Network,
) -> anyhow::Result<Measurement> {
    // The testkit's servers sync at once, which Redis does not.
    let server = server.clone().config("repl-diskless-sync-delay", 5);
    let options = Options::default().stock_timeouts();
    let stage = Stage::start(topology, options, server.clone(), Some(network))?;
    let tags = tags_of_one_shard(&stage)?;
    let mut operator = Operator::new(&stage, stage.shard_of(&tags[0])?, &server);
    let orders = Orders { tags, holds: HOLDS, ..Orders::default() };
    let start = |seat| Probe::start(&stage, seat, orders.clone());

    let early = (event == Event::FirstLock).then(|| operator.bring_about(event)).transpose()?;
    let mut holder = start(HOLDER)?;
    wait_for_holds(&mut holder)?;
    let mut rival = (event == Event::PrimaryIsCutOff).then(|| start(RIVAL)).transpose()?;
    sleep(WARM_UP);
    let timing = early.map_or_else(|| operator.bring_about(event), Ok)?;
    sleep(AFTERMATH);
    rival.as_mut().map(wait_for_holds).transpose()?;
    let (end, asker) = (now(), rival.as_mut().unwrap_or(&mut holder));
    wait_until("new locks to be granted", PATIENCE, || Ok(asker.was_granted_since(end)))?;

    let pause = longest_wait(asker.reports(), timing);
    let (held, taken) = (holder.reports(), rival.as_mut().map_or(&[][..], Probe::reports));
    if let Some(Report::Failed(cause)) =
        held.iter().chain(taken).find(|it| matches!(it, Report::Failed(_)))
    {
        bail!("a client failed: {cause}");
    }
    let lost: BTreeSet<_> =
        losses(held).filter(|(_, at)| *at >= timing.began).map(|it| it.0).collect();
    Ok(Measurement {
        servers_took: timing.recovered.map(|recovered| recovered - timing.began),
        pause,
        holders_lost: lost.len(),
        overlaps: overlaps(held, taken),
    })
}

/// In a Cluster, every lock is on the shard that the event strikes.
fn tags_of_one_shard(stage: &Stage) -> anyhow::Result<Vec<String>> {
    let target = stage.shard_of("0")?.primary;
    let is_on_target = |tag: &String| stage.shard_of(tag).is_ok_and(|it| it.primary == target);
    let tags: Vec<_> =
        (0..TAGS * 10).map(|it| it.to_string()).filter(is_on_target).take(TAGS).collect();
    Some(tags).filter(|tags| !tags.is_empty()).context("no name is on the shard")
}

fn wait_for_holds(probe: &mut Probe) -> dlock_testkit::Result<()> {
    wait_until("the holds to be taken", PATIENCE, || Ok(takings(probe.reports()).count() >= HOLDS))
}

fn longest_wait(reports: &[Report], timing: Timing) -> Duration {
    let from = timing.recovered.unwrap_or(timing.began);
    let wait = |report: &Report| match *report {
        Report::Granted { asked, at } => at - asked.max(from),
        _ => Duration::ZERO,
    };
    reports.iter().map(wait).max().unwrap_or_default()
}

/// The rival never lets go, so the holder must have lost each lock before, and not got it again.
fn overlaps(held: &[Report], taken: &[Report]) -> usize {
    let is_free = |(hold, at): &(usize, Time)| {
        let lost = losses(held).filter(|loss| loss.0 == *hold && loss.1 <= *at).count();
        lost == takings(held).filter(|taking| taking.0 == *hold).count()
    };
    takings(taken).filter(|taking| !is_free(taking)).count()
}

fn takings(reports: &[Report]) -> impl Iterator<Item = (usize, Time)> {
    reports
        .iter()
        .filter_map(|it| if let Report::Took { hold, at } = *it { Some((hold, at)) } else { None })
}

fn losses(reports: &[Report]) -> impl Iterator<Item = (usize, Time)> {
    reports
        .iter()
        .filter_map(|it| if let Report::Lost { hold, at } = *it { Some((hold, at)) } else { None })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lock_taken_before_its_holder_stopped_is_an_overlap() {
        let held = [Report::Took { hold: 7, at: Time(1) }, Report::Lost { hold: 7, at: Time(5) }];
        assert_eq!(overlaps(&held, &[Report::Took { hold: 7, at: Time(4) }]), 1);
        assert_eq!(overlaps(&held, &[Report::Took { hold: 7, at: Time(6) }]), 0);
        assert_eq!(overlaps(&held[..1], &[Report::Took { hold: 7, at: Time(6) }]), 1);
    }

    #[test]
    fn a_pause_counts_from_when_the_servers_recovered() {
        let reports = [Report::Granted { asked: Time(10), at: Time(100) }];
        let timing = Timing { began: Time(5), recovered: Some(Time(70)) };
        assert_eq!(longest_wait(&reports, timing), Time(100) - Time(70));
    }
}
