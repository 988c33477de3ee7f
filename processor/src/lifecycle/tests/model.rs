//! Random orders of commands, deliveries, results and faults, with the bounds checked after every
//! step. `MODEL_SEEDS` runs more of them.

use std::{collections::BTreeMap, panic::catch_unwind, time::Duration};

use fastrand::Rng;
use serde_json::json;
use tokio::time::Instant;

use super::rig::{Message, error, flow};
use crate::{config::Flow, health::HealthState, lifecycle::*};

const STEPS: usize = 300;
const SESSIONS: [char; 6] = ['a', 'b', 'c', 'd', 'e', 'f'];

#[test]
fn the_bounds_hold_in_any_order_of_events_and_all_work_resumes_and_ends() {
    let seeds = std::env::var("MODEL_SEEDS").map_or(200, |seeds| seeds.parse().unwrap());
    let fails = |&seed: &u64| catch_unwind(|| Model::new(seed).run()).is_err();
    let failed: Vec<u64> = (0..seeds).filter(fails).take(5).collect();
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
}

/// A link as the broker sees it.
#[derive(Default)]
struct Link {
    /// Missing until it is attached. Without sessions it is always the first.
    session: Option<char>,
    credit: usize,
    is_draining: bool,
    is_probed: bool,
    is_closing: bool,
}

struct Running {
    job: Job<Message>,
    /// Whether its handler has succeeded, once that is known.
    result: Option<bool>,
}

struct Model {
    random: Rng,
    lifecycle: Lifecycle<Message>,
    flow: Flow,
    now: Instant,
    due: Option<Instant>,
    desired: DesiredState,
    concurrency: usize,
    links: BTreeMap<LinkId, Link>,
    jobs: Vec<Running>,
    unanswered_releases: usize,
    delivered: usize,
    /// For each message that the lifecycle has and no job does, its number and whether it is parked.
    held: BTreeMap<String, (usize, bool)>,
}

impl Model {
    fn new(seed: u64) -> Self {
        // The lifecycle draws its jitter from the thread's generator.
        fastrand::seed(seed);
        let mut random = Rng::with_seed(seed);
        let (sessions, concurrency) = (random.bool(), random.usize(1..5));
        let mut options = json!({
            "max_concurrent_calls": concurrency,
            "prefetch_count": random.choice([0, 0, 1, 5]),
            "max_concurrent_sessions": sessions.then_some(concurrency + 1),
            "max_messages_per_session_turn": sessions.then_some(3),
        });
        match random.u8(..6) {
            0 => options["receive_mode"] = json!("receive_and_delete"),
            1 => options["circuit_breaker"] = json!({"failures": 2, "calls": 4}),
            2 => options["max_parked"] = json!(2),
            _ => {}
        }
        let (flow, now) =
            (flow(options, sessions, (random.u8(..3) == 0).then_some(3)), Instant::now());
        Self {
            random,
            lifecycle: Lifecycle::new(flow.clone(), now),
            flow,
            now,
            due: None,
            desired: DesiredState::Stop,
            concurrency,
            links: BTreeMap::new(),
            jobs: Vec::new(),
            unanswered_releases: 0,
            delivered: 0,
            held: BTreeMap::new(),
        }
    }

    fn run(mut self) {
        self.command(DesiredState::Run);
        (0..STEPS).for_each(|_| self.disturb());
        if self.random.bool() {
            self.recover();
        }
        self.close();
    }

    fn disturb(&mut self) {
        let link = self.random.choice(self.links.keys().copied());
        let fault = error(self.random.choice(["connection", "busy", "unauthorized"]).unwrap());
        match (self.random.u8(..100), link) {
            (0..45, Some(link)) => {
                let has_messages = self.random.u8(..4) > 0;
                (0..self.random.u8(1..4)).for_each(|_| self.answer(link, has_messages));
            }
            (45..72, _) if !self.jobs.is_empty() => {
                let (job, succeeds) = (self.random.usize(..self.jobs.len()), self.random.bool());
                self.finish(job, succeeds);
            }
            (72..76, _) => self.answer_releases(),
            (76..82, _) => self.command(DesiredState::Run),
            (82..84, _) => self.command(DesiredState::Stop),
            (84..86, _) => {
                self.concurrency = self.random.usize(1..=self.flow.concurrency);
                self.command(self.desired);
            }
            (86, _) => self.tell(Event::Throttled(Duration::from_secs(2))),
            (87, _) => self.tell(Event::Paused(Duration::from_secs(2))),
            (88..91, Some(link)) if self.links[&link].session.is_none() => {
                self.links.remove(&link);
                self.tell(Event::Opened(link, Err(fault)));
            }
            (88..91, Some(link)) => self.tell(Event::Link(link, LinkNews::Failed(fault))),
            _ => {
                let milliseconds = self.random.choice([100, 100, 1000, 4000, 30_000]).unwrap();
                self.wait(Duration::from_millis(milliseconds));
            }
        }
    }

    /// Once the faults end, nothing stays parked and full concurrency returns.
    fn recover(&mut self) {
        self.concurrency = self.flow.concurrency;
        self.command(DesiredState::Run);
        for second in 0..60 {
            self.answer_all(true);
            while second < 45 && !self.jobs.is_empty() {
                self.finish(0, true);
            }
            self.wait(Duration::from_secs(1));
        }
        let snapshot = self.lifecycle.snapshot();
        assert_eq!((snapshot.state, snapshot.parked), (HealthState::Running, 0));
        assert_eq!(self.jobs.len(), self.concurrency);
    }

    /// With all answered it needs no deadline, and leaves no link and no message.
    fn close(&mut self) {
        self.command(DesiredState::Close);
        for _ in 0..100 {
            if self.lifecycle.report(self.now).is_some() {
                assert!(self.links.values().all(|link| link.session.is_none()), "a link is left");
                return assert!(self.held.is_empty() && self.jobs.is_empty(), "a message is left");
            }
            self.answer_all(false);
            while !self.jobs.is_empty() {
                let succeeds = self.random.bool();
                self.finish(0, succeeds);
            }
        }
        panic!("it did not close");
    }

    fn answer_all(&mut self, has_messages: bool) {
        self.answer_releases();
        for link in Vec::from_iter(self.links.keys().copied()) {
            (0..4).for_each(|_| self.answer(link, has_messages));
        }
    }

    fn answer_releases(&mut self) {
        for _ in 0..std::mem::take(&mut self.unanswered_releases) {
            self.tell(Event::HandedBack { released: true });
        }
    }

    /// The broker does the next thing that the link waits for.
    fn answer(&mut self, id: LinkId, has_message: bool) {
        let has_sessions = self.flow.sessions().is_some();
        let is_free = |session: &char| self.links.values().all(|it| it.session != Some(*session));
        let free = self.random.choice(Vec::from_iter(SESSIONS.into_iter().filter(is_free)));
        let Some(link) = self.links.get_mut(&id) else { return };
        let news = match link.session {
            None if has_sessions && free.is_none() => {
                self.links.remove(&id);
                return self.tell(Event::NoSessionFree(id));
            }
            None => {
                let session = free.filter(|_| has_sessions);
                link.session = session.or(Some(SESSIONS[0]));
                return self.tell(Event::Opened(id, Ok(session.map(String::from))));
            }
            _ if link.is_closing => {
                self.links.remove(&id);
                LinkNews::Closed
            }
            Some(session) if link.credit > 0 && has_message => {
                (link.credit, self.delivered) = (link.credit - 1, self.delivered + 1);
                let name = format!("{session}{}", self.delivered);
                self.held.insert(name.clone(), (self.delivered, false));
                LinkNews::Delivered(Message(name))
            }
            _ if link.is_draining => {
                (link.credit, link.is_draining) = (0, false);
                LinkNews::Drained
            }
            _ if std::mem::take(&mut link.is_probed) => LinkNews::ProbeAnswered,
            _ => return,
        };
        self.tell(Event::Link(id, news));
    }

    /// Ends a job's handler if that still runs, and else the job.
    fn finish(&mut self, at: usize, succeeds: bool) {
        let Running { job, result } = &mut self.jobs[at];
        let Some(succeeded) = *result else {
            let (id, succeeded) = (job.id, succeeds || !self.flow.is_peek_lock);
            let staying = if succeeded { 0 } else { job.messages.len() };
            *result = Some(succeeded);
            if !succeeded {
                let keys = vec![job.messages[0].key()];
                self.lifecycle.judge(
                    FailedMessages { job: id, keys, beside_a_success: false, are_permanent: false },
                    self.now,
                );
            }
            let sent = Concluding { succeeded, removing: succeeded, staying, ..Default::default() };
            return self.tell(Event::Concluding(id, sent));
        };
        let Job { id, messages, .. } = self.jobs.remove(at).job;
        let way = self.random.u8(..4);
        let fates = messages.into_iter().enumerate().map(|(position, message)| {
            if succeeded {
                return Fate::Removed(Some(message.key()));
            } else if position == 0 && way < 2 {
                return if way == 0 { Fate::Returned } else { Fate::Unconfirmed };
            }
            self.held.insert(message.0.clone(), (message.0[1..].parse().unwrap(), position == 0));
            match position {
                0 => message.parked(Duration::from_secs(way.into())),
                _ => Fate::Behind(message),
            }
        });
        let end = JobEnd { fates: fates.collect(), succeeded, ..JobEnd::default() };
        self.tell(Event::JobEnded(id, end));
    }

    fn command(&mut self, desired: DesiredState) {
        self.desired = desired;
        self.tell(Event::Commanded { desired, concurrency: self.concurrency });
    }

    fn wait(&mut self, time: Duration) {
        let end = self.now + time;
        while let Some(due) = self.due.filter(|due| *due <= end) {
            self.now = due;
            self.advance();
        }
        self.now = end;
    }

    fn tell(&mut self, event: Event<Message>) {
        self.lifecycle.handle(event, self.now);
        self.advance();
    }

    fn advance(&mut self) {
        let mut actions = Vec::new();
        self.due = self.lifecycle.advance(self.now, &mut actions);
        assert!(self.due.is_none_or(|due| self.now < due), "it would spin");
        let granted = actions.iter().filter_map(|action| match action {
            Action::Grant(link, _) => Some(*link),
            _ => None,
        });
        let granted = Vec::from_iter(granted);
        actions.into_iter().for_each(|action| self.perform(action));
        granted.into_iter().for_each(|link| self.check_credit(link));
    }

    fn perform(&mut self, action: Action<Message>) {
        match action {
            Action::Open(link, _) => assert!(self.links.insert(link, Link::default()).is_none()),
            Action::Grant(link, credit) => {
                let link = self.link(link);
                assert!(!link.is_draining && !link.is_closing, "credit for a link that takes none");
                link.credit += credit as usize;
            }
            Action::Drain(link) => self.link(link).is_draining = true,
            Action::Probe(link) => self.link(link).is_probed = true,
            Action::Close(link) => self.link(link).is_closing = true,
            Action::Dispatch(job) => self.start(job),
            Action::HandBack(message) => {
                assert!(self.flow.sessions().is_none(), "a release would break a session's order");
                self.unanswered_releases += 1;
                self.held.remove(&message.0).unwrap();
            }
            Action::Discard(message) => {
                assert!(self.flow.is_peek_lock, "a deleted message was dropped with time to spare");
                self.held.remove(&message.0).unwrap();
            }
            _ => {}
        }
    }

    fn link(&mut self, id: LinkId) -> &mut Link {
        self.links.get_mut(&id).unwrap()
    }

    fn start(&mut self, job: Job<Message>) {
        let may_start = self.desired != DesiredState::Stop || !self.flow.is_peek_lock;
        assert!(may_start, "a handler started after a stop");
        assert!(self.jobs.len() < self.concurrency, "too many handlers");
        for Message(name) in &job.messages {
            let (number, _) = self.held.remove(name).unwrap();
            if self.flow.sessions().is_some() {
                let is_sibling = |other: &str| other[..1] == name[..1];
                let passed = self.held.iter().find(|(it, (n, _))| is_sibling(it) && *n < number);
                assert_eq!(passed, None, "{name} overtook it");
                let mut others = self.jobs.iter().map(|it| &it.job.messages[0].0);
                assert!(!others.any(|it| is_sibling(it)), "two jobs in one session");
            }
        }
        self.jobs.push(Running { job, result: None });
    }

    /// Parked messages and those whose settlements have left are beyond the bound.
    fn check_credit(&self, link: LinkId) {
        let (link, has_sessions) = (&self.links[&link], self.flow.sessions().is_some());
        let shares_bound = |name: &str| !has_sessions || name.chars().next() == link.session;
        let waiting =
            self.held.iter().filter(|(_, (_, is_parked))| !is_parked).map(|(name, _)| name);
        let running = self.jobs.iter().filter(|it| it.result.is_none());
        let fresh = running.filter(|it| matches!(it.job.kind, JobKind::Fresh));
        let names = waiting.chain(fresh.flat_map(|it| &it.job.messages).map(|it| &it.0));
        let slots = if has_sessions { 1 } else { self.concurrency };
        let bound = slots * self.flow.batch_size() + self.flow.prefetch_count();
        assert!(link.credit + names.filter(|name| shares_bound(name)).count() <= bound);
    }
}
