//! The one task that owns the lifecycle: it feeds it events, and carries out its actions.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll},
};

use futures::{
    FutureExt, StreamExt,
    channel::mpsc as queue,
    future::join,
    stream::{self, BoxStream},
};
use servicebus_message::{Error, ErrorKind};
use tokio::{
    sync::mpsc,
    time::{Instant, Sleep, sleep_until, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use super::{Command, Held, Pipeline, job, links::Links, user_code::UserCode};
use crate::{
    CloseReport, ErrorContext, ErrorSource,
    handler::HandlerSetup,
    lifecycle::{Action, DesiredState, Event, Fate, Job, Lifecycle, REPORTING_TIME, Summary},
};

/// What waits for the first `start()`.
pub(super) struct Launch {
    pub(super) setup: HandlerSetup,
    pub(super) events: mpsc::UnboundedReceiver<Event<Held>>,
    pub(super) queued_errors: mpsc::Receiver<ErrorContext>,
}

/// Marks the processor as closed however the supervisor ends, so that nobody waits for ever.
struct EndGuard(Arc<Pipeline>, CloseReport);

impl Drop for EndGuard {
    fn drop(&mut self) {
        self.0.end(self.1);
    }
}

impl Launch {
    pub(super) fn spawn(self, pipeline: &Arc<Pipeline>) {
        let mut guard = EndGuard(Arc::clone(pipeline), CloseReport::default());
        let user_code = Arc::new(UserCode::new(pipeline, self.setup));
        let supervisor = Supervisor::new(&user_code, self.events);
        tokio::spawn(async move {
            let throttling = Arc::clone(&guard.0).pass_on_throttling();
            let _upkeep = spawn(join(supervisor.links.keep_locks(), throttling));
            let errors = spawn(user_code.report_queued(self.queued_errors));
            guard.1 = supervisor.run().await;
            guard.0.ended.cancel();
            let _ = timeout(REPORTING_TIME, join(errors, guard.0.close_outlets())).await;
            drop(guard);
        });
    }
}

pub(super) fn spawn<T: Send + 'static>(
    task: impl Future<Output = T> + Send + 'static,
) -> AbortOnDropHandle<T> {
    AbortOnDropHandle::new(tokio::spawn(task))
}

struct Supervisor {
    pipeline: Arc<Pipeline>,
    user_code: Arc<UserCode>,
    lifecycle: Lifecycle<Held>,
    links: Links,
    commands: BoxStream<'static, Command>,
    heard: u64,
    inbox: mpsc::UnboundedReceiver<Event<Held>>,
    dispatched: queue::UnboundedSender<Job<Held>>,
    ended_jobs: BoxStream<'static, Event<Held>>,
    /// The kind of the current outage's last fault, and how often it has come in a row.
    repeats: Option<(ErrorKind, u64)>,
}

impl Supervisor {
    fn new(user_code: &Arc<UserCode>, inbox: mpsc::UnboundedReceiver<Event<Held>>) -> Self {
        let pipeline = Arc::clone(&user_code.pipeline);
        let mut commands = pipeline.command.subscribe();
        commands.mark_changed();
        let commands = stream::unfold(commands, |mut commands| async {
            commands.changed().await.ok()?;
            let command = *commands.borrow_and_update();
            Some((command, commands))
        });
        let (dispatched, jobs) = queue::unbounded();
        let for_jobs = Arc::clone(user_code);
        let ended_jobs = jobs
            .map(move |job| run_as_task(Arc::clone(&for_jobs), job))
            .buffer_unordered(pipeline.options.max_jobs());
        Self {
            user_code: Arc::clone(user_code),
            lifecycle: Lifecycle::new(pipeline.options.clone(), Instant::now()),
            links: Links::new(&pipeline),
            commands: commands.boxed(),
            heard: 0,
            inbox,
            dispatched,
            ended_jobs: ended_jobs.boxed(),
            repeats: None,
            pipeline,
        }
    }

    async fn run(mut self) -> CloseReport {
        let (mut events, mut actions) = (Vec::new(), Vec::new());
        let mut timer = pin!(sleep_until(Instant::now()));
        let mut due = None;
        loop {
            poll_fn(|task| self.poll_events(task, &mut events, due, timer.as_mut())).await;
            let now = Instant::now();
            for event in events.drain(..) {
                self.lifecycle.handle(event, now);
            }
            due = self.lifecycle.advance(now, &mut actions);
            for action in actions.drain(..) {
                self.perform(action);
            }
            if let Some(report) = self.lifecycle.report(now) {
                return report;
            }
            self.pipeline.publish(self.heard, self.lifecycle.snapshot(now));
        }
    }

    /// Gathers all that has happened, so that one step of the lifecycle serves many messages.
    fn poll_events(
        &mut self,
        task: &mut Context<'_>,
        events: &mut Vec<Event<Held>>,
        due: Option<Instant>,
        mut timer: Pin<&mut Sleep>,
    ) -> Poll<()> {
        if let Poll::Ready(Some(command)) = self.commands.poll_next_unpin(task) {
            self.heard = command.number;
            events.push(Event::Commanded {
                desired: command.desired,
                concurrency: command.concurrency,
            });
        }
        // Through the inbox, a job's end cannot overtake what the job said before.
        while let Poll::Ready(Some(ended)) = self.ended_jobs.poll_next_unpin(task) {
            self.pipeline.tell(ended);
        }
        let _ = self.inbox.poll_recv_many(task, events, usize::MAX);
        self.links.poll_events(task, events);
        match due {
            _ if !events.is_empty() => Poll::Ready(()),
            Some(due) => {
                // Most deadlines only move away, and one early wake-up costs less than many resets.
                if due < timer.deadline() || timer.is_elapsed() {
                    timer.as_mut().reset(due);
                }
                timer.poll(task)
            }
            None => Poll::Pending,
        }
    }

    fn perform(&mut self, action: Action<Held>) {
        match action {
            Action::Open(link, target) => self.links.open(link, target),
            Action::OpenCompanion(link) => self.links.open_companion(link),
            Action::Grant(link, credit) => self.links.grant(link, credit),
            Action::Drain(link) => self.links.drain(link),
            Action::Probe(link) => self.links.probe(link),
            Action::Close(link) => self.links.close(link),
            Action::Forget(link) => self.links.forget(link),
            Action::RunHook(link, hook) => self.links.run_hook(link, hook, &self.user_code),
            Action::Dispatch(job) => drop(self.dispatched.unbounded_send(job)),
            Action::HandBack(held) => self.links.hand_back(held),
            Action::Discard(held) => held.discard(),
            Action::PossiblyLost { messages, cause } => self.possibly_lost(messages, cause),
            Action::CutOff => self.pipeline.cut_off.cancel(),
            Action::Exhausted => drop(self.pipeline.set_desired(DesiredState::Close)),
            Action::Fault { error, routine } => self.fault(error, routine),
            Action::Stalled(cause) => {
                tracing::warn!(entity = self.pipeline.entity_path, "stalled: {cause}");
            }
            Action::Recovered => {
                self.repeats = None;
                self.pipeline.counters.reconnects.raise();
                self.pipeline.telemetry.reconnected();
                tracing::info!(entity = self.pipeline.entity_path, "receiving again");
            }
        }
    }

    fn possibly_lost(&self, messages: usize, cause: Option<Error>) {
        let why = match cause {
            Some(cause) => format!("their link failed: {cause}"),
            None => "the broker did not answer the drain of their link in time".to_owned(),
        };
        let text = format!("up to {messages} messages may have been deleted and lost, since {why}");
        let error = Error::new(ErrorKind::OutcomeUnknown, text);
        self.pipeline.report(ErrorContext::new(&self.pipeline, ErrorSource::Receive, error));
    }

    /// The service closes idle links and moves entities between nodes all the time, so the first
    /// loss of a sound link is no error. A lasting fault is logged at its 1st, 2nd, 4th, ... attempt.
    fn fault(&mut self, error: Error, routine: bool) {
        if routine {
            tracing::info!(entity = self.pipeline.entity_path, %error, "the link ended; attaching again");
            return;
        }
        if error.kind() == ErrorKind::Closed {
            // The client is closed, so no attempt can ever succeed.
            self.pipeline.set_desired(DesiredState::Close);
        }
        let before = self.repeats.filter(|(kind, _)| *kind == error.kind());
        let count = before.map_or(1, |(_, count)| count + 1);
        self.repeats = Some((error.kind(), count));
        if self.user_code.has_error_handler() || count.is_power_of_two() {
            let source = match self.pipeline.options.sessions {
                true => ErrorSource::AcceptSession,
                false => ErrorSource::Receive,
            };
            self.pipeline.report(ErrorContext::new(&self.pipeline, source, error));
        }
    }
}

fn run_as_task(user_code: Arc<UserCode>, job: Job<Held>) -> impl Future<Output = Event<Held>> {
    let (id, unconfirmed) = (job.id, job.messages.len());
    spawn(job::run(user_code, job)).map(move |summary| {
        // Handlers' panics are caught. This is one in the user's `Drop` or `Display`.
        let wrecked = |_| Summary { unconfirmed, ..Summary::new(Fate::Unconfirmed) };
        Event::JobEnded(id, summary.unwrap_or_else(wrecked))
    })
}
