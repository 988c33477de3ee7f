//! When to attach again: at once and then with back-off after a transient fault, and once every
//! monitor interval after any other.

use std::time::Duration;

use servicebus_message::{Error, ErrorKind};
use servicebus_settlement::{back_off, later};
use tokio::time::Instant;

use super::LinkId;

const FIRST_BACK_OFF: Duration = Duration::from_millis(100);
/// The least rest after "server busy", as the service asks for.
const BUSY_BACK_OFF: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(super) enum Status {
    Connecting,
    Up { since: Instant },
    Down { cause: Error, retry_at: Instant },
}

#[derive(Debug)]
pub(super) struct Recovery {
    pub(super) status: Status,
    monitor_interval: Duration,
    failures: u32,
    next_link: LinkId,
    /// Links before this one began before the last fault. One outage ends many of them, and must
    /// count once.
    first_current_link: LinkId,
}

impl Recovery {
    pub(super) fn new(monitor_interval: Duration) -> Self {
        Self {
            status: Status::Connecting,
            monitor_interval,
            failures: 0,
            next_link: 0,
            first_current_link: 0,
        }
    }

    /// The time to wait for, if an attempt is not allowed yet.
    pub(super) fn wait(&self, now: Instant) -> Option<Instant> {
        match self.status {
            Status::Down { retry_at, .. } if now < retry_at => Some(retry_at),
            _ => None,
        }
    }

    pub(super) fn attempt(&mut self) -> LinkId {
        self.next_link += 1;
        self.next_link - 1
    }

    pub(super) fn is_current(&self, link: LinkId) -> bool {
        link >= self.first_current_link
    }

    /// Whether links attach and stay attached.
    pub(super) fn is_sound(&self, now: Instant) -> bool {
        matches!(self.status, Status::Up { since }
            if self.failures == 0 || now >= later(since, self.monitor_interval))
    }

    /// `start()` is the operator's word that the fault may be mended, so it does not wait its turn.
    pub(super) fn restart(&mut self, now: Instant) {
        if let Status::Down { retry_at, .. } = &mut self.status {
            *retry_at = now;
        }
    }

    /// Tells whether this ends an outage.
    pub(super) fn link_works(&mut self, link: LinkId, now: Instant) -> bool {
        if !self.is_current(link) || matches!(self.status, Status::Up { .. }) {
            return false;
        }
        let before = std::mem::replace(&mut self.status, Status::Up { since: now });
        matches!(before, Status::Down { .. })
    }

    pub(super) fn delivered(&mut self, link: LinkId) {
        if self.is_current(link) {
            self.failures = 0;
        }
    }

    /// Tells whether the fault is a routine one, or nothing if it is an old one.
    pub(super) fn link_failed(
        &mut self,
        link: LinkId,
        error: &Error,
        now: Instant,
    ) -> Option<bool> {
        if !self.is_current(link) {
            return None;
        }
        self.first_current_link = self.next_link;
        let was_sound = self.is_sound(now);
        if was_sound {
            self.failures = 0;
        }
        let delay = match self.failures {
            _ if !error.is_transient() => self.monitor_interval,
            failures if error.kind() == ErrorKind::Busy => {
                let longest = self.monitor_interval.max(2 * BUSY_BACK_OFF);
                back_off(BUSY_BACK_OFF, longest, failures.saturating_add(1))
            }
            0 => Duration::ZERO,
            failures => back_off(FIRST_BACK_OFF, self.monitor_interval, failures),
        };
        self.failures = self.failures.saturating_add(1);
        self.status = Status::Down { cause: error.clone(), retry_at: later(now, delay) };
        Some(was_sound && error.is_transient() && error.kind() == ErrorKind::Connection)
    }
}
