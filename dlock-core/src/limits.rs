//! The limits on input. Going past one is an immediate [`Error::BadInput`].

use std::ops::RangeInclusive;
use std::time::Duration;

use crate::error::{Cause, Reason};
use crate::{Error, Result};

/// The length of a name, or of a latch participant's id, in bytes.
pub const NAME_BYTES: RangeInclusive<usize> = 1..=1024;
/// The length of a label or a key prefix, in bytes.
pub const LABEL_BYTES: RangeInclusive<usize> = 0..=1024;
/// A lease, the period of a `once`, or the lifetime of a latch: 100 ms to 400 days.
pub const LEASE: RangeInclusive<Duration> =
    Duration::from_millis(100)..=Duration::from_secs(400 * 24 * 3600);
/// The horizon: 10 s to an hour.
pub const HORIZON: RangeInclusive<Duration> = Duration::from_secs(10)..=Duration::from_secs(3600);
/// A connect or response timeout: 10 ms to an hour.
pub const TIMEOUT: RangeInclusive<Duration> = Duration::from_millis(10)..=Duration::from_secs(3600);
/// A semaphore's limit, or a latch's count.
pub const PERMITS: RangeInclusive<u32> = 1..=1_000_000_000;
/// The number of names in a multi-lock.
pub const MULTI_NAMES: RangeInclusive<usize> = 1..=10_000;
/// The number of resources in a pool, or of partitions.
pub const RESOURCES: RangeInclusive<usize> = 1..=10_000;
/// The size of the result of a `once`, as JSON, in bytes: 4 MiB.
pub const RESULT_BYTES: RangeInclusive<usize> = 0..=4 << 20;
/// The number of keys and arguments in a fenced write.
pub const WRITE_ARGUMENTS: RangeInclusive<usize> = 0..=7_000;

pub(crate) fn check<T>(what: &str, value: T, allowed: RangeInclusive<T>) -> Result<()>
where
    T: PartialOrd + std::fmt::Debug,
{
    if allowed.contains(&value) {
        return Ok(());
    }
    let (least, most) = allowed.into_inner();
    Err(Error::BadInput(Cause::new(
        Reason::Limit,
        format!("{what} must be from {least:?} to {most:?}, and is {value:?}"),
    )))
}
