//! `dlock doctor`

mod exercise;
mod finding;
mod servers;

use std::time::{Duration, SystemTime};

use dlock::{Builder, Client, Error};

use self::finding::{Finding, Level};
use crate::connection::Connection;
use crate::{duration, exit, text};

#[derive(clap::Args)]
pub struct Doctor {
    /// The lease that your clients use, to compare with the time that a failover takes
    #[arg(long, value_name = "DURATION", value_parser = duration::parse, default_value = "30s")]
    lease: Duration,
}

pub async fn execute(Doctor { lease }: Doctor, connection: &Connection) -> anyhow::Result<u8> {
    let (locks, lenient, refusal) = connect_anyhow(connection).await?;
    let asked_at = SystemTime::now();
    let reports = locks.servers().await;
    let context = servers::Context {
        connection,
        lease,
        is_quorum: locks.is_quorum(),
        asked: asked_at..SystemTime::now(),
    };
    let mut sections: Vec<_> = reports
        .iter()
        .map(|report| (report.address.as_str(), servers::examine(report, &context)))
        .collect();

    let round_trips = reports.iter().filter_map(|it| Some(it.timing.as_ref().ok()?.0));
    let round_trip = round_trips.max().unwrap_or_default();
    let mut locking = Vec::from_iter(refusal.map(|refusal| {
        Finding::fail("connect", "dlock's clients refuse this deployment").fix(refusal)
    }));
    locking.extend(exercise::run(&locks, &lenient.connect().await?, round_trip).await);
    sections.push(("locking", locking));

    let levels = sections.iter().flat_map(|(_, findings)| findings).map(|it| it.level);
    let (verdict, code) = match levels.max() {
        Some(Level::Fail) => ("Not safe for locks.", exit::UNSAFE),
        Some(Level::Warn) => ("Safe for locks, with warnings.", exit::SUCCESS),
        _ => ("Safe for locks.", exit::SUCCESS),
    };
    text::print(|output| {
        for (title, findings) in &sections {
            writeln!(output, "{}", text::escape(title))?;
            findings.iter().try_for_each(|finding| writeln!(output, "{finding}"))?;
        }
        writeln!(output, "{verdict}")
    })?;
    Ok(code)
}

/// Vouches for as much as it takes to get a client. Also gives the builder that did it, and the
/// reason for which the user's own were refused.
async fn connect_anyhow(
    connection: &Connection,
) -> anyhow::Result<(Client, Builder, Option<String>)> {
    let mut concessions = [Builder::accept_eviction, |it: Builder| it.replicas(0)].into_iter();
    let (mut builder, mut refusal) = (connection.builder()?, None);
    loop {
        let cause = match builder.clone().connect().await {
            Err(Error::UnsafeServer(cause)) => cause.to_string(),
            connected => return Ok((connected?, builder, refusal)),
        };
        let Some(concede) = concessions.next() else {
            return Err(Error::UnsafeServer(cause.into()).into());
        };
        builder = concede(builder);
        refusal.get_or_insert(cause);
    }
}
