//! One clock for all the processes of a run.

use std::time::Duration;

use dlock_workload::clock::Time;
use rustix::time::{ClockId, clock_gettime};

pub fn now() -> Time {
    let reading = clock_gettime(ClockId::Monotonic);
    Time(0) + Duration::new(reading.tv_sec as u64, reading.tv_nsec as u32)
}
