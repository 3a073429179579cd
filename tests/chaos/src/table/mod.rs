//! What single events cost, on real servers with the default timeouts of dlock and Redis.
//!
//! Each [`Event`] happens once on each topology that it suits, to a deployment of its own with one
//! replica for each primary. The result is a Markdown table.

mod event;
mod measure;
mod operator;

use std::thread;
use std::time::Duration;

use anyhow::ensure;
use dlock_testkit::{ServerBuilder, Topology};

pub use self::event::Event;
use self::measure::{HOLDS, Measurement, measure};
use crate::network::Network;

/// Deployments mostly sleep. With less between them, two cores are still full, and that adds to pauses.
const BETWEEN_STARTS: Duration = Duration::from_secs(3);
/// A wait includes its own round trips and the probe's scheduling, which are no pause.
const TOLERANCE: Duration = Duration::from_millis(500);

/// Prints the table, and fails if a bound is broken.
pub fn run(
    events: &[Event],
    topologies: &[Topology],
    server: &ServerBuilder,
    network: Network,
) -> anyhow::Result<()> {
    let pairs = events.iter().flat_map(|&event| topologies.iter().map(move |&it| (event, it)));
    let rows: Vec<_> = pairs.filter(|(event, topology)| event.suits(*topology)).collect();
    ensure!(!rows.is_empty(), "none of these events happens on these topologies");
    println!(
        "| Event | Topology | Servers took | Pause beyond that | Bound | Holders lost, of {HOLDS} | Verdict |"
    );
    println!("|---|---|--:|--:|--:|--:|---|");
    let failures = thread::scope(|scope| {
        let start = |(place, &(event, topology)): (u32, &(Event, Topology))| {
            scope.spawn(move || {
                thread::sleep(BETWEEN_STARTS * place);
                measure(event, topology, server, network)
            })
        };
        let running: Vec<_> = (0..).zip(&rows).map(start).collect();
        let outcomes = running.into_iter().map(|row| row.join().expect("a row does not panic"));
        let verdicts = rows.iter().zip(outcomes).map(|(&(event, on), it)| print_row(event, on, it));
        verdicts.filter(|has_passed| !has_passed).count()
    });
    ensure!(failures == 0, "{failures} of {} rows failed", rows.len());
    Ok(())
}

/// Returns whether the row has passed.
fn print_row(event: Event, topology: Topology, outcome: anyhow::Result<Measurement>) -> bool {
    let name = match topology {
        Topology::Single => "one server",
        Topology::Replicated => "plain URL",
        Topology::Sentinel => "Sentinel",
        Topology::Cluster => "Cluster",
        Topology::Quorum => "quorum",
    };
    let (figures, verdict) = match outcome {
        Ok(it) => {
            let took = it.servers_took.map(|it| format!("{:.1} s", it.as_secs_f64()));
            let bound = event.longest_pause(topology).map(|it| format!("{} s", it.as_secs()));
            let (took, bound) = (took.unwrap_or_default(), bound.unwrap_or_default());
            let (pause, lost) = (it.pause.as_secs_f64(), it.holders_lost);
            (format!("{took} | {pause:.1} s | {bound} | {lost}"), judge(event, topology, &it))
        }
        Err(error) => ("| | |".into(), Err(format!("{error:#}"))),
    };
    let words = verdict.clone().unwrap_or_else(|failure| format!("**failed**: {failure}"));
    println!("| {event} | {name} | {figures} | {words} |");
    verdict.is_ok()
}

fn judge(event: Event, topology: Topology, measured: &Measurement) -> Result<String, String> {
    let limit = event.keeps_holders_for(topology);
    if measured.overlaps > 0 {
        Err(format!("{} locks had two holders", measured.overlaps))
    } else if event.longest_pause(topology).is_some_and(|it| measured.pause > it + TOLERANCE) {
        Err("the pause is too long".into())
    } else if measured.holders_lost == 0 {
        Ok("ok".into())
    } else if event == Event::PrimaryIsCutOff {
        Ok("ok: they stopped in time".into())
    } else if measured.servers_took.is_some_and(|took| took >= limit) {
        Ok(format!("too slow for holders: over {} s", limit.as_secs()))
    } else {
        Err("holders lost their locks".into())
    }
}
