//! The broker's idea of time.

use std::time::{Duration, Instant, UNIX_EPOCH};

/// Milliseconds since 1970, on a clock that never goes back.
pub(crate) type Millis = i64;

/// .NET's largest date, which Service Bus uses for "never".
pub(crate) const END_OF_TIME: Millis = 253_402_300_800_000;

/// A length of time in milliseconds, rounded up, and small enough to add to any moment.
pub(crate) fn millis(duration: Duration) -> Millis {
    Millis::try_from(duration.as_nanos().div_ceil(1_000_000))
        .map_or(END_OF_TIME, |millis| millis.min(END_OF_TIME))
}

/// A moment as a clock that is `skew` ahead shows it, within the years that SDKs can read.
pub(crate) fn shown(time: Millis, skew: Millis) -> Millis {
    (time + skew).clamp(0, END_OF_TIME - 1)
}

/// .NET's count of 100 ns since the year 1.
pub(crate) fn ticks(time: Millis) -> i64 {
    shown(time, 0) * 10_000 + 621_355_968_000_000_000
}

/// Wall time as of the start, carried on by the monotonic clock.
pub(crate) struct Clock {
    started: Instant,
    at_start: Duration,
}

impl Clock {
    pub fn start() -> Self {
        Self { started: Instant::now(), at_start: UNIX_EPOCH.elapsed().unwrap_or_default() }
    }

    pub fn now(&self) -> Millis {
        let now = self.at_start.saturating_add(self.started.elapsed());
        now.as_millis().min(END_OF_TIME as u128) as Millis
    }

    pub fn jump(&mut self, by: Duration) {
        self.at_start = self.at_start.saturating_add(by);
    }
}
