//! What the two sources of deliveries, a plain entity and its sessions, have in common.

use std::time::Duration;

use servicebus_message::Error;
use tokio::time::Instant;

use super::{Action, Fate, LinkId, LinkNews, recovery::Recovery};
use crate::options::Options;

/// What the rest of the lifecycle wants of the intake at this moment.
#[derive(Clone, Copy, Debug)]
pub(super) struct Demand {
    /// Whether to keep a link open.
    pub(super) running: bool,
    /// Whether to take new work: running, and not paused by the circuit breaker.
    pub(super) admitting: bool,
    /// Whether the circuit breaker wants one message at a time.
    pub(super) probing: bool,
    /// How many more jobs may start.
    pub(super) free_slots: usize,
    /// How many slots are kept by messages that found no room to park.
    pub(super) slots_kept: usize,
    /// The most messages for one job.
    pub(super) job_size: usize,
    /// Credit and waiting messages beyond this are given back.
    pub(super) room: usize,
    /// Credit is added only up to this, which is lower while the broker or the service is busy.
    pub(super) appetite: usize,
    /// Whether a batch goes out as it is, however small.
    pub(super) flush: bool,
    /// Whether the drain deadline has passed, so that nothing more may start.
    pub(super) cut_off: bool,
}

/// How a job ended, as far as its link is concerned.
pub(super) struct Ended<M> {
    pub(super) fate: Fate,
    /// They are to run again, before all others of the link.
    pub(super) behind: Vec<M>,
    /// How many messages wait for another attempt, in a job of their own.
    pub(super) parked: usize,
}

/// What an intake works with during one step.
pub(super) struct Step<'a, M> {
    pub(super) now: Instant,
    pub(super) options: &'a Options,
    pub(super) recovery: &'a mut Recovery,
    /// How many messages have joined a line.
    pub(super) arrivals: &'a mut u64,
    pub(super) actions: &'a mut Vec<Action<M>>,
}

impl<M> Step<'_, M> {
    pub(super) fn link_works(&mut self, link: LinkId) {
        if self.recovery.link_works(link, self.now) {
            self.actions.push(Action::Recovered);
        }
    }

    pub(super) fn link_failed(&mut self, link: LinkId, error: Error) {
        if let Some(routine) = self.recovery.link_failed(link, &error, self.now) {
            self.actions.push(Action::Fault { error, routine });
        }
    }
}

pub(super) trait Intake<M>: Send {
    fn opened(&mut self, link: LinkId, result: Result<Option<String>, Error>, step: &mut Step<M>);

    fn no_session_free(&mut self, _link: LinkId, _step: &mut Step<M>) {}

    fn hear(&mut self, link: LinkId, news: LinkNews<M>, step: &mut Step<M>);

    fn user_code_ended(&mut self, _link: LinkId, _removing: bool) {}

    fn job_ended(&mut self, _link: LinkId, _ended: Ended<M>, _step: &mut Step<M>) {}

    /// The link's failed messages have found room to park, so it needs no slot.
    fn parked(&mut self, _link: LinkId) {}

    /// Takes parked messages that will have no other attempt, to let go of them as of any that wait.
    fn take_back(&mut self, link: LinkId, messages: Vec<M>, step: &mut Step<M>);

    /// Takes the messages for the next job, if any are ready, and names the link that they hold up.
    fn next_job(&mut self, demand: &Demand, step: &mut Step<M>) -> Option<(LinkId, Vec<M>)>;

    /// When the first message that was fetched ahead will have waited for `wait`.
    fn waited_by(&self, _wait: Duration) -> Option<Instant> {
        None
    }

    /// Brings links and credit in line with `demand`, and gives the time of the next step due.
    fn steer(&mut self, demand: &Demand, step: &mut Step<M>) -> Option<Instant>;

    /// Whether what a pause must withdraw has been withdrawn.
    fn is_quiet(&self) -> bool;

    /// Whether no message waits and no hook runs, so that closing links would disturb nothing.
    fn is_idle(&self) -> bool;

    fn close_links(&mut self, step: &mut Step<M>);

    /// How many links are attached or still closing.
    fn links(&self) -> usize;
}

pub(super) fn earliest<const N: usize>(times: [Option<Instant>; N]) -> Option<Instant> {
    times.into_iter().flatten().min()
}
