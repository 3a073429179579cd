//! Tells the story of a failing seed in few lines.

use std::fmt::{self, Write};
use std::time::{Duration, Instant};

use dlock_workload::check::{Hold, Violation};
use dlock_workload::clock::Time;

use crate::plan::Plan;
use crate::trial::{Problem, Trial};

const MOST_LINES: usize = 40;
/// A storm of a thousand strikes would take many minutes to shorten all the way.
const SHORTEN_FOR: Duration = Duration::from_secs(60);

/// Leaves out strikes that the problem does not need, and gives the timeline of the rest.
/// `None` if the plan has no problem of this kind.
pub fn explain(plan: &Plan, kind: &str) -> Option<String> {
    let reproduce = |plan: &Plan| {
        let trial = Trial::run(plan);
        Some((trial.problems.iter().find(|it| it.kind() == kind)?.clone(), trial.notes))
    };
    let (mut shortest, (mut problem, mut notes)) = (plan.clone(), reproduce(plan)?);
    // Many at a time save runs. The last pass takes what only a strike that has gone needed.
    let started = Instant::now();
    for length in [128, 16, 4, 1, 1] {
        let places = (0..shortest.strikes.len()).step_by(length).rev();
        for at in places.take_while(|_| started.elapsed() < SHORTEN_FOR) {
            let mut shorter = shortest.clone();
            shorter.strikes.drain(at..shortest.strikes.len().min(at + length));
            if let Some(outcome) = reproduce(&shorter) {
                (shortest, (problem, notes)) = (shorter, outcome);
            }
        }
    }

    notes.extend(holds_in(&problem).into_iter().flat_map(|hold| {
        let Hold { seat, lock, token, .. } = hold;
        [
            (hold.start, format!("worker {seat} holds {lock} with token {token}")),
            (hold.end, format!("worker {seat} stops trusting it")),
        ]
    }));
    notes.sort_by_key(|(at, _)| *at);
    let is_early = |(at, what): &&(Time, String)| {
        problem.time().is_none_or(|time| *at <= time) || what.starts_with("worker")
    };
    let lines: Vec<_> = notes.iter().filter(is_early).collect();
    let (needed, all) = (shortest.strikes.len(), plan.strikes.len());
    let mut story = format!("{plan}\n  {needed} of its {all} events are enough:\n");
    for (at, what) in &lines[lines.len().saturating_sub(MOST_LINES)..] {
        let _ = writeln!(story, "{:>11.3?}  {what}", *at - Time(0));
    }
    let time = problem.describe_time();
    let _ = write!(
        story,
        "{time:>11}  {problem}\nReplay it with: cargo xtask simulate --seed {}",
        plan.seed
    );
    Some(story)
}

fn holds_in(problem: &Problem) -> Vec<Hold> {
    match *problem {
        Problem::Violation(
            Violation::Overlap { holder: a, intruder: b }
            | Violation::TokenOutOfOrder { earlier: a, later: b },
        ) => vec![a, b],
        Problem::Violation(Violation::CutShort(hold)) => vec![hold],
        _ => Vec::new(),
    }
}

impl Problem {
    /// When it happened, in the run's own time.
    pub fn describe_time(&self) -> String {
        self.time().map_or("at the end".into(), |at| format!("{:.3?}", at - Time(0)))
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Violation(violation) => violation.fmt(f),
            Self::Outage { event, pause, .. } => {
                write!(f, "{event:?} paused locks for {pause:.1?}")
            }
            Self::HolderLost { event, .. } => write!(f, "{event:?} cost a live holder its lock"),
            Self::Livelock(_) => f.write_str("a client's tasks kept each other busy for ever"),
            Self::NeverFinished => {
                f.write_str("a worker never connected after the faults had stopped")
            }
        }
    }
}
