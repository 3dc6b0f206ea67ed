//! Counting steps against the clock. A tenth as long again goes first, to warm up.

use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::time::{ClockId, clock_gettime};

/// What all of this process's threads have used.
pub(crate) fn processor_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).expect("it is not negative")
}

/// Counts steps until its time is up.
pub(crate) struct Timer {
    time: Duration,
    start: Instant,
    steps: u32,
    is_warm: bool,
}

impl Timer {
    pub(crate) fn new(time: Duration) -> Self {
        Self {
            time,
            start: Instant::now(),
            steps: 0,
            is_warm: false,
        }
    }

    /// Counts `steps`. At the end it gives the mean microseconds of one.
    pub(crate) fn count(&mut self, steps: u32) -> Option<f64> {
        self.steps += steps;
        let elapsed = self.start.elapsed();
        if !self.is_warm && elapsed >= self.time / 10 {
            (self.start, self.steps, self.is_warm) = (Instant::now(), 0, true);
            return None;
        }
        (elapsed >= self.time).then(|| elapsed.as_secs_f64() * 1e6 / f64::from(self.steps))
    }
}

/// The mean microseconds of a step. The clock is read once for each `batch` of them.
pub(crate) fn mean_micros(
    time: Duration,
    batch: u32,
    mut step: impl FnMut() -> Result<()>,
) -> Result<f64> {
    let mut timer = Timer::new(time);
    loop {
        (0..batch).try_for_each(|_| step())?;
        if let Some(mean) = timer.count(batch) {
            return Ok(mean);
        }
    }
}
