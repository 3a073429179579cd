//! Draws holds and faults against time, as an SVG.

use std::fmt::{self, Write};

use strum::VariantArray;

use crate::faults::Schedule;
use crate::trial::Trial;
use crate::worker::cell;
use dlock_testkit::Topology;
use dlock_workload::check::Violation;
use dlock_workload::clock::Time;
use dlock_workload::locks::{Lock, WORKERS};

const PIXELS_PER_SECOND: f64 = 40.0;
/// Room for the names of the rows.
const LEFT: f64 = 110.0;
const RIGHT: f64 = 110.0;
const LEAST_WIDTH: f64 = 1000.0;
const LANE: f64 = 3.0;
const ROW: f64 = LANE * WORKERS as f64 + 4.0;
const SECONDS_PER_TICK: usize = 5;
const WORKER_COLOURS: [&str; WORKERS] = ["#0072b2", "#009e73", "#e69f00", "#8e6bbf"];
const FAULT_COLOUR: &str = "#999";
const GRID_COLOUR: &str = "#e4e4e4";
const LOSS_COLOUR: &str = "#000";
const VIOLATION_COLOUR: &str = "#e00";

/// A panel for each trial, with a row for each lock and a lane in it for each worker.
pub fn draw(trials: &[Trial]) -> Result<String, fmt::Error> {
    let mut canvas =
        Canvas { svg: String::new(), top: ROW / 2.0, start: Time(0), width: LEAST_WIDTH };
    canvas.legend()?;
    trials.iter().try_for_each(|trial| canvas.panel(trial))?;
    let Canvas { svg, top: height, width, .. } = canvas;
    Ok(format!(
        "<svg xmlns='http://www.w3.org/2000/svg' width='{width:.0}' height='{height:.0}' \
         font-family='sans-serif' font-size='10'>\n\
         <rect width='100%' height='100%' fill='white'/>\n{svg}</svg>\n"
    ))
}

struct Canvas {
    svg: String,
    /// Where the next row goes.
    top: f64,
    /// The time at the left edge of the present panel.
    start: Time,
    width: f64,
}

impl Canvas {
    fn legend(&mut self) -> fmt::Result {
        let workers = (0..WORKERS).map(|seat| {
            let (backend, runtime) = cell(seat);
            (WORKER_COLOURS[seat], format!("{seat}: {} on {}", backend.name(), runtime.name()))
        });
        let marks = [(LOSS_COLOUR, "hold lost".into()), (VIOLATION_COLOUR, "violation".into())];
        for (place, (colour, meaning)) in workers.chain(marks).enumerate() {
            let left = LEFT + 150.0 * place as f64;
            self.bar((left, left + 12.0), (self.top + 4.0, 8.0), colour)?;
            self.text(left + 16.0, &meaning)?;
        }
        self.top += ROW * 2.0;
        Ok(())
    }

    fn panel(&mut self, trial: &Trial) -> fmt::Result {
        let (start, end) = trial.during;
        self.start = start;
        self.width = self.width.max(self.x(end) + RIGHT);
        let locks =
            || Lock::all(trial.topology == Topology::Quorum).filter(|lock| *lock != Lock::Latch);
        let (top, height) =
            (self.top + ROW, ROW * (locks().count() + Schedule::VARIANTS.len() * 2) as f64);

        self.text(
            8.0,
            &format!("<tspan font-weight='bold' font-size='13'>{}</tspan>", trial.topology),
        )?;
        for second in (0..=(end - start).as_secs()).step_by(SECONDS_PER_TICK) {
            let x = LEFT + second as f64 * PIXELS_PER_SECOND;
            self.bar((x, x), (top, height), GRID_COLOUR)?;
            self.text(x, &format!("{second} s"))?;
        }
        self.top = top;
        Schedule::VARIANTS.iter().try_for_each(|&schedule| self.faults(trial, schedule))?;
        locks().try_for_each(|lock| self.holds(trial, lock))?;

        let mut marks: Vec<_> = trial.violations.iter().filter_map(Violation::time).collect();
        marks.sort();
        marks.dedup_by_key(|time| self.x(*time) as u64);
        for time in marks {
            self.bar((self.x(time), self.x(time)), (top + height, ROW / 2.0), VIOLATION_COLOUR)?;
        }
        self.top += ROW * 1.5;
        Ok(())
    }

    /// Faults alternate between two rows, which leaves room for their names.
    fn faults(&mut self, trial: &Trial, schedule: Schedule) -> fmt::Result {
        self.text(8.0, &format!("faults on {schedule}"))?;
        let strikes = trial.strikes.iter().filter(|it| it.fault.schedule() == schedule);
        for row in 0..2 {
            for strike in strikes.clone().skip(row).step_by(2) {
                let (left, right) = (self.x(strike.during.0), self.x(strike.during.1));
                self.bar(
                    (left, right.max(left + 2.0)),
                    (self.top + ROW - LANE, LANE),
                    FAULT_COLOUR,
                )?;
                self.text(left, &strike.fault.to_string())?;
            }
            self.top += ROW;
        }
        Ok(())
    }

    fn holds(&mut self, trial: &Trial, lock: Lock) -> fmt::Result {
        self.text(8.0, &lock.to_string())?;
        for (seat, colour) in WORKER_COLOURS.into_iter().enumerate() {
            let lane = (self.top + 3.0 + LANE * seat as f64, LANE);
            let holds = trial.holds.iter().filter(|it| it.lock.is_like(lock) && it.seat == seat);
            let mut holds: Vec<_> = holds.collect();
            holds.sort_by_key(|hold| hold.start);
            // Holds that touch on the page are one bar, or a million would be too many to show.
            let mut bars: Vec<(f64, f64)> = Vec::new();
            for hold in &holds {
                let (left, right) = (self.x(hold.start), self.x(hold.end));
                match bars.last_mut() {
                    Some((_, end)) if left - *end < 1.0 => *end = right.max(*end),
                    _ => bars.push((left, right)),
                }
            }
            bars.into_iter().try_for_each(|bar| self.bar(bar, lane, colour))?;
            for hold in holds.iter().filter(|hold| hold.was_lost) {
                let x = self.x(hold.end);
                self.bar((x, x + LANE), (lane.0 - 1.0, LANE + 2.0), LOSS_COLOUR)?;
            }
        }
        self.top += ROW;
        Ok(())
    }

    fn x(&self, time: Time) -> f64 {
        LEFT + (time - self.start).as_secs_f64() * PIXELS_PER_SECOND
    }

    fn bar(
        &mut self,
        (left, right): (f64, f64),
        (y, height): (f64, f64),
        fill: &str,
    ) -> fmt::Result {
        let width = (right - left).max(1.0);
        writeln!(self.svg, "<path d='M{left:.1} {y}h{width:.1}v{height}H{left:.1}' fill='{fill}'/>")
    }

    fn text(&mut self, x: f64, text: &str) -> fmt::Result {
        writeln!(self.svg, "<text x='{x:.1}' y='{}'>{text}</text>", self.top + 11.0)
    }
}
