//! Every decision about links, credit, dispatch and closing, as one state machine.
//!
//! It does no I/O and reads no clock. The supervisor tells it what happened with
//! [`handle`](Lifecycle::handle), which takes note, and then calls [`advance`](Lifecycle::advance),
//! which compares how things are with how they should be, and alone hands out actions. So the
//! order in which events arrive cannot leave it waiting for one that has already come.
//!
//! [`demand`] works out how many messages are wanted, within what [`prefetch`] and the [`circuit`]
//! allow. An [`intake`], [`plain`] or of [`sessions`], turns that into links and [`credit`], and
//! keeps the messages [`waiting`]. [`dispatch`] makes [`jobs`] of them, and of the failed ones in
//! [`parking`]. A job that has [`failures`] asks for the [`evidence`] on them.

mod circuit;
mod closing;
mod credit;
mod demand;
mod dispatch;
mod event;
mod evidence;
mod failures;
mod feed;
mod intake;
mod jobs;
mod parking;
mod pause;
mod plain;
mod prefetch;
mod recovery;
mod sessions;
mod snapshot;
mod stall;
#[cfg(test)]
mod tests;
mod waiting;

use std::time::Duration;

use servicebus_message::Error;
use tokio::time::Instant;

pub use closing::CloseReport;
pub(crate) use closing::REPORTING_TIME;
pub(crate) use credit::DRAIN_PATIENCE;
pub(crate) use event::{
    Action, Concluding, Delivered, DesiredState, EXPIRY_MARGIN, Event, FailedMessages, Fate, Hook,
    Job, JobEnd, JobId, JobKind, LinkId, LinkNews, MessageKey, Messages, Parked, Seen,
};

use crate::config::{self, Flow};
use circuit::Circuit;
use closing::Closing;
use evidence::Records;
use intake::{Intake, Shared, earliest};
use jobs::{Jobs, Progress};
use parking::Parking;
use pause::Pause;
use plain::PlainIntake;
use prefetch::Prefetch;
use sessions::SessionIntake;
use stall::{Failing, Stall};

/// How long credit is withheld beyond a busy broker's rest, so that the next try is answered first.
const THROTTLE_MARGIN: Duration = Duration::from_secs(1);

pub(crate) struct Lifecycle<M> {
    shared: Shared<M>,
    desired: DesiredState,
    concurrency: usize,
    intake: Box<dyn Intake<M>>,
    jobs: Jobs,
    parking: Parking<M>,
    /// When a job last started on fresh messages, as opposed to parked ones.
    last_fresh_start: Option<Instant>,
    fresh_had_last_turn: bool,
    /// Sessions have none: a session's next message comes with the answer that it must wait for.
    prefetch: Option<Prefetch>,
    stall: Stall,
    records: Records,
    last_success: Instant,
    circuit: Option<Circuit>,
    /// Whether the broker took what followed the last handler that succeeded.
    settlements_pass: bool,
    outage_is_told: bool,
    undelivered: Option<Error>,
    unanswered_releases: usize,
    /// The broker is busy.
    throttled_until: Option<Instant>,
    /// A dependency is busy.
    pause: Pause,
    held_up_until: Instant,
    /// For how many calls of the tower service messages may be on their way. It grows by one each
    /// time the service is ready at once, and falls to one when it is not.
    service_window: usize,
    /// How many more messages may be dispatched before the processor closes itself.
    messages_left: usize,
    /// Whether closing has just begun, and a batch that was filling has yet to go out.
    flush: bool,
    closing: Option<Closing>,
}

impl<M: Delivered> Lifecycle<M> {
    pub(crate) fn new(flow: Flow, now: Instant) -> Self {
        let intake: Box<dyn Intake<M>> = match flow.intake.clone() {
            config::IntakeKind::Sessions(sessions) => Box::new(SessionIntake::new(sessions, now)),
            config::IntakeKind::Plain { has_retry_queue } => {
                Box::new(PlainIntake::new(has_retry_queue))
            }
        };
        let prefetch = match (flow.prefetch, flow.sessions()) {
            (config::Prefetch::Auto { max_bytes }, None) => {
                Some(Prefetch::new(max_bytes, flow.batch_size(), now))
            }
            _ => None,
        };
        let failures = flow.failures;
        Self {
            desired: DesiredState::Stop,
            concurrency: flow.concurrency,
            intake,
            jobs: Jobs::default(),
            parking: Parking::new(failures.max_parked, now),
            last_fresh_start: None,
            fresh_had_last_turn: false,
            prefetch,
            stall: Stall::default(),
            records: Records::new(now),
            last_success: now,
            circuit: failures.trigger.map(|trigger| Circuit::new(trigger, failures.grace)),
            settlements_pass: true,
            outage_is_told: false,
            undelivered: None,
            unanswered_releases: 0,
            throttled_until: None,
            pause: Pause::None,
            held_up_until: now,
            service_window: if flow.has_service { 1 } else { usize::MAX },
            messages_left: flow.max_messages.unwrap_or(usize::MAX),
            flush: false,
            closing: None,
            shared: Shared::new(flow, now),
        }
    }

    pub(crate) fn handle(&mut self, event: Event<M>, now: Instant) {
        self.pass_time(now);
        match event {
            Event::Commanded { desired, concurrency } => {
                self.concurrency = concurrency;
                self.follow(desired, now);
            }
            Event::Opened(link, result) => {
                // A named session is granted whether it has messages or not.
                let takes_any = self.flow().sessions().is_some_and(|it| it.ids.is_none());
                if result.is_ok() && takes_any {
                    self.stall.activity(Failing::None, now);
                }
                self.intake.opened(link, result, &mut self.shared);
            }
            Event::AwaitingSession(link) => self.intake.awaiting_session(link, &mut self.shared),
            Event::NoSessionFree(link) => self.intake.no_session_free(link, &mut self.shared),
            Event::Link(link, news) => self.link_news(link, news, now),
            Event::HandedBack { released } => self.handed_back(released),
            Event::Confirmed(took) => {
                self.prefetch.iter_mut().for_each(|prefetch| prefetch.confirmed(took, now));
            }
            Event::Throttled(rest) => {
                let until = (now + rest + THROTTLE_MARGIN).max(self.throttled_until.unwrap_or(now));
                self.throttled_until = Some(until);
                self.prefetch.iter_mut().for_each(|prefetch| prefetch.close_until(until));
            }
            Event::ServiceBusy => self.service_window = 1,
            Event::ServiceCalled { job, at_once } => {
                self.jobs.change(job, |job| job.progress = job.progress.max(Progress::Called));
                self.service_window = self.service_window.saturating_add(usize::from(at_once));
            }
            Event::Paused(wait) => {
                self.pause.ask(wait, now);
                self.fresh_had_last_turn = true;
            }
            Event::Undelivered(cause) => self.undelivered = cause,
            Event::Reported(error) => self.stall.reported(error, now),
            Event::AwaitsBroker(job, begins) => {
                let step = if begins { 1 } else { -1 };
                self.jobs.change(job, |job| {
                    job.awaits_broker = job.awaits_broker.saturating_add_signed(step)
                });
            }
            Event::Concluding(job, concluding) => self.concluding(job, concluding, now),
            Event::CallingAgain(job) => self.jobs.resume_user_code(job),
            Event::JobEnded(job, end) => self.job_ended(job, end, now),
        }
    }

    /// Adds what must be done now to `actions`, and tells when to call again if nothing happens.
    pub(crate) fn advance(
        &mut self,
        now: Instant,
        actions: &mut Vec<Action<M>>,
    ) -> Option<Instant> {
        self.pass_time(now);
        self.throttled_until.take_if(|until| *until <= now);
        self.pause.advance(now);
        self.prefetch.iter_mut().for_each(|prefetch| prefetch.output = self.jobs.totals.output);
        let circuit_due = self.watch_failures(now);
        self.cut_off_if_due(now);

        let dispatch_due = self.dispatch(now);
        let prefetch_due = self.watch_prefetched(now);
        let demand = self.demand();
        let intake_due = self.intake.advance(&demand, &mut self.shared);
        let releases = self.shared.actions.iter().filter(|it| matches!(it, Action::HandBack(_)));
        self.unanswered_releases += releases.count();
        if self.messages_left == 0 && self.has_no_work() && self.closing.is_none() {
            self.shared.actions.push(Action::Exhausted);
        }

        let closing_due = self.advance_closing(now);
        let stall_due = self.watch_for_stall(now);
        actions.append(&mut self.shared.actions);
        let own_due =
            earliest([closing_due, stall_due, circuit_due, self.throttled_until, self.pause.end()]);
        earliest([dispatch_due, prefetch_due, intake_due, own_due])
    }

    pub(crate) fn has_jobs(&self) -> bool {
        self.jobs.count() > 0
    }

    fn pass_time(&mut self, now: Instant) {
        if now > self.shared.now && self.is_held_up() {
            self.held_up_until = now;
        }
        self.shared.now = now;
    }

    fn follow(&mut self, desired: DesiredState, now: Instant) {
        if desired == DesiredState::Run && self.desired == DesiredState::Stop {
            self.intake.restart(now);
        }
        if desired >= DesiredState::Close && self.closing.is_none() {
            self.flush = self.flow().batch.is_some() && self.is_admitting();
            self.closing = Some(Closing::new(self.flow().drain_timeout, now));
        }
        if let (DesiredState::CloseNow, Some(closing)) = (desired, &mut self.closing) {
            closing.hurry(now);
        }
        self.desired = desired;
    }

    fn link_news(&mut self, link: LinkId, news: LinkNews<M>, now: Instant) {
        match &news {
            LinkNews::Delivered(message) => {
                self.stall.activity(Failing::None, now);
                self.prefetch.iter_mut().for_each(|prefetch| prefetch.delivered(message.size()));
            }
            LinkNews::Failed(_) => self.parking.sweep_soon(now),
            _ => {}
        }
        self.intake.link_news(link, news, &mut self.shared);
    }

    fn flow(&self) -> &Flow {
        &self.shared.flow
    }

    fn is_running(&self) -> bool {
        self.desired == DesiredState::Run
    }

    /// A pause never keeps a processor that is closing from its deleted messages.
    fn is_paused(&self) -> bool {
        self.pause.end().is_some() && self.is_running()
    }

    fn is_admitting(&self) -> bool {
        let probes = self.circuit.as_ref().and_then(Circuit::probes_left);
        self.is_running() && probes != Some(0) && self.messages_left > 0
    }

    fn has_no_work(&self) -> bool {
        !self.has_jobs() && self.parking.is_empty()
    }

    /// Whether all credit is withdrawn and all releases are answered, as far as a stop asks that.
    fn is_quiet(&self) -> bool {
        self.intake.is_quiet() && self.unanswered_releases == 0
    }
}
