//! How senders and receivers try again.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures::FutureExt;
use servicebus_amqp_connection::Namespace;
use servicebus_message::{BackOff, Entity, Error, ErrorKind};
use servicebus_settlement::{BUSY_REST, Retries};
use tokio::time::{Instant, sleep};

use super::pace::{Pace, Paces};

pub(crate) const LONGEST_PAUSE: Duration = Duration::from_secs(60);
/// For how long a handler's sends wait for a busy broker. After that the attempt fails.
const BUSY_PATIENCE: Duration = Duration::from_secs(300);

#[derive(Clone)]
pub(crate) struct Retrier {
    /// If there is one, "server busy" is waited out beyond `max_retries`, and this is told of each pause.
    pub(crate) on_throttling: Option<Arc<dyn Fn(Duration) + Send + Sync>>,
    namespace: Arc<Namespace>,
    max_retries: u32,
    delay: Duration,
    pace: Arc<Pace>,
    paces: Arc<Paces>,
    busy_answers: Arc<AtomicU64>,
}

impl Retrier {
    pub(crate) fn new(namespace: Arc<Namespace>, max_retries: u32, delay: Duration) -> Self {
        let (pace, paces, busy_answers) = Default::default();
        Self { on_throttling: None, namespace, max_retries, delay, pace, paces, busy_answers }
    }

    /// The same, at the pace of what is sent to or through `entity`.
    pub(crate) fn towards(&self, entity: &Entity) -> Self {
        Self { pace: self.paces.of(entity), ..self.clone() }
    }

    pub(crate) fn busy_answers(&self) -> u64 {
        self.busy_answers.load(Relaxed)
    }

    /// The same settings, for a settlement by lock token.
    pub(crate) fn for_settling(&self) -> Retries {
        Retries { max: self.max_retries, pauses: self.pauses(), busy_pause: self.busy_pause() }
    }

    /// Waits, or fails as soon as the client is closed.
    pub(crate) async fn pause(&self, length: Duration) -> Result<(), Error> {
        self.namespace.unless_closed(sleep(length).map(Ok)).await
    }

    fn pauses(&self) -> BackOff {
        BackOff { first: self.delay, longest: LONGEST_PAUSE }
    }

    fn busy_pause(&self) -> Duration {
        self.delay.saturating_mul(3).clamp(BUSY_REST, LONGEST_PAUSE)
    }

    /// For what may be repeated even though it may have taken effect.
    pub(crate) async fn run<T, F>(&self, attempt: impl FnMut() -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        self.run_while(Error::is_transient, attempt).await
    }

    /// [`run`](Self::run) for what sends messages, at the pace that the broker has shown it takes.
    pub(crate) async fn run_paced<T, F>(&self, attempt: impl Fn() -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        self.run(|| self.pace.run(&attempt)).await
    }

    /// For what would fail misleadingly, as a lost lock say, if it had taken effect before.
    pub(crate) async fn run_until_sent<T, F>(&self, attempt: impl FnMut() -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let had_no_effect = |error: &Error| error.is_transient() && !is_in_doubt(error);
        self.run_while(had_no_effect, attempt).await
    }

    async fn run_while<T, F>(
        &self,
        may_retry: impl Fn(&Error) -> bool,
        mut attempt: impl FnMut() -> F,
    ) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let mut error = match attempt().await {
            Ok(value) => return Ok(value),
            Err(error) => error,
        };
        let mut pauses = (1..).map(|failures| self.pauses().after(failures));
        let (mut doubt, patient_until) = (None, Instant::now() + BUSY_PATIENCE);
        let (mut retries, mut busy_retries) = (0_u32, 0_u32);
        loop {
            self.busy_answers.fetch_add((error.kind() == ErrorKind::Busy).into(), Relaxed);
            // Waiting for a busy broker must leave the retries for a lost connection.
            let counts_apart = error.kind() == ErrorKind::Busy && self.on_throttling.is_some();
            let count = if counts_apart { &mut busy_retries } else { &mut retries };
            let retry = std::mem::replace(count, count.saturating_add(1));
            let is_extra = retry >= self.max_retries;
            let waits_out = counts_apart && Instant::now() < patient_until;
            if !may_retry(&error) || is_extra && !waits_out {
                break;
            }
            let mut next_pause = || pauses.next().unwrap_or(LONGEST_PAUSE);
            let pause = match error.kind() {
                ErrorKind::Connection | ErrorKind::OutcomeUnknown if retry == 0 => Duration::ZERO,
                // The jitter keeps callers that were refused together from coming back together.
                ErrorKind::Busy => {
                    let rest = self.busy_pause() + self.delay.mul_f32(fastrand::f32());
                    if is_extra { rest } else { next_pause().max(rest) }
                }
                _ => next_pause(),
            };
            let pause = pause.min(LONGEST_PAUSE);
            self.on_throttling.iter().filter(|_| is_extra).for_each(|tell| tell(pause));
            tracing::debug!(%error, ?pause, "trying again");
            if is_in_doubt(&error) {
                doubt = Some(error);
            }
            self.pause(pause).await.map_err(|closed| doubt.clone().unwrap_or(closed))?;
            error = match attempt().await {
                Ok(value) => return Ok(value),
                Err(error) => error,
            };
        }
        Err(keeping_doubt(doubt, error))
    }
}

/// A later attempt that failed must not hide an earlier one that may have worked.
fn keeping_doubt(doubt: Option<Error>, error: Error) -> Error {
    match doubt {
        Some(doubt) if !is_in_doubt(&error) => {
            let text = format!("{doubt}; trying again failed: {error}");
            Error::new(ErrorKind::OutcomeUnknown, text)
        }
        _ => error,
    }
}

fn is_in_doubt(error: &Error) -> bool {
    error.kind() == ErrorKind::OutcomeUnknown
}
