//! Conversions between [`SystemTime`] and the wire's units, which clamp instead of overflowing.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

/// The last millisecond of the year 9999, where .NET's dates end.
pub const MAX_UNIX_MILLIS: i64 = 253_402_300_799_999;
const MIN_UNIX_MILLIS: i64 = -62_135_596_800_000;
const TICKS_PER_MILLI: i64 = 10_000;

/// The time that lies `millis` after the start of 1970, kept within the years 1 to 9999.
pub fn from_unix_millis(millis: i64) -> SystemTime {
    let millis = millis.clamp(MIN_UNIX_MILLIS, MAX_UNIX_MILLIS);
    let distance = Duration::from_millis(millis.unsigned_abs());
    let time = if millis < 0 {
        UNIX_EPOCH.checked_sub(distance)
    } else {
        UNIX_EPOCH.checked_add(distance)
    };
    time.unwrap_or(UNIX_EPOCH)
}

/// Milliseconds since the start of 1970, kept within the years 1 to 9999.
pub fn to_unix_millis(time: SystemTime) -> i64 {
    let millis = match time.duration_since(UNIX_EPOCH) {
        Ok(after) => whole_millis(after),
        Err(before) => -whole_millis(before.duration()),
    };
    millis.clamp(MIN_UNIX_MILLIS, MAX_UNIX_MILLIS)
}

/// The time that .NET gives as `ticks` of 100 ns since the year 1.
pub fn from_ticks(ticks: i64) -> SystemTime {
    from_unix_millis(ticks / TICKS_PER_MILLI + MIN_UNIX_MILLIS)
}

/// .NET's ticks of 100 ns since the year 1.
pub fn to_ticks(time: SystemTime) -> i64 {
    (to_unix_millis(time) - MIN_UNIX_MILLIS) * TICKS_PER_MILLI
}

/// The milliseconds in `duration`, or `i64::MAX` if there are more.
pub fn whole_millis(duration: Duration) -> i64 {
    i64::try_from(duration.as_millis()).unwrap_or(i64::MAX)
}
