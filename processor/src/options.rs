//! A processor's settings, with their defaults.

use std::time::Duration;

use servicebus_message::Entity;
use servicebus_settlement::{ReceiveMode, RetryPolicy};

use crate::CircuitBreaker;

#[derive(Clone, Copy, Debug)]
pub(crate) struct BatchOptions {
    pub(crate) max_messages: usize,
    pub(crate) max_wait: Duration,
}

/// A setting that only some processors take is an `Option`, so that `build()` can see that it was set.
#[derive(Clone, Debug)]
pub(crate) struct Options {
    pub(crate) max_concurrent_calls: Option<usize>,
    pub(crate) prefetch_count: usize,
    pub(crate) auto_prefetch: bool,
    pub(crate) max_prefetch_bytes: Option<usize>,
    pub(crate) receive_mode: ReceiveMode,
    pub(crate) auto_complete: bool,
    pub(crate) max_auto_lock_renew_duration: Duration,
    pub(crate) drain_timeout: Duration,
    pub(crate) monitor_interval: Duration,
    pub(crate) idle_probe_interval: Duration,
    pub(crate) handler_timeout: Option<Duration>,
    pub(crate) cancel_on_lock_loss: bool,
    pub(crate) max_messages: Option<usize>,
    pub(crate) retry: Option<RetryPolicy>,
    pub(crate) retry_queue: Option<Entity>,
    pub(crate) later_tiers: Vec<RetryPolicy>,
    pub(crate) atomic: bool,
    pub(crate) max_parked: Option<usize>,
    pub(crate) circuit_breaker: Option<CircuitBreaker>,
    pub(crate) batch: Option<BatchOptions>,
    pub(crate) split_failed_batches: bool,
    pub(crate) has_service: bool,
    pub(crate) sessions: bool,
    pub(crate) session_ids: Option<Vec<String>>,
    pub(crate) session_hooks: bool,
    pub(crate) max_concurrent_sessions: Option<usize>,
    pub(crate) session_idle_timeout: Option<Duration>,
    pub(crate) max_messages_per_session_turn: Option<usize>,
}

impl Options {
    pub(crate) fn new(sessions: bool) -> Self {
        Self {
            max_concurrent_calls: None,
            prefetch_count: 0,
            auto_prefetch: false,
            max_prefetch_bytes: None,
            receive_mode: ReceiveMode::PeekLock,
            auto_complete: true,
            max_auto_lock_renew_duration: Duration::from_secs(300),
            drain_timeout: Duration::from_secs(30),
            monitor_interval: Duration::from_secs(10),
            idle_probe_interval: Duration::from_secs(60),
            handler_timeout: None,
            cancel_on_lock_loss: false,
            max_messages: None,
            retry: None,
            retry_queue: None,
            later_tiers: Vec::new(),
            atomic: false,
            max_parked: None,
            circuit_breaker: None,
            batch: None,
            split_failed_batches: false,
            has_service: false,
            sessions,
            session_ids: None,
            session_hooks: false,
            max_concurrent_sessions: None,
            session_idle_timeout: None,
            max_messages_per_session_turn: None,
        }
    }

    pub(crate) fn max_concurrent_calls(&self) -> usize {
        self.max_concurrent_calls.unwrap_or(self.max_concurrent_sessions())
    }

    pub(crate) fn max_concurrent_sessions(&self) -> usize {
        self.max_concurrent_sessions.unwrap_or(1)
    }

    pub(crate) fn session_idle_timeout(&self) -> Duration {
        self.session_idle_timeout.unwrap_or(Duration::from_secs(1))
    }

    pub(crate) fn max_messages_per_session_turn(&self) -> usize {
        self.max_messages_per_session_turn.unwrap_or(100)
    }

    pub(crate) fn max_prefetch_bytes(&self) -> usize {
        self.max_prefetch_bytes.unwrap_or(64 << 20)
    }

    /// With `auto_prefetch` a job outlives its slot, and the lifecycle bounds how many do.
    pub(crate) fn max_jobs(&self) -> usize {
        if self.auto_prefetch { usize::MAX } else { self.max_concurrent_calls() }
    }

    pub(crate) fn max_parked(&self) -> usize {
        self.max_parked.unwrap_or(1000)
    }

    pub(crate) fn retry_tiers(&self) -> impl Iterator<Item = &RetryPolicy> {
        self.retry.iter().chain(&self.later_tiers)
    }

    /// Whether a failed send or commit can have the handler called again in the same slot.
    pub(crate) fn may_run_again_in_slot(&self) -> bool {
        self.split_failed_batches || self.retry_tiers().any(RetryPolicy::is_in_place)
    }

    pub(crate) fn batch_size(&self) -> usize {
        self.batch.map_or(1, |batch| batch.max_messages)
    }

    pub(crate) fn is_peek_lock(&self) -> bool {
        self.receive_mode == ReceiveMode::PeekLock
    }

    /// For how long a message's lock is renewed, unless renewal is off.
    pub(crate) fn renewal_cap(&self) -> Option<Duration> {
        Some(self.max_auto_lock_renew_duration).filter(|cap| !cap.is_zero())
    }

    /// Whether a failed probe of the circuit breaker can stay locked while another message is tried.
    pub(crate) fn sets_probes_aside(&self) -> bool {
        let parks = self.retry_tiers().any(RetryPolicy::is_parked);
        parks || self.is_peek_lock() && self.auto_complete && !self.sessions
    }
}
