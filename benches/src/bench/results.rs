//! Everything that was measured.

use super::Setting;
use super::contender::Contender;
use super::measure::{HoldSample, Sample};
use super::workload::Workload;
use crate::protocol::Primitive;

/// The small case of the scaling workload.
pub const FEW: usize = 10;

pub struct StageResults {
    pub setting: Setting,
    pub series: Vec<Series>,
    pub holds: Vec<(Contender, HoldSample)>,
    pub scalings: Vec<Scaling>,
    pub failures: Vec<Failure>,
}

/// The repeats of one contender on one workload: at least one.
pub struct Series {
    pub workload: Workload,
    pub contender: Contender,
    pub samples: Vec<Sample>,
}

pub struct Scaling {
    pub contender: Contender,
    pub primitive: Primitive,
    pub few: Sample,
    pub many: Sample,
}

pub struct Failure {
    pub workload: Workload,
    pub contender: Contender,
    pub error: anyhow::Error,
}

/// A number that can be read off a sample.
pub type Figure = fn(&Sample) -> f64;

pub const THROUGHPUT: Figure = |sample| sample.summary.cycles_per_second;
pub const WORST_WAIT: Figure = |sample| sample.summary.worst_wait.as_secs_f64();
pub const SERVER_CPU: Figure = |sample| sample.server.cpu_seconds;

/// One figure over the repeats.
#[derive(Clone, Copy)]
pub struct Spread {
    pub least: f64,
    pub median: f64,
    pub most: f64,
}

impl StageResults {
    pub fn new(setting: Setting) -> Self {
        Self { setting, series: vec![], holds: vec![], scalings: vec![], failures: vec![] }
    }

    pub fn add(&mut self, workload: Workload, contender: Contender, sample: Sample) {
        let key = (workload, contender);
        match self.series.iter_mut().find(|series| (series.workload, series.contender) == key) {
            Some(series) => series.samples.push(sample),
            None => self.series.push(Series { workload, contender, samples: vec![sample] }),
        }
    }

    pub fn on(&self, workload: Workload) -> impl Iterator<Item = &Series> {
        self.series.iter().filter(move |series| series.workload == workload)
    }

    pub fn find(&self, workload: Workload, contender: Contender) -> Option<&Series> {
        self.on(workload).find(|series| series.contender == contender)
    }
}

impl Series {
    pub fn spread(&self, figure: Figure) -> Spread {
        let mut values: Vec<_> = self.samples.iter().map(figure).collect();
        values.sort_by(f64::total_cmp);
        let last = values.len() - 1;
        let median = values[last / 2].midpoint(values[last.div_ceil(2)]);
        Spread { least: values[0], median, most: values[last] }
    }

    pub fn median(&self, figure: Figure) -> f64 {
        self.spread(figure).median
    }
}

impl Scaling {
    pub fn growth(&self) -> f64 {
        self.many.server.script_seconds / self.few.server.script_seconds
    }
}
