//! Every decision about links, credit, dispatch and closing, as one state machine.
//!
//! It does no I/O and reads no clock. The supervisor tells it what happened with
//! [`handle`](Lifecycle::handle), which only takes note, and then calls
//! [`advance`](Lifecycle::advance), which compares how things are with how they should be. So the
//! order in which events arrive cannot leave it waiting for one that has already come.
//!
//! [`demand`] works out how many messages are wanted, within what [`prefetch`] and the [`breaker`]
//! allow. An [`intake`], [`plain`] or of [`sessions`], turns that into links and [`credit`], and
//! keeps the messages [`waiting`]. [`dispatch`] makes [`jobs`] of them, and of the failed ones in
//! [`parking`].

mod breaker;
mod closing;
mod credit;
mod demand;
mod dispatch;
mod event;
mod feed;
mod intake;
mod jobs;
mod parking;
mod plain;
mod prefetch;
mod recovery;
mod sessions;
mod snapshot;
mod stall;
mod waiting;

use std::time::Duration;

use tokio::time::Instant;

pub use breaker::CircuitBreaker;
pub use closing::CloseReport;
pub(crate) use closing::REPORTING_TIME;
pub(crate) use credit::DRAIN_PATIENCE;
pub(crate) use event::{
    Action, Delivered, DesiredState, Event, Fate, Hook, Job, JobId, LinkId, LinkNews, Parked,
    Summary,
};

use crate::options::Options;
use breaker::{Breaker, Circuit};
use closing::Closing;
use intake::{Intake, Shared, earliest};
use jobs::{Jobs, Progress};
use parking::Parking;
use plain::PlainIntake;
use prefetch::Prefetch;
use sessions::SessionIntake;
use stall::Stall;

/// How long no credit is given after the broker last said that it is busy. It outlasts the longest
/// pause between two tries of a settlement.
const THROTTLE_PAUSE: Duration = Duration::from_secs(3);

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
    breaker: Option<Breaker>,
    /// They stay locked until the breaker's round ends, so that each probe is another message.
    failed_probes: Vec<M>,
    unanswered_releases: usize,
    throttled_until: Option<Instant>,
    /// For how many calls of the tower service messages may be on their way. It grows by one each
    /// time the service is ready at once, and falls to one when it is not.
    lookahead: usize,
    /// How many more messages may be dispatched before the processor closes itself.
    messages_left: usize,
    /// Whether closing has just begun, and a batch that was filling has yet to go out.
    flush: bool,
    closing: Option<Closing>,
}

impl<M: Delivered> Lifecycle<M> {
    pub(crate) fn new(options: Options, now: Instant) -> Self {
        let intake: Box<dyn Intake<M>> = match options.sessions {
            true => Box::new(SessionIntake::new(options.session_ids.as_deref(), now)),
            false => Box::new(PlainIntake::new(options.retry_queue.is_some())),
        };
        let sets_aside = options.sets_probes_aside();
        let prefetch = || Prefetch::new(options.max_prefetch_bytes(), options.batch_size(), now);
        Self {
            desired: DesiredState::Stop,
            concurrency: options.max_concurrent_calls(),
            intake,
            jobs: Jobs::default(),
            parking: Parking::new(options.max_parked(), now),
            last_fresh_start: None,
            fresh_had_last_turn: false,
            prefetch: (options.auto_prefetch && !options.sessions).then(prefetch),
            stall: Stall::default(),
            breaker: options.circuit_breaker.map(|settings| Breaker::new(settings, sets_aside)),
            failed_probes: Vec::new(),
            unanswered_releases: 0,
            throttled_until: None,
            lookahead: if options.has_service { 1 } else { usize::MAX },
            messages_left: options.max_messages.unwrap_or(usize::MAX),
            flush: false,
            closing: None,
            shared: Shared::new(options, now),
        }
    }

    pub(crate) fn handle(&mut self, event: Event<M>, now: Instant) {
        self.shared.now = now;
        match event {
            Event::Commanded { desired, concurrency } => {
                self.concurrency = concurrency;
                self.follow(desired, now);
            }
            Event::Opened(link, result) => {
                // A named session is granted whether it has messages or not.
                if matches!(result, Ok(Some(_))) && self.options().session_ids.is_none() {
                    self.stall.activity(false, now);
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
            Event::Throttled => {
                let until = *self.throttled_until.insert(now + THROTTLE_PAUSE);
                self.prefetch.iter_mut().for_each(|prefetch| prefetch.close_until(until));
            }
            Event::ServiceBusy => self.lookahead = 1,
            Event::ServiceCalled { job, at_once } => {
                self.jobs.reach(job, Progress::Called);
                self.lookahead = self.lookahead.saturating_add(usize::from(at_once));
            }
            Event::Attempted { job, failed, healthy } => {
                if failed {
                    self.stall.activity(true, now);
                }
                if let (Some(breaker), Some(job)) = (&mut self.breaker, self.jobs.get(job)) {
                    breaker.attempted(healthy, job.probe, job.retries.is_some(), now);
                }
            }
            Event::Reported(error) => self.stall.reported(error),
            Event::Sending { job, may_run_again } => {
                self.let_credit_follow(job, true, 0);
                if !may_run_again {
                    self.user_code_ended(job, Progress::Settling, now);
                }
            }
            Event::UserCodeEnded { job, removing, parking, cut_off } => {
                let progress = if cut_off { Progress::CutOff } else { Progress::Settling };
                self.let_credit_follow(job, removing, parking);
                self.user_code_ended(job, progress, now);
            }
            Event::JobEnded(job, summary) => self.job_ended(job, summary, now),
        }
    }

    /// Adds what must be done now to `actions`, and tells when to call again if nothing happens.
    pub(crate) fn advance(
        &mut self,
        now: Instant,
        actions: &mut Vec<Action<M>>,
    ) -> Option<Instant> {
        self.shared.now = now;
        self.throttled_until.take_if(|until| *until <= now);
        self.breaker.iter_mut().for_each(|breaker| breaker.advance(now));
        self.cut_off_if_due(now);

        let dispatch_due = self.dispatch(now);
        let prefetch_due = self.watch_prefetched(now);
        let demand = self.demand();
        let intake_due = self.intake.advance(&demand, &mut self.shared);
        if !(demand.admitting && demand.probing) {
            self.shared.actions.extend(self.failed_probes.drain(..).map(Action::HandBack));
        }
        let releases = self.shared.actions.iter().filter(|it| matches!(it, Action::HandBack(_)));
        self.unanswered_releases += releases.count();
        if self.messages_left == 0 && self.has_no_work() && self.closing.is_none() {
            self.shared.actions.push(Action::Exhausted);
        }

        let closing_due = self.advance_closing(now);
        let stall_due = self.watch_for_stall(now);
        let breaker_due = self.breaker.as_ref().and_then(|breaker| breaker.next_change(now));
        actions.append(&mut self.shared.actions);
        let own_due = earliest([closing_due, stall_due, breaker_due, self.throttled_until]);
        earliest([dispatch_due, prefetch_due, intake_due, own_due])
    }

    fn follow(&mut self, desired: DesiredState, now: Instant) {
        if desired == DesiredState::Run && self.desired == DesiredState::Stop {
            self.intake.restart(now);
        }
        if desired >= DesiredState::Close && self.closing.is_none() {
            self.flush = self.options().batch.is_some() && self.is_admitting();
            self.closing = Some(Closing::new(self.options().drain_timeout, now));
        }
        if let (DesiredState::CloseNow, Some(closing)) = (desired, &mut self.closing) {
            closing.hurry(now);
        }
        self.desired = desired;
    }

    fn link_news(&mut self, link: LinkId, news: LinkNews<M>, now: Instant) {
        match &news {
            LinkNews::Delivered(message) => {
                self.stall.activity(false, now);
                self.prefetch.iter_mut().for_each(|prefetch| prefetch.delivered(message.size()));
            }
            LinkNews::Failed(_) => self.parking.sweep_soon(now),
            _ => {}
        }
        self.intake.link_news(link, news, &mut self.shared);
    }

    fn options(&self) -> &Options {
        &self.shared.options
    }

    fn circuit(&self) -> Circuit {
        self.breaker.as_ref().map_or(Circuit::Closed, |breaker| breaker.circuit)
    }

    fn is_circuit_open(&self) -> bool {
        matches!(self.circuit(), Circuit::Open { .. })
    }

    fn is_admitting(&self) -> bool {
        self.desired == DesiredState::Run && !self.is_circuit_open() && self.messages_left > 0
    }

    fn has_no_work(&self) -> bool {
        self.jobs.count() == 0 && self.parking.is_empty()
    }

    /// Whether all credit is withdrawn and all releases are answered, as far as a pause asks that.
    fn is_quiet(&self) -> bool {
        self.intake.is_quiet() && self.unanswered_releases == 0
    }
}
