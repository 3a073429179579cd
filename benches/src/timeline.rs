//! Checks and figures from a worker's record of a run.

use std::ops::Range;
use std::time::Duration;

use crate::protocol::{Cycle, Naming, Primitive, Stamps};

/// Stands for the entry and the exit of a task that was still waiting at the end.
const NEVER: u64 = u64::MAX;

#[derive(Debug)]
struct Turn {
    task: usize,
    number: usize,
    asked: u64,
    entered: u64,
    left: u64,
    /// When the same task asked for the turn before this one.
    asked_before: Option<u64>,
}

pub struct Timeline {
    /// In order of entry.
    turns: Vec<Turn>,
    tasks: usize,
}

/// What happened in one stretch of a run.
#[derive(Debug, Clone)]
pub struct Summary {
    pub cycles_per_second: f64,
    pub median_wait: Duration,
    pub p99_wait: Duration,
    pub worst_wait: Duration,
    /// Jain's index of the tasks' turns: 1 if all had as many, `1 / tasks` if one had them all.
    pub fairness: f64,
    /// The share of turns given while a task that had asked earlier still waited. Some are
    /// honest: requests on different connections can reach the server in either order.
    pub out_of_turn: f64,
    /// How often a task asked and was served *twice* within another's one wait.
    pub laps: usize,
}

impl Timeline {
    pub fn new(tasks: &[Stamps]) -> Self {
        let mut turns = Vec::new();
        for (task, stamps) in tasks.iter().enumerate() {
            let mut asked_before = None;
            for (number, turn) in stamps.chunks(3).enumerate() {
                let [asked, entered, left] = turn.try_into().unwrap_or([turn[0], NEVER, NEVER]);
                turns.push(Turn { task, number, asked, entered, left, asked_before });
                asked_before = Some(asked);
            }
        }
        turns.sort_unstable_by_key(|turn| (turn.entered, turn.left));
        Self { turns, tasks: tasks.len() }
    }

    /// How many times the critical section ran.
    pub fn sections(&self) -> usize {
        self.served().len()
    }

    /// How many times a task entered although the primitive had no room for it.
    pub fn intrusions(&self, cycle: &Cycle) -> usize {
        let capacity = match cycle.target.primitive {
            _ if cycle.naming != Naming::Shared => return 0,
            Primitive::Latch => return 0,
            Primitive::ReadWrite => self.tasks,
            Primitive::Semaphore => cycle.target.permits as usize,
            _ => 1,
        };
        let weight = |turn: &Turn| if cycle.writes(turn.task, turn.number) { capacity } else { 1 };
        let mut inside: Vec<&Turn> = Vec::new();
        let mut intrusions = 0;
        for turn in self.served() {
            inside.retain(|other| other.left > turn.entered);
            inside.push(turn);
            intrusions += usize::from(inside.iter().copied().map(weight).sum::<usize>() > capacity);
        }
        intrusions
    }

    /// Covers the turns that began in `window`, and the waits that its end cut short.
    pub fn summarize(&self, window: Range<Duration>) -> Summary {
        let [start, end] = [window.start, window.end].map(|time| time.as_nanos() as u64);
        let turns = &self.turns[self.turns.partition_point(|turn| turn.entered < start)..];
        let (served, waiting) = turns.split_at(turns.partition_point(|turn| turn.entered < end));

        let asked_in_time = turns.iter().filter(|turn| turn.asked < end);
        let mut waits: Vec<_> =
            asked_in_time.map(|turn| turn.entered.min(end) - turn.asked).collect();
        waits.sort_unstable();
        let wait_at = |quantile: f64| {
            let rank = (waits.len() as f64 * quantile).ceil() as usize;
            Duration::from_nanos(waits.get(rank.saturating_sub(1)).copied().unwrap_or(0))
        };

        let mut earliest_waiting = waiting.iter().map(|turn| turn.asked).min().unwrap_or(NEVER);
        let (mut out_of_turn, mut laps) = (0, 0);
        for turn in served.iter().rev() {
            out_of_turn += usize::from(earliest_waiting < turn.asked);
            laps += usize::from(turn.asked_before.is_some_and(|asked| earliest_waiting < asked));
            earliest_waiting = earliest_waiting.min(turn.asked);
        }

        Summary {
            cycles_per_second: served.len() as f64 / (window.end - window.start).as_secs_f64(),
            median_wait: wait_at(0.5),
            p99_wait: wait_at(0.99),
            worst_wait: wait_at(1.0),
            fairness: self.fairness(served),
            out_of_turn: out_of_turn as f64 / served.len().max(1) as f64,
            laps,
        }
    }

    fn served(&self) -> &[Turn] {
        &self.turns[..self.turns.partition_point(|turn| turn.entered < NEVER)]
    }

    fn fairness(&self, served: &[Turn]) -> f64 {
        let mut counts = vec![0.0_f64; self.tasks];
        for turn in served {
            counts[turn.task] += 1.0;
        }
        let squares: f64 = counts.iter().map(|count| count * count).sum();
        (served.len() as f64).powi(2) / (self.tasks as f64 * squares).max(1.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::Target;

    fn cycle(primitive: Primitive, permits: u32, write_every: Option<usize>) -> Cycle {
        let target = Target { primitive, name: "name".into(), permits };
        Cycle { write_every, ..Cycle::new(target, 1) }
    }

    fn summarize(tasks: &[Stamps], window: Range<u64>) -> Summary {
        let [start, end] = [window.start, window.end].map(Duration::from_nanos);
        Timeline::new(tasks).summarize(start..end)
    }

    #[test]
    fn a_mutex_admits_one() {
        let mutex = cycle(Primitive::Mutex, 1, None);
        assert_eq!(Timeline::new(&[vec![0, 1, 5], vec![0, 5, 9]]).intrusions(&mutex), 0);
        assert_eq!(Timeline::new(&[vec![0, 1, 5], vec![0, 4, 9]]).intrusions(&mutex), 1);
    }

    #[test]
    fn a_semaphore_admits_its_limit() {
        let timeline = Timeline::new(&[vec![0, 1, 9], vec![0, 2, 9], vec![0, 3, 9]]);
        assert_eq!(timeline.intrusions(&cycle(Primitive::Semaphore, 3, None)), 0);
        assert_eq!(timeline.intrusions(&cycle(Primitive::Semaphore, 2, None)), 1);
    }

    #[test]
    fn readers_share_and_a_writer_does_not() {
        let first_task_writes = cycle(Primitive::ReadWrite, 1, Some(10));
        let beside_readers = |writer| Timeline::new(&[writer, vec![0, 3, 8], vec![0, 4, 8]]);
        assert_eq!(beside_readers(vec![0, 1, 2]).intrusions(&first_task_writes), 0);
        assert_eq!(beside_readers(vec![0, 5, 6]).intrusions(&first_task_writes), 1);
    }

    #[test]
    fn a_starved_task_counts_with_its_wait_so_far() {
        let summary = summarize(&[vec![1, 2, 3, 4, 5, 6], vec![0]], 0..100);
        assert_eq!(summary.worst_wait, Duration::from_nanos(100));
        assert_eq!(summary.median_wait, Duration::from_nanos(1));
        assert_eq!(summary.fairness, 0.5);
        assert_eq!((summary.out_of_turn, summary.laps), (1.0, 1));
    }

    #[test]
    fn turns_in_order_of_asking_are_fair() {
        let summary = summarize(&[vec![0, 2, 3, 4, 7, 8], vec![1, 5, 6, 7, 9, 10]], 0..100);
        assert_eq!((summary.fairness, summary.out_of_turn, summary.laps), (1.0, 0.0, 0));
    }

    #[test]
    fn the_warm_up_is_left_out() {
        let summary = summarize(&[vec![0, 40, 41, 60, 61, 62]], 50..1_000_000_050);
        assert_eq!(summary.cycles_per_second, 1.0);
        assert_eq!(summary.worst_wait, Duration::from_nanos(1));
    }
}
