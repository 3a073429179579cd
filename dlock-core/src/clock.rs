//! The holder's clock. Unlike the standard library's, it keeps counting while the machine sleeps.

use std::ops::{Add, Sub};
use std::time::Duration;

use crate::Runtime;

/// A point in time, in nanoseconds from an arbitrary start. Arithmetic saturates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Instant(pub(crate) u64);

impl Instant {
    pub(crate) const ZERO: Self = Self(0);
    pub(crate) const NEVER: Self = Self(u64::MAX);

    pub(crate) fn now(runtime: &dyn Runtime) -> Self {
        // Zero stands for "never" in places, so a clock that starts there is moved off it.
        Self(1) + runtime.now()
    }

    pub(crate) fn round_down(self, step: Duration) -> Self {
        Self(self.0 - self.0 % nanos(step).max(1))
    }
}

#[cfg(unix)]
pub(crate) fn since_boot() -> Duration {
    use rustix::time::{ClockId, clock_gettime};
    #[cfg(any(target_os = "linux", target_os = "android"))]
    let time = clock_gettime(ClockId::Boottime);
    #[cfg(not(any(target_os = "linux", target_os = "android")))]
    let time = clock_gettime(ClockId::Monotonic);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

#[cfg(not(unix))]
pub(crate) fn since_boot() -> Duration {
    use std::{sync::LazyLock, time};
    static START: LazyLock<time::Instant> = LazyLock::new(time::Instant::now);
    START.elapsed()
}

fn nanos(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}

impl Add<Duration> for Instant {
    type Output = Self;
    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(nanos(duration)))
    }
}

impl Sub<Duration> for Instant {
    type Output = Self;
    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(nanos(duration)))
    }
}

impl Sub for Instant {
    type Output = Duration;
    fn sub(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

/// How much earlier than the server a holder gives up a lease, for clocks that run at different
/// rates and timers that fire late.
pub(crate) fn drift_allowance(lease: Duration) -> Duration {
    lease / 100 + Duration::from_millis(20)
}

/// The pause before the next attempt, after this many failures in a row. The first retry is
/// immediate, because the usual cause is a connection that the server has closed.
pub(crate) fn back_off(failures: u32, random: &mut fastrand::Rng) -> Duration {
    // Clients that failed together would otherwise all come back together.
    longest_back_off(failures).mul_f32(1.0 - random.f32() / 4.0)
}

pub(crate) fn longest_back_off(failures: u32) -> Duration {
    Duration::from_millis([0, 0, 10, 25, 50, 100].get(failures as usize).copied().unwrap_or(200))
}
