//! What the criterion benchmarks share.

use std::time::Duration;

use criterion::Criterion;

/// Few samples and a short time, since one iteration can take a second.
pub fn brief_criterion(measurement: Duration) -> Criterion {
    Criterion::default()
        .warm_up_time(measurement / 4)
        .measurement_time(measurement)
        .sample_size(10)
        .configure_from_args()
}
