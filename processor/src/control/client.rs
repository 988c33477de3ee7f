//! The handle through which a processor is started, stopped, closed and watched.

use std::{fmt, sync::Arc, time::Duration};

use futures::{Stream, stream};
use servicebus_message::{Error, ErrorKind};
use tokio::time::timeout;

use super::Control;
use crate::{
    health::{Health, HealthState},
    lifecycle::{CloseReport, DRAIN_PATIENCE, DesiredState},
};

/// Time for a drain, and then for the releases that follow it.
const STOP_PATIENCE: Duration = DRAIN_PATIENCE.saturating_add(Duration::from_secs(1));

/// Runs a handler over the messages of one queue or subscription.
///
/// [`start`](Self::start), [`stop`](Self::stop) and [`close`](Self::close) do nothing until they
/// are polled, go on if they are dropped after that, and may be called at any time from any task.
///
/// Clones are the same processor. Dropping the last one cuts its handlers off at once, so close it
/// first. The handle that a context gives does not count as one.
///
/// The [crate's example](crate) builds and runs one.
#[derive(Clone)]
pub struct ProcessorAsyncClient {
    control: Arc<Control>,
    _owner: Option<Arc<Owner>>,
}

struct Owner(Arc<Control>);

impl Drop for Owner {
    fn drop(&mut self) {
        if self.0.is_meant_to_run() {
            let entity = &self.0.entity_path;
            tracing::warn!(
                entity,
                "a running processor was dropped, so it closes and cuts its handlers off"
            );
        }
        self.0.set_desired(DesiredState::CloseNow);
    }
}

impl ProcessorAsyncClient {
    pub(crate) fn owning(control: Arc<Control>) -> Self {
        Self { _owner: Some(Arc::new(Owner(Arc::clone(&control)))), control }
    }

    pub(crate) fn borrowing(control: &Arc<Control>) -> Self {
        Self { control: Arc::clone(control), _owner: None }
    }

    /// Starts, runs until `shutdown` resolves or the processor is closed elsewhere, and closes.
    ///
    /// It fails only where [`start`](Self::start) does.
    pub async fn run_until(&self, shutdown: impl IntoFuture) -> Result<CloseReport, Error> {
        self.start().await?;
        tokio::select! {
            report = self.closed() => Ok(report),
            _ = shutdown.into_future() => Ok(self.close().await),
        }
    }

    /// Starts or resumes processing, and returns without waiting for the broker.
    ///
    /// A broker fault does not fail this: it goes to the error handler and to
    /// [`health`](Self::health). It fails with [`Closed`](ErrorKind::Closed) once closing has begun.
    pub async fn start(&self) -> Result<(), Error> {
        let asked = self.control.set_desired(DesiredState::Run);
        if asked.desired != DesiredState::Run {
            return Err(Error::new(
                ErrorKind::Closed,
                "the processor is closed, and cannot start again",
            ));
        }
        self.control.launch();
        self.control.status_where(|status| status.heard >= asked.number).await;
        Ok(())
    }

    /// Pauses intake, and hands back what no handler has been given, with its delivery count unchanged.
    ///
    /// Running handlers go on and settle; this never waits for them. It waits for the broker to
    /// take the credit and the messages back, for 4 s at most.
    pub async fn stop(&self) {
        let asked = self.control.set_desired(DesiredState::Stop);
        if self.control.is_launched() {
            let stopped = self.control.status_where(|status| {
                status.heard >= asked.number
                    && (status.snapshot.quiet || !status.snapshot.takes_no_work)
            });
            let _ = timeout(STOP_PATIENCE, stopped).await;
        }
    }

    /// Stops intake, waits for accepted handlers up to the drain timeout, and closes the links.
    ///
    /// It returns within the drain timeout plus 5 s, whatever the network does. Awaited inside one
    /// of this processor's handlers or hooks, it starts closing and returns an empty report at once.
    ///
    /// A task that a handler has spawned is not known as such. There, call
    /// [`request_close`](Self::request_close), or the handler would wait for itself until it is cut
    /// off.
    pub async fn close(&self) -> CloseReport {
        self.request_close();
        match self.control.is_calling() {
            true => CloseReport::default(),
            false => self.closed().await,
        }
    }

    /// Begins what [`stop`](Self::stop) does, without waiting.
    pub fn request_stop(&self) {
        self.control.set_desired(DesiredState::Stop);
    }

    /// Begins what [`close`](Self::close) does, without waiting.
    pub fn request_close(&self) {
        self.control.set_desired(DesiredState::Close);
    }

    /// Waits until closing has begun, without asking for it.
    pub(crate) async fn stopping(&self) {
        let closing = [HealthState::Closing, HealthState::Closed];
        self.control.status_where(|status| closing.contains(&status.snapshot.state)).await;
    }

    /// Waits until the processor has closed, without asking it to.
    pub async fn closed(&self) -> CloseReport {
        self.control
            .status_where(|status| status.snapshot.state == HealthState::Closed)
            .await
            .report
    }

    /// Sets how many handlers may run at once, from 1 to the `max_concurrent_calls` it was built with.
    ///
    /// Lowering it cancels nothing: running handlers finish, and fewer take their place.
    pub fn set_concurrency(&self, concurrency: usize) -> Result<(), Error> {
        let most = self.control.max_concurrency;
        if !(1..=most).contains(&concurrency) {
            let text = format!(
                "concurrency must be from 1 to max_concurrent_calls ({most}), not {concurrency}"
            );
            return Err(Error::new(ErrorKind::InvalidArgument, text));
        }
        self.control.amend(|command| command.concurrency = concurrency);
        Ok(())
    }

    /// The processor's state and counts at this moment.
    pub fn health(&self) -> Health {
        self.control.health()
    }

    /// The health now, and again whenever its state or the kind of its cause changes.
    ///
    /// A slow reader sees only the latest. The stream ends after [`HealthState::Closed`].
    pub fn health_changes(&self) -> impl Stream<Item = Health> + Send + Unpin + use<> {
        let start = (Arc::clone(&self.control), None);
        Box::pin(stream::unfold(start, |(control, last)| async move {
            let headline =
                |state, cause: &Option<Error>| Some((state, cause.as_ref().map(Error::kind)));
            if last == headline(HealthState::Closed, &None) {
                return None;
            }
            let status = control
                .status_where(|status| {
                    headline(status.snapshot.state, &status.snapshot.cause) != last
                })
                .await;
            let health = control.health_with(&status.snapshot);
            let seen = headline(health.state, &health.cause);
            Some((health, (control, seen)))
        }))
    }

    /// Waits for a health that meets `condition`, which may look at the counts too.
    ///
    /// It gives `None` if the processor closes first.
    pub async fn wait_for_health(
        &self,
        mut condition: impl FnMut(&Health) -> bool,
    ) -> Option<Health> {
        loop {
            let progress = self.control.progress.notified();
            let health = self.health();
            if condition(&health) {
                return Some(health);
            } else if health.state == HealthState::Closed {
                return None;
            }
            progress.await;
        }
    }

    /// The path of the queue or subscription.
    pub fn entity_path(&self) -> &str {
        &self.control.entity_path
    }

    /// The namespace's host name.
    pub fn namespace(&self) -> &str {
        &self.control.namespace
    }
}

impl fmt::Debug for ProcessorAsyncClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProcessorAsyncClient")
            .field("entity_path", &self.entity_path())
            .field("state", &self.health().state)
            .finish_non_exhaustive()
    }
}
