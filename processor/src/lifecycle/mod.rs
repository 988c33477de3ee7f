//! Every decision about links, credit, dispatch and closing, as one state machine.
//!
//! It does no I/O and reads no clock. The supervisor tells it what happened with
//! [`handle`](Lifecycle::handle), which only takes note, and then calls
//! [`advance`](Lifecycle::advance), which compares how things are with how they should be. So the
//! order in which events arrive cannot leave it waiting for one that has already come.

mod breaker;
mod closing;
mod credit;
mod event;
mod intake;
mod jobs;
mod plain;
mod recovery;
mod sessions;

use std::time::Duration;

use tokio::time::Instant;

pub use breaker::CircuitBreaker;
pub use closing::CloseReport;
pub(crate) use closing::REPORTING_TIME;
pub(crate) use credit::DRAIN_PATIENCE;
pub(crate) use event::{Action, Event, Fate, Hook, Job, JobId, LinkId, LinkNews, Summary, Wish};

use crate::{
    health::{HealthState, Vitals},
    options::Options,
};
use breaker::{Breaker, Circuit};
use closing::{Closing, Stage};
use intake::{Demand, Intake, Step, earliest};
use jobs::{Jobs, Progress};
use plain::PlainIntake;
use recovery::{Recovery, Status};
use sessions::SessionIntake;

/// How long no credit is given after the broker last said that it is busy. It outlasts the longest
/// pause between two tries of a settlement.
const THROTTLE_PAUSE: Duration = Duration::from_secs(3);

pub(crate) struct Lifecycle<M> {
    options: Options,
    wish: Wish,
    concurrency: usize,
    intake: Box<dyn Intake<M>>,
    recovery: Recovery,
    jobs: Jobs,
    breaker: Option<Breaker>,
    failed_probes: Vec<M>,
    unanswered_releases: usize,
    throttled_until: Option<Instant>,
    /// How many messages may be on their way to the tower service. It grows by one each time the
    /// service is ready straight after a call, and falls to none when it is not.
    lookahead: usize,
    /// How many more messages may be dispatched before the processor closes itself.
    allowance: usize,
    /// Whether closing has just begun, and a batch that was filling has yet to go out.
    flush: bool,
    closing: Option<Closing>,
    cut_off: bool,
    actions: Vec<Action<M>>,
}

macro_rules! step {
    ($lifecycle:ident, $now:ident) => {
        &mut Step {
            now: $now,
            options: &$lifecycle.options,
            recovery: &mut $lifecycle.recovery,
            actions: &mut $lifecycle.actions,
        }
    };
}

impl<M: Send + 'static> Lifecycle<M> {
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
            jobs: Jobs::default(),
            breaker: options.circuit_breaker.map(|settings| Breaker::new(settings, sets_aside)),
            failed_probes: Vec::new(),
            unanswered_releases: 0,
            throttled_until: None,
            lookahead: if options.has_service { 0 } else { usize::MAX },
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
            Event::Opened(link, result) => self.intake.opened(link, result, step!(self, now)),
            Event::AwaitingSession(link) => step!(self, now).link_works(link),
            Event::NoSessionFree(link) => self.intake.no_session_free(link, step!(self, now)),
            Event::Link(link, news) => self.intake.hear(link, news, step!(self, now)),
            Event::HandedBack { released } => {
                self.unanswered_releases -= 1;
                self.tally(|report| match released {
                    true => report.released += 1,
                    false => report.unconfirmed += 1,
                });
            }
            Event::Throttled => self.throttled_until = Some(now + THROTTLE_PAUSE),
            Event::ServiceCalled { job, ready } => {
                self.jobs.reach(job, Progress::Called);
                self.lookahead = if ready { self.lookahead.saturating_add(1) } else { 0 };
            }
            Event::ServiceReady => self.lookahead = self.lookahead.max(1),
            Event::Attempted { job, healthy } => {
                let probe = self.jobs.get(job).is_some_and(|slot| slot.probe);
                if let Some(breaker) = &mut self.breaker {
                    breaker.attempted(healthy, probe, now);
                }
            }
            Event::UserCodeEnded { job, removing, cut_off } => {
                let progress = if cut_off { Progress::CutOff } else { Progress::Settling };
                if let Some(slot) = self.jobs.reach(job, progress) {
                    self.intake.user_code_ended(slot.link, removing);
                }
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
        self.dispatch(now);
        let demand = self.demand();
        let intake_due = self.intake.steer(&demand, step!(self, now));
        if !(demand.admitting && demand.probing) {
            self.actions.extend(self.failed_probes.drain(..).map(Action::HandBack));
        }
        self.count_given_back();
        if self.allowance == 0 && self.jobs.count() == 0 && self.closing.is_none() {
            self.actions.push(Action::Exhausted);
        }
        if let Some((stage, _)) = stage {
            self.close(stage, now);
        }
        self.count_possibly_lost();
        actions.append(&mut self.actions);
        let breaker_due = self.breaker.as_ref().and_then(Breaker::deadline);
        let stage_due = stage.and_then(|(_, end)| end);
        earliest([intake_due, breaker_due, stage_due, self.throttled_until])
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

    pub(crate) fn vitals(&self) -> Vitals {
        let (state, cause) = match (self.wish, &self.recovery.status) {
            (Wish::Stop, _) => (HealthState::Stopped, None),
            (Wish::Close | Wish::CloseNow, _) => (HealthState::Closing, None),
            // With sessions nothing is attempted during a pause, so its fault could not clear.
            _ if self.options.sessions && self.is_paused() => (HealthState::CircuitOpen, None),
            (_, Status::Connecting) => (HealthState::Connecting, None),
            (_, Status::Down { cause, .. }) => (HealthState::Recovering, Some(cause.clone())),
            _ if self.circuit() != Circuit::Closed => (HealthState::CircuitOpen, None),
            _ if self.throttled_until.is_some() => (HealthState::Throttled, None),
            _ => (HealthState::Running, None),
        };
        Vitals {
            state,
            cause,
            paused: self.wish != Wish::Run || self.is_paused(),
            quiet: self.is_quiet(),
            in_handlers: self.jobs.messages_in_user_code(),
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

    fn is_admitting(&self) -> bool {
        self.wish == Wish::Run && !self.is_paused() && self.allowance > 0
    }

    fn demand(&self) -> Demand {
        let running = self.wish == Wish::Run;
        let admitting = self.is_admitting();
        let probing = matches!(self.circuit(), Circuit::Probing { .. });
        let bound = self.concurrency * self.options.batch_size() + self.options.prefetch_count;
        let mut free_slots = self.concurrency.saturating_sub(self.jobs.count());
        let mut room = match self.options.sessions {
            true => usize::MAX,
            false => bound.saturating_sub(self.jobs.messages_in_user_code()),
        };
        if probing {
            free_slots = free_slots.min(usize::from(!self.jobs.has_probe()));
            room = free_slots;
        }
        let room = if admitting { room.min(self.allowance) } else { 0 };
        let lookahead = self.lookahead.saturating_sub(self.jobs.messages(Progress::Dispatched));
        Demand {
            running,
            admitting,
            probing,
            free_slots: if self.cut_off { 0 } else { free_slots },
            room,
            appetite: if self.throttled_until.is_some() { 0 } else { room.min(lookahead) },
            flush: self.flush,
            cut_off: self.cut_off,
        }
    }

    fn dispatch(&mut self, now: Instant) {
        while let demand @ Demand { free_slots: 1.., probing: probe, .. } = self.demand()
            && let Some((link, messages)) = self.intake.next_job(&demand, step!(self, now))
        {
            let id = self.jobs.start(link, messages.len(), probe, now);
            if self.options.max_messages.is_some() {
                self.allowance = self.allowance.saturating_sub(messages.len());
            }
            self.actions.push(Action::Dispatch(Job { id, messages, probe }));
            if let Some(breaker) = &mut self.breaker {
                breaker.probe_started();
            }
        }
        self.flush = false;
    }

    fn job_ended(&mut self, job: JobId, mut summary: Summary<M>, now: Instant) {
        let Some(slot) = self.jobs.end(job) else {
            return;
        };
        self.intake.job_ended(slot.link, summary.fate, step!(self, now));
        self.failed_probes.append(&mut summary.set_aside);
        if let Some(breaker) = self.breaker.as_mut().filter(|_| slot.probe) {
            breaker.await_next_probe(now);
        }
        self.tally(|report| {
            report.finished += summary.finished;
            report.released += summary.released;
            report.cut_off += summary.cut_off;
            report.unconfirmed += summary.unconfirmed;
        });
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
