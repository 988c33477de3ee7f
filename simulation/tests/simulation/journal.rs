//! What a run records. Each run has a thread to itself, and so a journal.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Arguments};
use std::ops::Range;
use std::sync::Once;
use std::time::Duration;
use std::{io, panic};

use servicebus_broker::{Event, Usage};
use servicebus_processor::{CloseReport, ErrorKind, ErrorSource, Health, ReceivedMessage, Uuid};
use servicebus_simulation::Micros;
use tokio::time::Instant;

use crate::episode::Kind;
use crate::handler::number_of;

/// Adds a line to the history, if one is being written.
macro_rules! tell {
    ($($text:tt)*) => { $crate::journal::narrate(format_args!($($text)*)) };
}
pub(crate) use tell;

#[derive(Default)]
pub struct Journal {
    /// By lane.
    pub lanes: Vec<LaneRecord>,
    /// When each episode was in force, with its aftermath.
    pub episodes: Vec<(Kind, Range<Micros>)>,
    pub usage: Usage,
    /// Management requests, attaches, tokens and connections.
    pub other_requests: u64,
    /// When the last episode and the last send had ended.
    pub calm: Micros,
    pub end: Micros,
    pub panics: Vec<String>,
    pub tasks_left: usize,
    pub links_left: u64,
    pub history: Option<Vec<(Micros, String)>>,
    pub start: Option<Instant>,
}

/// All that concerns one queue. A message goes by its number, which its copies share.
#[derive(Default)]
pub struct LaneRecord {
    pub events: Vec<(Micros, Event)>,
    /// The messages whose sending was confirmed.
    pub sent: BTreeSet<usize>,
    pub runs: Vec<Run>,
    /// The sequence numbers of the messages that a handler was told are completed.
    pub confirmed: Vec<(i64, Micros)>,
    pub errors: Vec<(ErrorSource, ErrorKind)>,
    pub closes: Vec<Close>,
    pub samples: Vec<Sample>,
    pub most_at_once: usize,
    pub left_at_calm: usize,
    pub left_at_end: usize,
    pub has_straggled: bool,
    pub dead_letters: Vec<DeadLetter>,
    /// In the order of their arrival.
    pub outputs: Vec<Output>,
    /// The outputs in the queue's transfer dead-letter queue.
    pub stranded: Vec<Output>,
    /// The sequence numbers in each session's state.
    pub states: BTreeMap<String, Vec<i64>>,
    /// The states that the database keeps for each session's next holder.
    pub pending_states: BTreeMap<String, Vec<i64>>,
    /// The sequence numbers of the messages whose work was committed.
    pub commits: BTreeSet<i64>,
    /// The numbers that handlers booked in the store, and that were committed.
    pub bookings: Vec<usize>,
    /// The sequence numbers of the messages whose id the inbox knew from another.
    pub senders_duplicates: BTreeSet<i64>,
}

pub struct DeadLetter {
    pub number: usize,
    pub sequence: i64,
    /// Its `failure-kind`, unless the broker ended it.
    pub kind: Option<String>,
    pub reason: String,
    pub description: String,
}

/// A message that a handler sent, by its input and its place among that input's outputs.
pub struct Output {
    pub number: usize,
    pub sequence: i64,
    pub position: usize,
}

/// One message in one call of a handler.
#[derive(Debug)]
pub struct Run {
    pub processor: usize,
    pub number: usize,
    pub sequence: i64,
    pub delivery_count: u32,
    pub lock_token: Option<Uuid>,
    pub batch_size: usize,
    pub start: Micros,
    /// When the handler began to complete it, or one after it, by hand.
    pub done: Option<Micros>,
    pub end: Micros,
    pub result: Ending,
    pub commit_failed: bool,
}

impl Run {
    /// It counts as cancelled until it is given a result.
    pub fn begin(processor: usize, message: &ReceivedMessage, batch_size: usize) -> Self {
        Self {
            processor,
            number: number_of(message),
            sequence: message.sequence_number(),
            delivery_count: message.delivery_count(),
            lock_token: message.lock_token(),
            batch_size,
            start: now(),
            done: None,
            end: 0,
            result: Ending::Cancelled,
            commit_failed: false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    Succeeded,
    Failed,
    FailedForGood,
    /// What the handler needs was down.
    Outage,
    /// What the handler needs asked it to wait.
    Throttled,
    /// A request of the handler to the broker failed.
    Refused,
    /// Its batch failed as a whole, and did not say for which message.
    Unnamed,
    /// An earlier message of its session's batch failed.
    Skipped,
    /// A layer or the processor ended it.
    Cancelled,
}

pub struct Close {
    pub took: Duration,
    pub report: CloseReport,
    pub health: Health,
}

/// A look at a queue and at the health of its processors.
pub struct Sample {
    pub time: Micros,
    pub available: usize,
    /// Whether no processor's health shows any reason why messages should wait.
    pub looks_idle: bool,
    pub all_are_ready: bool,
    pub all_are_working: bool,
    pub reconnects: u64,
}

thread_local! {
    static JOURNAL: RefCell<Journal> = RefCell::default();
}

pub fn open(lanes: usize, with_history: bool) {
    static HOOKS: Once = Once::new();
    HOOKS.call_once(install_hooks);
    JOURNAL.set(Journal {
        lanes: (0..lanes).map(|_| LaneRecord::default()).collect(),
        history: with_history.then(Vec::new),
        start: Some(Instant::now()),
        ..Journal::default()
    });
}

pub fn close() -> Journal {
    JOURNAL.take()
}

pub fn record<T>(change: impl FnOnce(&mut Journal) -> T) -> T {
    JOURNAL.with_borrow_mut(change)
}

pub fn record_in<T>(lane: usize, change: impl FnOnce(&mut LaneRecord) -> T) -> T {
    record(|journal| change(&mut journal.lanes[lane]))
}

pub fn now() -> Micros {
    record(|journal| journal.start).map_or(0, |start| micros(start.elapsed()))
}

pub fn micros(duration: Duration) -> Micros {
    duration.as_micros() as Micros
}

pub fn seconds(time: Micros) -> f64 {
    time as f64 / 1e6
}

pub fn narrate(text: Arguments<'_>) {
    narrate_at(now(), text);
}

pub fn narrate_at(time: Micros, text: Arguments<'_>) {
    record(|journal| {
        journal.history.iter_mut().for_each(|lines| lines.push((time, text.to_string())));
    });
}

/// Tokio swallows the panic of a task, and a library's log is part of the history.
fn install_hooks() {
    let print = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        let _ = JOURNAL.try_with(|journal| {
            journal.try_borrow_mut().map(|mut journal| journal.panics.push(panic.to_string()))
        });
        print(panic);
    }));
    let log = tracing_subscriber::fmt().with_max_level(tracing::Level::INFO);
    log.without_time().with_target(false).with_ansi(false).with_writer(|| LogLine).init();
}

struct LogLine;

impl io::Write for LogLine {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        tell!("log {}", String::from_utf8_lossy(line).trim());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// An event of the broker, as a line of the history.
pub struct Shown<'a>(pub &'a Event);

impl fmt::Display for Shown<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let event = self.0;
        write!(f, "{:?}", event.kind())?;
        event.entity().map_or(Ok(()), |entity| write!(f, " {entity}"))?;
        event.session_id().map_or(Ok(()), |session| write!(f, " session {session}"))?;
        let message = event.sequence_number().zip(event.delivery_count());
        message.map_or(Ok(()), |(sequence, count)| write!(f, " #{sequence} delivery {count}"))
    }
}
