//! Every decision about links, credit, dispatch and closing, as one state machine.
//!
//! It does no I/O and reads no clock. The supervisor tells it what happened with
//! [`handle`](Lifecycle::handle), which only takes note, and then calls
//! [`advance`](Lifecycle::advance), which compares how things are with how they should be. So the
//! order in which events arrive cannot leave it waiting for one that has already come.

/// What an intake works with, borrowed field by field so that the intake itself stays free.
macro_rules! step {
    ($lifecycle:ident, $now:ident) => {
        &mut Step {
            now: $now,
            options: &$lifecycle.options,
            recovery: &mut $lifecycle.recovery,
            arrivals: &mut $lifecycle.arrivals,
            actions: &mut $lifecycle.actions,
        }
    };
}

mod breaker;
mod closing;
mod credit;
mod dispatch;
mod event;
mod intake;
mod jobs;
mod parking;
mod plain;
mod prefetch;
mod recovery;
mod sessions;
mod stall;
mod waiting;

use std::time::Duration;

use tokio::time::Instant;

pub use breaker::CircuitBreaker;
pub use closing::CloseReport;
pub(crate) use closing::REPORTING_TIME;
pub(crate) use credit::DRAIN_PATIENCE;
pub(crate) use event::{
    Action, Delivered, Event, Fate, Hook, Job, JobId, LinkId, LinkNews, Parked, Summary, Wish,
};

use crate::{
    health::{HealthState, Vitals},
    options::Options,
};
use breaker::{Breaker, Circuit};
use closing::{Closing, Stage};
use intake::{Intake, Step, earliest};
use jobs::{Jobs, Progress};
use parking::Parking;
use plain::PlainIntake;
use prefetch::Prefetch;
use recovery::{Recovery, Status};
use sessions::SessionIntake;
use stall::{Load, Stall};

/// How long no credit is given after the broker last said that it is busy. It outlasts the longest
/// pause between two tries of a settlement.
const THROTTLE_PAUSE: Duration = Duration::from_secs(3);

pub(crate) struct Lifecycle<M> {
    options: Options,
    wish: Wish,
    concurrency: usize,
    intake: Box<dyn Intake<M>>,
    recovery: Recovery,
    arrivals: u64,
    jobs: Jobs,
    parking: Parking<M>,
    fresh_had_last_turn: bool,
    fresh_precedence_until: Option<Instant>,
    /// Sessions have none: a session's next message comes with the answer that it must wait for.
    prefetch: Option<Prefetch>,
    stall: Stall,
    breaker: Option<Breaker>,
    failed_probes: Vec<M>,
    unanswered_releases: usize,
    throttled_until: Option<Instant>,
    /// For how many calls of the tower service messages may be on their way. It grows by one each
    /// time the service is ready at once, and falls to one when it is not.
    lookahead: usize,
    /// How many more messages may be dispatched before the processor closes itself.
    allowance: usize,
    /// Whether closing has just begun, and a batch that was filling has yet to go out.
    flush: bool,
    closing: Option<Closing>,
    cut_off: bool,
    actions: Vec<Action<M>>,
}

impl<M: Delivered> Lifecycle<M> {
    pub(crate) fn new(options: Options, now: Instant) -> Self {
        let intake: Box<dyn Intake<M>> = match options.sessions {
            true => Box::new(SessionIntake::new(options.session_ids.as_deref(), now)),
            false => Box::new(PlainIntake::new()),
        };
        let sets_aside = options.sets_probes_aside();
        Self {
            wish: Wish::Stop,
            concurrency: options.max_concurrent_calls(),
            intake,
            recovery: Recovery::new(options.monitor_interval),
            arrivals: 0,
            jobs: Jobs::default(),
            parking: Parking::new(options.max_parked(), now),
            fresh_had_last_turn: false,
            fresh_precedence_until: None,
            prefetch: (options.auto_prefetch && !options.sessions)
                .then(|| Prefetch::new(options.max_prefetch_bytes(), options.batch_size(), now)),
            stall: Stall::default(),
            breaker: options.circuit_breaker.map(|settings| Breaker::new(settings, sets_aside)),
            failed_probes: Vec::new(),
            unanswered_releases: 0,
            throttled_until: None,
            lookahead: if options.has_service { 1 } else { usize::MAX },
            allowance: options.max_messages.unwrap_or(usize::MAX),
            flush: false,
            closing: None,
            cut_off: false,
            actions: Vec::new(),
            options,
        }
    }

    pub(crate) fn handle(&mut self, event: Event<M>, now: Instant) {
        match event {
            Event::Wished { wish, concurrency } => {
                self.concurrency = concurrency;
                self.follow(wish, now);
            }
            Event::Opened(link, result) => {
                // A named session is granted whether it has messages or not.
                if matches!(result, Ok(Some(_))) && self.options.session_ids.is_none() {
                    self.stall.activity(false, now);
                }
                self.intake.opened(link, result, step!(self, now));
            }
            Event::AwaitingSession(link) => step!(self, now).link_works(link),
            Event::NoSessionFree(link) => self.intake.no_session_free(link, step!(self, now)),
            Event::Link(link, news) => {
                match &news {
                    LinkNews::Delivered(message) => {
                        self.stall.activity(false, now);
                        self.prefetch.iter_mut().for_each(|it| it.delivered(message.size()));
                    }
                    LinkNews::Failed(_) => self.parking.sweep_soon(now),
                    _ => {}
                }
                self.intake.hear(link, news, step!(self, now));
            }
            Event::HandedBack { released } => {
                self.unanswered_releases -= 1;
                self.tally(|report| match released {
                    true => report.released += 1,
                    false => report.unconfirmed += 1,
                });
            }
            Event::Confirmed(took) => {
                self.prefetch.iter_mut().for_each(|it| it.confirmed(took, now))
            }
            Event::Throttled => {
                self.throttled_until = Some(now + THROTTLE_PAUSE);
                self.prefetch.iter_mut().for_each(|it| it.close_until(now + THROTTLE_PAUSE));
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
                if let (Some(breaker), Some(slot)) = (&mut self.breaker, self.jobs.get(job)) {
                    breaker.attempted(healthy, slot.probe, slot.retries.is_some(), now);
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
                self.let_credit_follow(job, removing, parking);
                self.user_code_ended(
                    job,
                    if cut_off { Progress::CutOff } else { Progress::Settling },
                    now,
                );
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
        self.throttled_until = self.throttled_until.filter(|until| now < *until);
        if let Some(breaker) = &mut self.breaker {
            breaker.advance(now);
        }
        let stage = self.closing.as_ref().map(|closing| closing.stage(now));
        if !self.cut_off && stage.is_some_and(|(stage, _)| stage > Stage::Draining) {
            self.cut_off = true;
            self.actions.push(Action::CutOff);
        }
        if self.flush {
            // A batch that was filling goes out, and the parked messages must not join it.
            self.dispatch(now);
        }
        self.tidy_parking(now);
        let parking_due = self.dispatch(now);
        let prefetch_due = self.watch_prefetched(now);
        let demand = self.demand();
        let intake_due = self.intake.steer(&demand, step!(self, now));
        if !(demand.admitting && demand.probing) {
            self.actions.extend(self.failed_probes.drain(..).map(Action::HandBack));
        }
        self.count_given_back();
        if self.allowance == 0
            && self.jobs.count() == 0
            && self.parking.is_empty()
            && self.closing.is_none()
        {
            self.actions.push(Action::Exhausted);
        }
        if let Some((stage, _)) = stage {
            self.close(stage, now);
        }
        self.count_possibly_lost();
        let stall_due = self.watch_for_stall(now);
        actions.append(&mut self.actions);
        let breaker_due = self.breaker.as_ref().and_then(Breaker::deadline);
        let idle_due = self.breaker.as_ref().and_then(Breaker::idle_from).filter(|due| now < *due);
        let stage_due = stage.and_then(|(_, end)| end);
        earliest([
            intake_due,
            parking_due,
            prefetch_due,
            stall_due,
            breaker_due,
            idle_due,
            stage_due,
            self.throttled_until,
        ])
    }

    /// Whether all credit is withdrawn and all releases are answered, as far as a pause asks that.
    fn is_quiet(&self) -> bool {
        self.intake.is_quiet() && self.unanswered_releases == 0
    }

    /// The report, once closing is over.
    pub(crate) fn report(&self, now: Instant) -> Option<CloseReport> {
        let closing =
            self.closing.as_ref().filter(|closing| closing.stage(now).0 == Stage::Closed)?;
        let mut report = closing.report;
        report.finished += self.jobs.messages(Progress::Settling);
        report.unconfirmed += self.jobs.messages_settling() + self.unanswered_releases;
        report.cut_off += self.jobs.messages_in_user_code() + self.jobs.messages(Progress::CutOff);
        if !self.options.is_peek_lock() {
            report.lost += report.cut_off;
        }
        Some(report)
    }

    pub(crate) fn vitals(&self, now: Instant) -> Vitals {
        let (state, cause) = match (self.wish, &self.recovery.status) {
            (Wish::Stop, _) => (HealthState::Stopped, None),
            (Wish::Close | Wish::CloseNow, _) => (HealthState::Closing, None),
            // With sessions nothing is attempted during a pause, so its fault could not clear.
            _ if self.options.sessions && self.is_paused() => (HealthState::CircuitOpen, None),
            (_, Status::Connecting) => (HealthState::Connecting, None),
            (_, Status::Down { cause, .. }) => (HealthState::Recovering, Some(cause.clone())),
            _ if self.is_holding_back(now) => (HealthState::CircuitOpen, None),
            _ if self.throttled_until.is_some() => (HealthState::Throttled, None),
            _ => (HealthState::Running, None),
        };
        Vitals {
            state,
            cause,
            paused: self.wish != Wish::Run || self.is_paused(),
            quiet: self.is_quiet(),
            prefetch: self.prefetch.as_ref().map_or(self.options.prefetch_count, Prefetch::window),
            stalled: self.stall.cause().cloned(),
            parked: self.parking.parked(),
            parking_full: self.parking.slots_kept() > 0,
            oldest_parked: self.parking.oldest(),
            in_handlers: self.jobs.messages_in_user_code() + self.parking.messages_in_place(),
            settling: self.jobs.messages_settling(),
            sessions: if self.options.sessions { self.intake.links() } else { 0 },
            oldest_start: self.jobs.oldest_start(),
        }
    }

    fn follow(&mut self, wish: Wish, now: Instant) {
        if wish == Wish::Run && self.wish == Wish::Stop {
            self.recovery.restart(now);
        }
        if wish >= Wish::Close && self.closing.is_none() {
            self.flush = self.options.batch.is_some() && self.is_admitting();
            self.closing = Some(Closing::new(self.options.drain_timeout, now));
        }
        if let (Wish::CloseNow, Some(closing)) = (wish, &mut self.closing) {
            closing.hurry(now);
        }
        self.wish = wish;
    }

    fn circuit(&self) -> Circuit {
        self.breaker.as_ref().map_or(Circuit::Closed, |breaker| breaker.circuit)
    }

    fn is_paused(&self) -> bool {
        matches!(self.circuit(), Circuit::Open { .. })
    }

    /// Whether the circuit breaker keeps messages from handlers. Once a pause is over and no message
    /// comes, it does not.
    fn is_holding_back(&self, now: Instant) -> bool {
        let idle_from = self.breaker.as_ref().and_then(Breaker::idle_from);
        self.circuit() != Circuit::Closed && idle_from.is_none_or(|idle| now < idle)
    }

    fn is_admitting(&self) -> bool {
        self.wish == Wish::Run && !self.is_paused() && self.allowance > 0
    }

    fn watch_for_stall(&mut self, now: Instant) -> Option<Instant> {
        if self.wish != Wish::Run {
            self.stall.end();
        }
        let load = match self.jobs.count() {
            0 if self.parking.is_empty() && !self.is_holding_back(now) => Load::None,
            0 => Load::Waiting,
            _ => Load::Handlers,
        };
        let was_stalled = self.stall.cause().is_some();
        let due = self.stall.advance(load, now);
        if let (false, Some(cause)) = (was_stalled, self.stall.cause()) {
            self.actions.push(Action::Stalled(cause.clone()));
        }
        due
    }

    fn count_given_back(&mut self) {
        let mut discarded = 0;
        for action in &self.actions {
            self.unanswered_releases += usize::from(matches!(action, Action::HandBack(_)));
            discarded += usize::from(matches!(action, Action::Discard(_)));
        }
        let peek_lock = self.options.is_peek_lock();
        self.tally(|report| match peek_lock {
            true => report.released += discarded,
            false => report.lost += discarded,
        });
    }

    fn count_possibly_lost(&mut self) {
        let Some(closing) = &mut self.closing else {
            return;
        };
        for action in &self.actions {
            if let Action::PossiblyLost { messages, .. } = action {
                closing.report.possibly_lost += messages;
            }
        }
    }

    fn tally(&mut self, count: impl FnOnce(&mut CloseReport)) {
        if let Some(closing) = &mut self.closing {
            count(&mut closing.report);
        }
    }

    fn close(&mut self, stage: Stage, now: Instant) {
        let all_settled = self.jobs.count() == 0 && self.intake.is_idle() && self.is_quiet();
        if all_settled || stage >= Stage::Detaching {
            self.intake.close_links(step!(self, now));
        }
        if let (true, 0, Some(closing)) = (all_settled, self.intake.links(), &mut self.closing) {
            closing.finish();
        }
    }
}
