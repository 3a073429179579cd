//! This dlock and the previous release on the same servers, as during a rolling upgrade.

mod build;
mod checks;
pub mod client;

use std::env;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use dlock_testkit::{Deployment, Options, Topology};

use self::checks::{Side, checks_on};

const TOPOLOGIES: [Topology; 4] =
    [Topology::Single, Topology::Replicated, Topology::Cluster, Topology::Quorum];

/// Runs each check both ways round.
pub fn run(filter: &str, report: &mut impl FnMut(&str, Result<String>)) -> Result<()> {
    let chosen = |topology| checks_on(topology).filter(|(title, _)| title.contains(filter));
    if chosen(Topology::Single).next().is_none() {
        return Ok(());
    }
    let previous = build::previous_client()?;
    for topology in TOPOLOGIES {
        println!("dlock 0.1.0, {topology}");
        let never_fails_over = Options::default().failure_timeout(Duration::from_secs(60));
        let deployment = Deployment::start_with(topology, &never_fails_over)?;
        // Old clients know no pause, so after a failover they must find every hold on the replica.
        let has_replicas = matches!(topology, Topology::Replicated | Topology::Cluster);
        let replicas = if has_replicas { "1" } else { "any" };
        let (mut old, mut new) = (Command::new(&previous), Command::new(env::current_exe()?));
        old.arg("any").args(deployment.urls());
        new.args(["client", replicas]).args(deployment.urls());

        for (number, (title, check)) in chosen(topology).enumerate() {
            let (old, new) = (Side::start("old", &mut old)?, Side::start("new", &mut new)?);
            let outcome = check(&old, &new, &format!("{number}-old-first"))
                .and_then(|()| check(&new, &old, &format!("{number}-new-first")));
            report(title, outcome.map(|()| "both ways".into()));
        }
    }
    Ok(())
}
