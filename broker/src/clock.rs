//! The broker's idea of time.

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use jiff::Span;
use tokio::runtime::Handle;

/// Milliseconds since 1970, on a clock that never goes back.
pub(crate) type Millis = i64;

/// .NET's largest date, which Service Bus uses for "never".
pub(crate) const END_OF_TIME: Millis = 253_402_300_800_000;

/// How `TimeSpan.MaxValue` begins. Azure exports it for "never".
const FOR_EVER: [&str; 2] = ["P10675199D", "10675199."];

/// Reads ISO 8601, or .NET's `[d.]hh:mm:ss`. As in .NET, a year is 365 days and a month 30.
pub(crate) fn parse_duration(text: &str) -> Option<Duration> {
    if FOR_EVER.iter().any(|start| text.starts_with(start)) {
        return Some(Duration::MAX);
    }
    let span: Span = match text.split_once('.') {
        Some((days, time)) if time.contains(':') => format!("{days} days {time}").parse().ok()?,
        _ => text.parse().ok()?,
    };
    let days = i32::from(span.get_years()) * 365 + span.get_months() * 30 + span.get_weeks() * 7;
    let days = u64::try_from(days + span.get_days()).ok()?;
    let time = Duration::try_from(span.years(0).months(0).weeks(0).days(0)).ok()?;
    Some(time + Duration::from_secs(days * 86_400)).filter(|total| !total.is_zero())
}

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

/// Wall time as of the start, carried on by a monotonic clock.
#[derive(Clone)]
pub(crate) struct Clock {
    /// The runtime whose time this follows, in place of the machine's.
    runtime: Option<Handle>,
    started: Instant,
    at_start: Duration,
    skipped: Duration,
}

impl Clock {
    pub fn real() -> Self {
        Self::start(None, SystemTime::now())
    }

    pub fn following(runtime: Handle, at_start: SystemTime) -> Self {
        Self::start(Some(runtime), at_start)
    }

    fn start(runtime: Option<Handle>, at_start: SystemTime) -> Self {
        let started = instant(runtime.as_ref());
        let at_start = at_start.duration_since(UNIX_EPOCH).unwrap_or_default();
        Self { runtime, started, at_start, skipped: Duration::ZERO }
    }

    pub fn is_real(&self) -> bool {
        self.runtime.is_none()
    }

    pub fn now(&self) -> Millis {
        let now = self.since_1970().saturating_add(self.skipped);
        now.as_millis().min(END_OF_TIME as u128) as Millis
    }

    /// The time as clients' own clocks show it, which no jump moves.
    pub fn outside(&self) -> SystemTime {
        if self.is_real() { SystemTime::now() } else { UNIX_EPOCH + self.since_1970() }
    }

    pub fn jump(&mut self, by: Duration) {
        self.skipped = self.skipped.saturating_add(by);
    }

    /// How far the jumps have taken it ahead of clients' own clocks.
    pub fn skipped(&self) -> Millis {
        millis(self.skipped)
    }

    fn since_1970(&self) -> Duration {
        self.at_start + instant(self.runtime.as_ref()).duration_since(self.started)
    }
}

/// A handle may be used from any thread, so the runtime is entered to read its clock.
fn instant(runtime: Option<&Handle>) -> Instant {
    match runtime.map(Handle::enter) {
        Some(_context) => tokio::time::Instant::now().into_std(),
        None => Instant::now(),
    }
}
