//! A light client in a process of its own. It takes a fresh name a few times a second, keeps some
//! locks for as long as it can, and reports both.

use std::time::Duration;

use dlock::{Client, Guard};
use dlock_testkit::Worker;
use dlock_workload::clock::Time;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use crate::clock::now;
use crate::stage::Stage;
use crate::worker::builder_for;

/// Tells a process of this program to be a probe, and holds its [`Orders`] as JSON.
pub const ORDERS_VARIABLE: &str = "DLOCK_CHAOS_PROBE";
const REST: Duration = Duration::from_millis(250);

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Orders {
    pub urls: Vec<String>,
    /// The hash tags that its names take in turn.
    pub tags: Vec<String>,
    /// How many locks it keeps. All probes want the same ones.
    pub holds: usize,
    /// In place of dlock's defaults.
    pub lease_and_horizon: Option<(Duration, Duration)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Report {
    /// A fresh name was granted.
    Granted {
        asked: Time,
        at: Time,
    },
    Took {
        hold: usize,
        at: Time,
    },
    Lost {
        hold: usize,
        at: Time,
    },
    /// An error that is not transient.
    Failed(String),
}

/// The handle to the process, which ends when this is dropped.
pub struct Probe {
    process: Worker,
    reports: Vec<Report>,
}

impl Probe {
    pub fn start(stage: &Stage, seat: usize, orders: Orders) -> anyhow::Result<Self> {
        let orders = serde_json::to_string(&Orders { urls: stage.urls_for(seat), ..orders })?;
        let process = Worker::spawn(stage.command_for(seat)?.env(ORDERS_VARIABLE, orders))?;
        Ok(Self { process, reports: Vec::new() })
    }

    /// All that it has reported so far.
    pub fn reports(&mut self) -> &[Report] {
        while let Ok(line) = self.process.read_line(Duration::ZERO) {
            self.reports.push(serde_json::from_str(&line).unwrap_or(Report::Failed(line)));
        }
        &self.reports
    }

    pub fn was_granted_since(&mut self, time: Time) -> bool {
        let is_later = |it: &Report| matches!(it, Report::Granted { asked, .. } if *asked >= time);
        self.reports().iter().rev().any(is_later)
    }
}

/// Works until it is killed.
pub fn run(orders: Orders) -> anyhow::Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let mut builder = builder_for(&orders.urls);
        if let Some((lease, horizon)) = orders.lease_and_horizon {
            builder = builder.lease(lease).horizon(horizon);
        }
        let mut asked = now();
        let client = persist(|| builder.clone().connect()).await;
        let tags = || orders.tags.iter().cycle().enumerate();
        for (hold, tag) in tags().take(orders.holds) {
            tokio::spawn(keep(client.clone(), format!("{{{tag}}}:kept:{hold}"), hold));
        }
        for (round, tag) in tags() {
            let name = format!("{{{tag}}}:fresh:{}:{round}", std::process::id());
            let guard = lock(&client, &name).await;
            report(&Report::Granted { asked, at: now() });
            drop(guard);
            sleep(REST).await;
            asked = now();
        }
        Ok(())
    })
}

async fn keep(client: Client, name: String, hold: usize) {
    loop {
        let guard = lock(&client, &name).await;
        report(&Report::Took { hold, at: now() });
        guard.lost().await;
        report(&Report::Lost { hold, at: now() });
    }
}

async fn lock(client: &Client, name: &str) -> Guard {
    let mutex = client.mutex(name);
    persist(|| mutex.lock()).await
}

async fn persist<T, F: Future<Output = dlock::Result<T>>>(attempt: impl Fn() -> F) -> T {
    loop {
        match attempt().await {
            Ok(value) => return value,
            Err(error) if error.is_transient() => {}
            Err(error) => report(&Report::Failed(error.to_string())),
        }
        sleep(REST / 5).await;
    }
}

fn report(report: &Report) {
    println!("{}", serde_json::to_string(report).expect("a report can be encoded"));
}
