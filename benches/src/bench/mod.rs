//! `cargo xtask bench`: runs the plan, with the contenders taking turns.

pub(crate) mod contender;
pub(crate) mod measure;
pub(crate) mod options;
mod plan;
pub(crate) mod results;
mod workers;
pub(crate) mod workload;

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use itertools::Itertools;

use self::contender::{Contender, Host, Role};
use self::measure::Bench;
pub use self::options::Options;
pub(crate) use self::plan::Setting;
use self::plan::Stage;
use self::results::{FEW, Failure, Scaling, StageResults};
use self::workers::Workers;
use self::workload::Workload;
use crate::protocol::Primitive;
use crate::report::Report;
use crate::servers::Servers;

/// A new JVM runs its workloads this many times as long as a measured run, in all, unmeasured.
const JVM_WARM_UP_RUNS: u32 = 30;
const LONGEST_JVM_WARM_UP: Duration = Duration::from_secs(30);

/// Fails if a run of dlock failed. A missed target or a peer's failure is only reported.
pub fn run(options: &Options) -> Result<()> {
    let mut stages = plan::stages(options);
    let skipped = skip_unbuildable(&mut stages);
    stages.retain(|stage| !stage.entries.is_empty());
    for (contender, tool) in &skipped {
        eprintln!("Skipping {contender}: `{tool}` is not on PATH");
    }
    ensure!(
        !stages.is_empty(),
        "no selected contender can run a selected workload in that setting"
    );

    let hosts = contenders(&stages).map(Contender::host).collect_vec();
    let workers = Workers::build(&hosts, &options.wrap)?;
    let results: Vec<_> =
        stages.iter().map(|stage| run_stage(stage, options, &workers)).try_collect()?;
    Report { options, stages: &results, skipped: &skipped }.publish()?;

    let mut failures = results.iter().flat_map(|stage| &stage.failures);
    ensure!(
        failures.all(|failure| failure.contender.role() != Role::Dlock),
        "a run of dlock failed"
    );
    Ok(())
}

fn contenders(stages: &[Stage]) -> impl Iterator<Item = Contender> {
    stages.iter().flat_map(|stage| &stage.entries).map(|&(_, contender)| contender).unique()
}

/// Returns each contender that was taken out, with the tool that it lacks.
fn skip_unbuildable(stages: &mut [Stage]) -> Vec<(Contender, &'static str)> {
    let skipped = contenders(stages)
        .filter_map(|contender| Some((contender, contender.host().missing_tool()?)))
        .collect_vec();
    for stage in stages {
        stage.entries.retain(|(_, entrant)| skipped.iter().all(|(out, _)| out != entrant));
    }
    skipped
}

fn run_stage(stage: &Stage, options: &Options, workers: &Workers) -> Result<StageResults> {
    let setting = stage.setting;
    eprintln!("{setting}");
    let servers = Servers::start(setting.topology, setting.latency)?;
    if setting.policy == plan::Policy::VolatileLru {
        servers.allow_eviction()?;
    }
    let bench = Bench { options, workers, setting, servers, names_used: Cell::default() };
    let mut results = StageResults::new(setting);

    let (cycling, once): (Vec<_>, Vec<_>) =
        stage.entries.iter().copied().partition(|(workload, _)| workload.cycles());
    if !workers.has_warm_jvm() {
        warm_up_jvm(&bench, &cycling);
    }
    let rounds = (0..stage.repeats).flat_map(|_| &cycling);
    for &(workload, contender) in rounds.chain(&once) {
        if let Err(error) = run_entry(&bench, workload, contender, &mut results) {
            record_failure(Failure { workload, contender, error }, &mut results);
        }
    }
    Ok(results)
}

fn record_failure(failure: Failure, results: &mut StageResults) {
    eprintln!("  {:<13}{:<21}FAILED: {:#}", failure.workload, failure.contender, failure.error);
    results.failures.push(failure);
}

fn warm_up_jvm(bench: &Bench, entries: &[(Workload, Contender)]) {
    let entries =
        entries.iter().filter(|(_, contender)| contender.host() == Host::Java).collect_vec();
    let total = (bench.options.duration * JVM_WARM_UP_RUNS).min(LONGEST_JVM_WARM_UP);
    for &&(workload, contender) in &entries {
        eprintln!("  {workload:<13}{contender:<21}warming up");
        // Whatever fails here fails again in a measured run, and is reported then.
        let _ = bench.cycles(workload, contender, total.div_f64(entries.len() as f64));
    }
}

fn run_entry(
    bench: &Bench,
    workload: Workload,
    contender: Contender,
    results: &mut StageResults,
) -> Result<()> {
    let options = bench.options;
    let progress = |figure: String| eprintln!("  {workload:<13}{contender:<21}{figure}");
    match workload {
        Workload::Hold => {
            let sample = bench.hold(contender)?;
            progress(format!("{} lost", sample.lost));
            results.holds.push((contender, sample));
        }
        Workload::Scaling => {
            for primitive in
                plan::or_default(&options.selection.primitives, Primitive::value_variants())
            {
                let among = |crowd| {
                    let sample = bench.scaling(contender, primitive, crowd);
                    sample.with_context(|| format!("{primitive} among {crowd}"))
                };
                let both = among(FEW).and_then(|few| Ok((few, among(options.sizes.crowd.get())?)));
                let (few, many) = match both {
                    Ok(samples) => samples,
                    Err(error) => {
                        record_failure(Failure { workload, contender, error }, results);
                        continue;
                    }
                };
                let scaling = Scaling { contender, primitive, few, many };
                progress(format!("{primitive}: {:.2}x", scaling.growth()));
                results.scalings.push(scaling);
            }
        }
        _ => {
            let sample = bench.cycles(workload, contender, options.duration)?;
            progress(format!("{:.0} cycles/s", sample.summary.cycles_per_second));
            results.add(workload, contender, sample);
        }
    }
    Ok(())
}
