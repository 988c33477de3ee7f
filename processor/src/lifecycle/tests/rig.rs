//! A lifecycle with a clock of its own, which is told and answers in words.
//!
//! A step is a command, `wait` and its seconds, a question, or news of a link (`#0`) or of the job
//! that has a message (`a`). Several steps are joined by commas, and so are the actions that follow.

use std::time::Duration;

use serde_json::Value;
use servicebus_message::{Error, ErrorKind};
use servicebus_settlement::{Evidence, Target};
use tokio::time::Instant;

use crate::{
    config::{Batch, Config, Flow, Shape},
    health::ParkedMessage,
    lifecycle::*,
};

/// A name of one letter, or of a session's letter and a number.
pub struct Message(pub String);

impl Delivered for Message {
    fn is_lost(&self) -> bool {
        false
    }

    /// A name in capitals is that of a message of 100 MiB.
    fn size(&self) -> usize {
        if self.0.starts_with(char::is_uppercase) { 100 << 20 } else { 1 }
    }

    fn sequence_number(&self) -> i64 {
        self.0[1..].parse().unwrap_or_default()
    }
}

impl Message {
    pub fn key(&self) -> MessageKey {
        MessageKey::from_str_radix(&self.0, 36).unwrap()
    }

    pub fn parked(self, delay: Duration) -> Fate<Self> {
        let shown = ParkedMessage {
            message_id: None,
            session_id: None,
            next_attempt: 2,
            age: Duration::ZERO,
            last_error: error("handler"),
        };
        let key = self.key();
        let parked = Parked { message: self, key, delay, keeps_slot: false, expires: None, shown };
        Fate::Parked(Box::new(parked))
    }
}

pub fn error(name: &str) -> Error {
    use ErrorKind::*;
    let kinds = [Connection, Busy, Unauthorized, SessionLockLost, SessionCannotBeLocked, Handler];
    Error::new(kinds.into_iter().find(|kind| kind.as_str() == name).unwrap(), name)
}

/// The flow of a processor with these settings. A batch waits for 10 s.
pub fn flow(options: Value, sessions: bool, batch: Option<usize>) -> Flow {
    let shape = Shape {
        entity: "jobs".into(),
        is_service_bus: true,
        sessions,
        atomic: false,
        batch: batch.map(|max_messages| Batch { max_messages, max_wait: Duration::from_secs(10) }),
        has_service: false,
        has_session_hooks: false,
        has_unit_of_work: false,
    };
    Config::new(&serde_json::from_value(options).unwrap(), &shape).unwrap().flow
}

pub fn plain(options: Value) -> Rig {
    Rig::new(flow(options, false, None))
}

pub fn sessions(options: Value) -> Rig {
    Rig::new(flow(options, true, None))
}

pub struct Rig {
    lifecycle: Lifecycle<Message>,
    began: Instant,
    now: Instant,
    due: Option<Instant>,
    desired: DesiredState,
    concurrency: usize,
    jobs: Vec<Job<Message>>,
    said: Vec<String>,
}

impl Rig {
    pub fn new(flow: Flow) -> Self {
        let now = Instant::now();
        Self {
            concurrency: flow.concurrency,
            lifecycle: Lifecycle::new(flow, now),
            began: now,
            now,
            due: None,
            desired: DesiredState::Stop,
            jobs: Vec::new(),
            said: Vec::new(),
        }
    }

    #[track_caller]
    pub fn play(&mut self, script: &[(&str, &str)]) -> &mut Self {
        let played: Vec<_> = script.iter().map(|(steps, _)| self.take(steps)).collect();
        let rows = script.iter().zip(played).filter(|((_, expected), said)| expected != said);
        let wrong: Vec<_> = rows.map(|(row, said)| format!("{row:?}, but {said:?}")).collect();
        assert!(wrong.is_empty(), "{}", wrong.join("\n"));
        self
    }

    pub fn take(&mut self, steps: &str) -> String {
        steps.split(", ").for_each(|step| self.step(&Vec::from_iter(step.split(' '))));
        std::mem::take(&mut self.said).join(", ")
    }

    /// Goes to the next deadline, and tells how far off that was.
    pub fn wait_for_deadline(&mut self) -> Duration {
        let wait = self.due.unwrap() - self.now;
        self.now += wait;
        self.advance("");
        wait
    }

    fn step(&mut self, words: &[&str]) {
        match *words {
            ["start"] => self.command(DesiredState::Run),
            ["stop"] => self.command(DesiredState::Stop),
            ["close"] => self.command(DesiredState::Close),
            ["drop"] => self.command(DesiredState::CloseNow),
            ["concurrency", slots] => {
                self.concurrency = slots.parse().unwrap();
                self.command(self.desired);
            }
            ["wait", seconds] => self.wait(Duration::from_secs_f64(seconds.parse().unwrap())),
            ["busy"] => self.tell(Event::Throttled(Duration::from_secs(2))),
            ["pause", seconds] => {
                self.tell(Event::Paused(Duration::from_secs(seconds.parse().unwrap())));
            }
            ["released"] => self.tell(Event::HandedBack { released: true }),
            ["not", "released"] => self.tell(Event::HandedBack { released: false }),
            ["state?"] => self.said.push(self.lifecycle.snapshot().state.to_string()),
            ["quiet?"] => self.said.push(self.lifecycle.snapshot().quiet.to_string()),
            ["report?"] => {
                let report = self.lifecycle.report(self.now);
                self.said.push(report.map_or("none".into(), |report| report.to_string()));
            }
            [subject, ref news @ ..] => match subject.strip_prefix('#') {
                Some(link) => self.link_news(link.parse().unwrap(), news),
                None => self.job_news(subject, news),
            },
            [] => unreachable!(),
        }
    }

    fn command(&mut self, desired: DesiredState) {
        self.desired = desired;
        self.tell(Event::Commanded { desired, concurrency: self.concurrency });
    }

    fn wait(&mut self, time: Duration) {
        let end = self.now + time;
        while let Some(due) = self.due.filter(|due| *due <= end) {
            self.now = due;
            self.advance(&format!("at {:?} ", due - self.began));
        }
        self.now = end;
    }

    fn link_news(&mut self, link: LinkId, words: &[&str]) {
        let news = |news| Event::Link(link, news);
        let event = match *words {
            ["delivers", ref names @ ..] => {
                for name in names {
                    let message = Message(name.to_string());
                    self.lifecycle.handle(news(LinkNews::Delivered(message)), self.now);
                }
                return self.advance("");
            }
            ["opened"] => Event::Opened(link, Ok(None)),
            ["holds", session] => Event::Opened(link, Ok(Some(session.into()))),
            ["refused", kind] => Event::Opened(link, Err(error(kind))),
            ["waits"] => Event::AwaitingSession(link),
            ["finds", "none"] => Event::NoSessionFree(link),
            ["drained"] => news(LinkNews::Drained),
            ["answers"] => news(LinkNews::ProbeAnswered),
            ["fails", kind] => news(LinkNews::Failed(error(kind))),
            ["closed"] => news(LinkNews::Closed),
            ["let", "go"] => news(LinkNews::ReleaseRequested),
            _ => panic!("no such news of a link: {words:?}"),
        };
        self.tell(event);
    }

    fn job_news(&mut self, name: &str, words: &[&str]) {
        let at = self.jobs.iter().position(|job| job.messages[0].0 == name);
        let at = at.unwrap_or_else(|| panic!("{name} is in no job at {words:?}; {:?}", self.said));
        let (id, sent) = (self.jobs[at].id, Concluding::default());
        match *words {
            ["succeeds"] => {
                let removal = Concluding { succeeded: true, removing: true, ..sent };
                self.tell(Event::Concluding(id, removal));
            }
            ["removed"] => self.end(at, true, |message| Fate::Removed(Some(message.key()))),
            ["unconfirmed"] => self.end(at, false, |_| Fate::Unconfirmed),
            ["completed"] => {
                [["succeeds"], ["removed"]].iter().for_each(|it| self.job_news(name, it))
            }
            ["fails"] => {
                let keys = self.jobs[at].messages.iter().map(Message::key).collect();
                let failures =
                    FailedMessages { job: id, keys, beside_a_success: false, are_permanent: false };
                let evidence = self.lifecycle.judge(failures, self.now);
                self.said.extend(evidence.iter().map(|it| format!("{name} is {}", verdict(it))));
                self.advance("");
            }
            ["settling"] => self.tell(Event::Concluding(id, sent)),
            ["returned"] => self.end(at, false, |_| Fate::Returned),
            ["parked", seconds] => {
                let staying = self.jobs[at].messages.len();
                self.tell(Event::Concluding(id, Concluding { staying, ..sent }));
                let delay = Duration::from_secs(seconds.parse().unwrap());
                self.end(at, false, |message| message.parked(delay));
            }
            _ => panic!("no such news of a job: {words:?}"),
        }
    }

    fn end(&mut self, at: usize, succeeded: bool, fate: impl Fn(Message) -> Fate<Message>) {
        let Job { id, messages, .. } = self.jobs.remove(at);
        let fates = messages.into_iter().map(fate).collect();
        self.tell(Event::JobEnded(id, JobEnd { fates, succeeded, ..JobEnd::default() }));
    }

    fn tell(&mut self, event: Event<Message>) {
        self.lifecycle.handle(event, self.now);
        self.advance("");
    }

    fn advance(&mut self, when: &str) {
        let mut actions = Vec::new();
        self.due = self.lifecycle.advance(self.now, &mut actions);
        assert!(self.due.is_none_or(|due| self.now < due), "it would spin");
        for action in actions {
            self.said.push(format!("{when}{}", describe(&action)));
            if let Action::Dispatch(job) = action {
                self.jobs.push(job);
            }
        }
    }
}

fn verdict(evidence: &Evidence) -> &'static str {
    match evidence {
        Evidence { is_circuit_open: true, .. } => "in an outage",
        Evidence { others_succeeded: true, .. } => "to blame",
        Evidence { more_is_at_stake: true, .. } => "spared",
        _ => "alone",
    }
}

fn describe(action: &Action<Message>) -> String {
    match action {
        Action::Open(link, Target::Session(name)) => format!("open #{link} for {name}"),
        Action::Open(link, _) | Action::OpenRetryQueue(link) => format!("open #{link}"),
        Action::Grant(link, credit) => format!("grant #{link} {credit}"),
        Action::Drain(link) => format!("drain #{link}"),
        Action::Probe(link) => format!("probe #{link}"),
        Action::LookAhead(link, from) => format!("look #{link} from {from}"),
        Action::Close(link) => format!("close #{link}"),
        Action::Forget(link) => format!("forget #{link}"),
        Action::RunHook(link, hook) => format!("{hook:?} #{link}"),
        Action::Dispatch(Job { messages, kind, .. }) => {
            let names = Vec::from_iter(messages.iter().map(|it| it.0.as_str())).join("+");
            match kind {
                JobKind::Fresh => format!("run {names}"),
                JobKind::Expiring => format!("expire {names}"),
                JobKind::Parked { is_ending: true, .. } => format!("end {names}"),
                JobKind::Parked { evidence, .. } => {
                    format!("resume {names} {}", verdict(&evidence[0]))
                }
            }
        }
        Action::HandBack(message) => format!("hand back {}", message.0),
        Action::Discard(message) => format!("discard {}", message.0),
        Action::PossiblyLost { messages, .. } => format!("{messages} possibly lost"),
        Action::CutOff => "cut off".into(),
        Action::Exhausted => "exhausted".into(),
        Action::Fault { routine: true, .. } => "routine".into(),
        Action::Fault { error, .. } => format!("report {error}"),
        Action::Recovered => "recovered".into(),
        Action::Stalled(_) => "stalled".into(),
        Action::CircuitOpened(_) => "circuit opens".into(),
        Action::CircuitClosed => "circuit closes".into(),
    }
}
