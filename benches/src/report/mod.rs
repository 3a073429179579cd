//! Puts the results together as a Markdown page with charts.

mod charts;
mod tables;
mod units;
mod verdicts;

use std::fs;

use anyhow::Result;
use itertools::Itertools;
use sysinfo::{CpuRefreshKind, RefreshKind, System};

use crate::bench::Options;
use crate::bench::contender::Contender;
use crate::bench::measure::LEAD_IN;
use crate::bench::results::StageResults;
use crate::bench::workload::Workload;
use crate::program::target_dir;
use crate::servers::server_version;

pub struct Report<'a> {
    pub options: &'a Options,
    /// At least one. The first is shown in detail.
    pub stages: &'a [StageResults],
    /// Each with the tool that it lacks.
    pub skipped: &'a [(Contender, &'static str)],
}

impl Report<'_> {
    /// Prints the page, and saves it with its charts.
    pub fn publish(&self) -> Result<()> {
        let mut blocks = vec![self.conditions()?];
        for (index, stage) in self.stages.iter().enumerate() {
            blocks.push(format!("## {}", stage.setting));
            blocks.extend(self.stage(stage, index == 0));
        }
        for stage in self.stages {
            let verdicts = verdicts::judge(stage);
            if !verdicts.is_empty() {
                blocks.push(format!("## Targets ({})", stage.setting));
                blocks.push(tables::verdicts(&verdicts));
            }
        }
        blocks.extend(self.absences());
        println!("\n{}", blocks.join("\n\n"));

        let folder = self.options.output.clone().unwrap_or_else(|| target_dir().join("bench"));
        fs::create_dir_all(&folder)?;
        let charts = charts::draw(self.stages, &folder)?;
        blocks.extend(charts.iter().map(|(title, file)| format!("![{title}]({file})")));
        fs::write(folder.join("report.md"), blocks.join("\n\n") + "\n")?;
        eprintln!("\nThe report and its charts are in {}", folder.display());
        Ok(())
    }

    fn conditions(&self) -> Result<String> {
        let cpus = RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing());
        let system = System::new_with_specifics(cpus);
        let processor = system.cpus().first().map_or("", |cpu| cpu.brand().trim());
        let os = System::long_os_version().unwrap_or_default();
        let build = if cfg!(debug_assertions) {
            " **A debug build: the timings mean nothing.**"
        } else {
            ""
        };
        let arguments = std::env::args().skip(1).join(" ");
        Ok(format!(
            "`cargo xtask {arguments}` on {} cores of {processor}, {os}, {}.{build}\n\
             Each run lasts {:?} after a lead-in of {LEAD_IN:?}. Figures are medians of the repeats.\n\
             Spread is half the range of cycles/s. Server CPU and commands are for one cycle.\n\
             An eager peer tries again every {} ms.",
            system.cpus().len(),
            server_version()?,
            self.options.duration,
            self.options.eager_retry_ms,
        ))
    }

    /// A table for each workload if `in_detail`, else one for them all.
    fn stage(&self, stage: &StageResults, in_detail: bool) -> Vec<String> {
        let sizes = &self.options.sizes;
        let mut blocks = Vec::new();
        if in_detail {
            for workload in stage.series.iter().map(|series| series.workload).unique() {
                let (clients, tasks) = workload.size(sizes);
                blocks.push(format!("### {workload} (clients x tasks: {clients} x {tasks})"));
                blocks.push(tables::cycles(stage, &stage.on(workload).collect_vec(), false));
            }
        } else if !stage.series.is_empty() {
            blocks.push(tables::cycles(stage, &stage.series.iter().collect_vec(), true));
        }
        if !stage.holds.is_empty() {
            let (locks, lease) = (units::count(sizes.locks.get()), sizes.lease);
            blocks.push(format!("### {} ({locks} locks, a lease of {lease:?})", Workload::Hold));
            blocks.push(tables::holds(stage));
        }
        if !stage.scalings.is_empty() {
            blocks.push(format!("### {} (time in scripts for one operation)", Workload::Scaling));
            blocks.push(tables::scalings(stage, sizes));
        }
        blocks
    }

    fn absences(&self) -> Option<String> {
        let skipped = (self.skipped.iter())
            .map(|(contender, tool)| format!("- Skipped {contender}: `{tool}` is not on PATH"));
        let failed = self.stages.iter().flat_map(|stage| {
            stage.failures.iter().map(|failure| {
                let (contender, workload) = (failure.contender, failure.workload);
                format!(
                    "- **Failed**: {contender} on {workload} ({}): {:#}",
                    stage.setting, failure.error
                )
            })
        });
        let lines = skipped.chain(failed).join("\n");
        (!lines.is_empty()).then(|| format!("## Runs with no result\n\n{lines}"))
    }
}
