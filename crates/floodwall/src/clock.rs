//! Monotonic time. No wall clock is read anywhere in this crate.

use std::time::Duration;

/// A span, or an instant on the process's monotonic clock, in microseconds.
pub(crate) type Micros = i64;

pub(crate) const MILLISECOND: Micros = 1_000;
pub(crate) const SECOND: Micros = 1_000_000;

/// Longer than any process lives, yet small enough that sums of several cannot overflow.
pub(crate) const ENDLESS: Micros = i64::MAX / 16;

pub(crate) fn micros(span: Duration) -> Micros {
    span.as_micros().min(ENDLESS as u128) as Micros
}

pub(crate) fn duration(span: Micros) -> Duration {
    Duration::from_micros(span.max(0) as u64)
}

#[derive(Clone, Copy)]
pub(crate) enum Clock {
    /// Has a coarse reading, several times cheaper than a precise one.
    #[cfg(target_os = "linux")]
    Kernel,
    /// Follows `tokio::time::pause`, so that users' tests control time.
    Tokio(tokio::time::Instant),
}

impl Clock {
    /// How far [`Clock::coarse`] can be behind [`Clock::now`]: two ticks of the slowest kernel timer.
    pub const COARSE_LAG: Micros = 20 * MILLISECOND;

    pub fn pausable() -> Self {
        Self::Tokio(tokio::time::Instant::now())
    }

    pub fn fastest() -> Self {
        #[cfg(target_os = "linux")]
        return Self::Kernel;
        #[cfg(not(target_os = "linux"))]
        Self::pausable()
    }

    pub fn now(&self) -> Micros {
        match self {
            #[cfg(target_os = "linux")]
            Self::Kernel => kernel_time(rustix::time::ClockId::Monotonic),
            Self::Tokio(start) => micros(start.elapsed()),
        }
    }

    #[inline]
    pub fn coarse(&self) -> Micros {
        match self {
            #[cfg(target_os = "linux")]
            Self::Kernel => kernel_time(rustix::time::ClockId::MonotonicCoarse),
            Self::Tokio(_) => self.now(),
        }
    }

    /// The reading at `instant` or just before, and never one in the future.
    pub fn at(&self, instant: std::time::Instant) -> Micros {
        match self {
            #[cfg(target_os = "linux")]
            Self::Kernel => self.now() - micros(instant.elapsed()),
            Self::Tokio(_) => self.now() - micros(tokio::time::Instant::from(instant).elapsed()),
        }
    }

    pub fn sleep_until(&self, instant: Micros) -> tokio::time::Sleep {
        tokio::time::sleep(duration(instant.saturating_sub(self.now())))
    }
}

#[cfg(target_os = "linux")]
#[inline]
fn kernel_time(clock: rustix::time::ClockId) -> Micros {
    let time = rustix::time::clock_gettime(clock);
    time.tv_sec * SECOND + Micros::from(time.tv_nsec as u32 / 1_000)
}
