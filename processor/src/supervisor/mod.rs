//! The one task that owns the lifecycle: it feeds it events, and carries out its actions.

mod links;
mod workers;

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll},
    thread,
};

use futures::{
    StreamExt,
    future::{join, join_all},
    stream::{self, BoxStream},
};
use servicebus_message::{Error, ErrorKind};
use servicebus_tracing_glue::KeepOpen;
use tokio::{
    sync::mpsc,
    time::{Instant, Sleep, sleep_until, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    config::{Config, Prefetch},
    control::{Command, Control, ErrorContext, ErrorSource},
    delivery::{Consumer, EntityClient, Held, Mail, Mailbox},
    handler::{HandlerSetup, UserCode},
    lifecycle::{Action, CloseReport, DesiredState, Event, Lifecycle, REPORTING_TIME},
};
use links::Links;
use workers::Workers;

/// A processor that has been built, and waits for its first `start()`.
pub(crate) struct Blueprint {
    pub(crate) config: Config,
    pub(crate) setup: HandlerSetup,
    pub(crate) client: EntityClient,
    pub(crate) retry_client: Option<EntityClient>,
    pub(crate) mailbox: Mailbox,
    pub(crate) mail: mpsc::UnboundedReceiver<Mail>,
}

/// Marks the processor as closed however the supervisor ends, so that nobody waits for ever.
struct EndGuard {
    control: Arc<Control>,
    /// Until it has given its report.
    supervisor: Option<Supervisor>,
    report: CloseReport,
    /// Held while it runs, so that closing the client under it costs its publishers nothing.
    publishing: Option<KeepOpen>,
}

impl Drop for EndGuard {
    fn drop(&mut self) {
        if let Some(mut supervisor) = self.supervisor.take().filter(|_| !thread::panicking()) {
            self.report = supervisor.abort();
        }
        self.publishing = None;
        self.control.end(self.report);
    }
}

impl Blueprint {
    pub(crate) fn launch(self, control: Arc<Control>, errors: mpsc::Receiver<ErrorContext>) {
        let Self { config, setup, client, retry_client, mailbox, mail } = self;
        let publishing = client.telemetry.keep_publishing();
        let consumer = |client| {
            Consumer::new(&control, &mailbox, &config.settling, config.retry_queue.clone(), client)
        };
        let (own, retry_queue) = (consumer(client), retry_client.map(consumer));
        let consumers = Vec::from_iter(retry_queue.iter().chain([&own]).cloned());
        let user_code = Arc::new(UserCode::new(Arc::clone(&own), &config, setup));
        let supervisor = Supervisor::new(&user_code, config, Links::new(own, retry_queue), mail);
        let (supervisor, report) = (Some(supervisor), CloseReport::default());
        let mut guard = EndGuard { control, supervisor, report, publishing };
        tokio::spawn(async move {
            let _upkeep = spawn(join_all(consumers.iter().cloned().map(upkeep)));
            let errors = spawn(Arc::clone(&user_code).report_queued(errors));
            if let Some(supervisor) = &mut guard.supervisor {
                guard.report = supervisor.run().await;
            }
            guard.supervisor = None;
            guard.control.ended.cancel();
            let outputs = join_all(consumers.iter().map(|consumer| consumer.output.close()));
            let flush = join_all(user_code.unit_of_work.iter().map(|store| store.flush()));
            let _ = timeout(REPORTING_TIME, join(errors, join(outputs, flush))).await;
            drop(guard);
        });
    }
}

/// Renews an entity's locks, and watches what became of its committed outputs.
async fn upkeep(consumer: Arc<Consumer>) {
    let watching = async {
        loop {
            let cause = consumer.output.undelivered().await;
            cause.iter().for_each(|cause| {
                consumer.control.report_fault(ErrorSource::Complete, cause.clone())
            });
            consumer.mailbox.tell(Event::Undelivered(cause));
        }
    };
    join(consumer.keep_locks(), watching).await;
}

fn spawn<T: Send + 'static>(
    task: impl Future<Output = T> + Send + 'static,
) -> AbortOnDropHandle<T> {
    AbortOnDropHandle::new(tokio::spawn(task))
}

struct Supervisor {
    control: Arc<Control>,
    user_code: Arc<UserCode>,
    lifecycle: Lifecycle<Held>,
    links: Links,
    commands: BoxStream<'static, Command>,
    heard: u64,
    mail: mpsc::UnboundedReceiver<Mail>,
    workers: Workers,
    /// What a fault of a link is reported as.
    source_of_faults: ErrorSource,
    /// The kind of the current outage's last fault, and how often it has come in a row.
    repeats: Option<(ErrorKind, u64)>,
}

impl Supervisor {
    fn new(
        user_code: &Arc<UserCode>,
        config: Config,
        links: Links,
        mail: mpsc::UnboundedReceiver<Mail>,
    ) -> Self {
        let (control, flow) = (Arc::clone(&user_code.consumer.control), config.flow);
        let mut commands = control.commands();
        commands.mark_changed();
        let commands = stream::unfold(commands, |mut commands| async {
            commands.changed().await.ok()?;
            let command = *commands.borrow_and_update();
            Some((command, commands))
        });
        // Under `auto_prefetch` a job that only waits for the broker has given up its slot.
        let max_jobs =
            if let Prefetch::Auto { .. } = flow.prefetch { usize::MAX } else { flow.concurrency };
        Self {
            control,
            user_code: Arc::clone(user_code),
            source_of_faults: flow
                .sessions()
                .map_or(ErrorSource::Receive, |_| ErrorSource::AcceptSession),
            lifecycle: Lifecycle::new(flow, Instant::now()),
            links,
            commands: commands.boxed(),
            heard: 0,
            mail,
            workers: Workers::new(user_code, max_jobs),
            repeats: None,
        }
    }

    /// Its runtime has shut down under it, so no error handler can be told.
    fn abort(&mut self) -> CloseReport {
        let report = self.lifecycle.abort(Instant::now());
        (0..report.lost).for_each(|_| _ = self.control.counters.lost.raise());
        if !report.is_clean() {
            let entity = &self.control.entity_path;
            tracing::error!(entity, "the runtime shut down under a processor; {report}");
        }
        report
    }

    async fn run(&mut self) -> CloseReport {
        let (mut mail, mut actions) = (Vec::new(), Vec::new());
        let mut timer = pin!(sleep_until(Instant::now()));
        let mut due = None;
        loop {
            poll_fn(|task| self.poll_mail(task, &mut mail, due, timer.as_mut())).await;
            let now = Instant::now();
            for mail in mail.drain(..) {
                match mail {
                    Mail::Event(event) => self.lifecycle.handle(event, now),
                    Mail::Failures(failures, reply) => {
                        let _ = reply.send(self.lifecycle.judge(failures, now));
                    }
                }
            }
            due = self.lifecycle.advance(now, &mut actions);
            for action in actions.drain(..) {
                self.perform(action);
            }
            if !self.lifecycle.has_jobs() {
                self.workers.dismiss_idle();
            }
            if let Some(report) = self.lifecycle.report(now) {
                return report;
            }
            self.control.publish(self.heard, self.lifecycle.snapshot());
        }
    }

    /// Gathers all that has happened, so that one step of the lifecycle serves many messages.
    fn poll_mail(
        &mut self,
        task: &mut Context<'_>,
        mail: &mut Vec<Mail>,
        due: Option<Instant>,
        mut timer: Pin<&mut Sleep>,
    ) -> Poll<()> {
        if let Poll::Ready(Some(Command { desired, number, concurrency })) =
            self.commands.poll_next_unpin(task)
        {
            self.heard = number;
            mail.push(Mail::Event(Event::Commanded { desired, concurrency }));
        }
        self.workers.poll(task);
        let _ = self.mail.poll_recv_many(task, mail, usize::MAX);
        self.links.poll_events(task, |event| mail.push(Mail::Event(event)));
        match due {
            _ if !mail.is_empty() => Poll::Ready(()),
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
        let entity = &self.control.entity_path;
        match action {
            Action::Open(link, target) => self.links.open(link, target),
            Action::OpenRetryQueue(link) => self.links.open_retry_queue(link),
            Action::Grant(link, credit) => self.links.grant(link, credit),
            Action::Drain(link) => self.links.drain(link),
            Action::Probe(link) => self.links.probe(link),
            Action::LookAhead(link, from) => self.links.look_ahead(link, from),
            Action::Close(link) => self.links.close(link),
            Action::Forget(link) => self.links.forget(link),
            Action::RunHook(link, hook) => self.links.run_hook(link, hook, &self.user_code),
            Action::Dispatch(job) => self.workers.dispatch(job),
            Action::HandBack(held) => self.links.hand_back(held),
            Action::Discard(held) => held.discard(),
            Action::PossiblyLost { messages, cause } => self.possibly_lost(messages, cause),
            Action::CutOff => self.control.cut_off.cancel(),
            Action::Exhausted => drop(self.control.set_desired(DesiredState::Close)),
            Action::Fault { error, routine } => self.fault(error, routine),
            Action::Stalled(cause) => tracing::warn!(entity, "stalled: {cause}"),
            Action::CircuitOpened(cause) => {
                let cause = cause.map(|cause| format!(": {cause}")).unwrap_or_default();
                tracing::error!(entity, "messages fail one after another, so intake pauses{cause}");
            }
            Action::CircuitClosed => {
                tracing::info!(entity, "the circuit has closed, and intake goes on")
            }
            Action::Recovered => {
                self.repeats = None;
                self.control.counters.reconnects.raise();
                self.user_code.consumer.telemetry.reconnected();
                tracing::info!(entity, "receiving again");
            }
        }
    }

    fn possibly_lost(&self, messages: usize, cause: Option<Error>) {
        let why = match cause {
            Some(cause) => format!("their link failed: {cause}"),
            None => "the broker did not answer the drain of their link in time".to_owned(),
        };
        let text = format!("up to {messages} messages may have been deleted and lost, since {why}");
        self.control
            .report_fault(ErrorSource::Receive, Error::new(ErrorKind::OutcomeUnknown, text));
    }

    /// The service closes idle links and moves entities between nodes all the time, so the first
    /// loss of a sound link is no error. A lasting fault is logged at its 1st, 2nd, 4th, ... attempt.
    fn fault(&mut self, error: Error, routine: bool) {
        if routine {
            tracing::info!(entity = self.control.entity_path, %error, "the link ended; attaching again");
            return;
        }
        if error.kind() == ErrorKind::Closed {
            // The client is closed, so no attempt can ever succeed.
            self.control.set_desired(DesiredState::Close);
        }
        let before = self.repeats.filter(|(kind, _)| *kind == error.kind());
        let count = before.map_or(1, |(_, count)| count + 1);
        self.repeats = Some((error.kind(), count));
        if self.user_code.has_error_handler() || count.is_power_of_two() {
            self.control.report_fault(self.source_of_faults, error);
        }
    }
}
