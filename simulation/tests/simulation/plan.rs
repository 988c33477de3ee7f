//! All that a seed decides before the run begins. No timeout of the client is among it.

use std::time::Duration;

use servicebus_processor::{ProcessorBuilder, RetryPolicy};

use crate::behaviour::Behaviour;
use crate::dice::Dice;
use crate::episode::{Episode, STORM};
use crate::stage::Network;

pub const BATCH_WAIT: Duration = Duration::from_secs(1);
pub const ATTEMPTS: u32 = 3;
pub const MAX_DELIVERIES: u32 = 10;
pub const LONGEST_RETRY_DELAY: Duration = Duration::from_secs(8);
const MOST_MESSAGES: usize = 120;

#[derive(Debug)]
pub struct Plan {
    /// Without them, clients and processors have no option but the concurrency.
    pub has_options: bool,
    pub network: Network,
    pub backlog_age: Duration,
    /// Whether all processors and senders use one client.
    pub one_client: bool,
    pub max_retries: Option<u32>,
    /// Whether the lanes' stores have one. Only the test of the checks takes it out.
    pub has_inbox: bool,
    /// The same for the states that they keep pending.
    pub has_states: bool,
    pub lanes: Vec<Lane>,
    pub episodes: Vec<Episode>,
}

/// A queue, its messages, and the options of the processors that compete for them.
#[derive(Debug)]
pub struct Lane {
    pub queue: String,
    /// The queue that its handlers send to.
    pub outputs: String,
    /// Whether that queue does.
    pub detects_duplicates: bool,
    pub lock: Duration,
    /// The time to live of a few of its messages, from the start or from their sending.
    life: Option<Duration>,
    pub sessions: Option<Sessions>,
    pub deletes: bool,
    pub processors: usize,
    pub concurrency: usize,
    pub prefetch: usize,
    pub auto_prefetch: bool,
    pub atomic: bool,
    /// Whether its handlers book each message in a unit of work.
    pub has_store: bool,
    pub partitioned: bool,
    pub batch: Option<usize>,
    pub retry: Option<Retry>,
    pub max_parked: Option<usize>,
    pub breaker: bool,
    pub layer: Option<Layer>,
    pub handler: Behaviour,
    pub message_size: usize,
    pub backlog: usize,
    /// How many more messages a client sends during the storm.
    pub trickle: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Sessions {
    pub count: usize,
    pub named: bool,
    pub turn: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Retry {
    /// `abandon_at_once()`
    Off,
    InPlace,
    Parked,
    /// In place, and then parked.
    Tiered,
    Rescheduled,
}

#[derive(Clone, Copy, Debug)]
pub enum Layer {
    ConcurrencyLimit,
    /// It ends the handlers that outlast their locks.
    Timeout,
}

impl Plan {
    pub fn of(seed: u64, has_options: bool) -> Self {
        let dice = Dice::new(seed);
        let network = Network::of(dice);
        let lanes = 0..dice.pick("lanes", &[1, 1, 2]);
        let lanes =
            Vec::from_iter(lanes.map(|it| Lane::of(dice.of("lane", it), it, network, has_options)));
        let seats = Vec::from_iter(lanes.iter().map(|lane| lane.processors));
        let mut episodes = Episode::all(dice, &seats);
        episodes.extend(Episode::refusals(dice, &seats));
        episodes.extend(Episode::outages(dice, &seats));
        Self {
            has_options,
            network,
            backlog_age: dice.secs("backlog age", &[0, 2, 8, 55, 900, 86_400]),
            one_client: dice.one_in("one client", 2),
            max_retries: (has_options && dice.pick("max retries", &[true, false, false]))
                .then_some(0),
            has_inbox: true,
            has_states: true,
            episodes,
            lanes,
        }
    }
}

impl Lane {
    fn of(dice: Dice, number: usize, network: Network, has_options: bool) -> Self {
        let option = |name, times| has_options && dice.one_in(name, times);
        let sessions = dice.one_in("sessions", 2).then(|| Sessions {
            count: dice.pick("session count", &[1, 3, 12]),
            named: option("named", 4),
            turn: option("turn", 2).then_some(2),
        });
        let deletes = option("deletes", 4);
        let has_store = !deletes && option("store", 3);
        let retries = [Retry::InPlace, Retry::Parked, Retry::Tiered, Retry::Rescheduled];
        let retry = match dice.one_in("no retry", 3) {
            true => dice.one_in("at once", 3).then_some(Retry::Off),
            false => Some(dice.pick("retry", &retries[..if sessions.is_some() { 3 } else { 4 }])),
        };
        let retry = retry.filter(|_| has_options && !deletes);
        let auto_prefetch = !deletes && option("auto prefetch", 4);
        let prefetch = dice.pick("prefetch", &[0, 0, 1, 4, 50]);
        let layers = [None, None, Some(Layer::ConcurrencyLimit), Some(Layer::Timeout)];
        let message_size = dice.pick("size", &[16, 16, 1 << 10, 1 << 10, 20 << 10, 200 << 10]);
        // The shortest lock is over before a far broker can be asked to renew it.
        let is_far = network.slowest_round_trip() + network.time_to_send(message_size) * 8
            > Duration::from_millis(500);
        let lock = dice.secs("lock", &[if is_far { 30 } else { 5 }, 30, 60, 60, 300]);
        let mut lane = Self {
            queue: format!("queue-{number}"),
            outputs: format!("outputs-{number}"),
            detects_duplicates: dice.one_in("detects duplicates", 2),
            lock,
            life: (!deletes && dice.one_in("expires", 6))
                .then(|| dice.secs("life", &[20, 200, 900])),
            sessions,
            deletes,
            processors: dice.pick("processors", &[1, 1, 2, 3]),
            concurrency: dice.pick("concurrency", &[1, 2, 8, 32]),
            prefetch: if has_options && !auto_prefetch { prefetch } else { 0 },
            auto_prefetch,
            atomic: !deletes && option("atomic", 3),
            has_store,
            partitioned: dice.one_in("partitioned", 5),
            batch: dice.one_in("batch", 4).then(|| dice.pick("batch size", &[2, 10])),
            retry,
            max_parked: (!deletes && retry.is_none() && option("little parking", 3)).then_some(8),
            breaker: retry != Some(Retry::Off) && option("breaker", 4),
            layer: dice.pick("layer", &layers).filter(|_| has_options),
            handler: Behaviour::of(dice, sessions.is_some(), deletes, lock),
            message_size,
            backlog: 0,
            trickle: 0,
        };
        lane.handler.by_hand.take_if(|_| has_store);
        let at_once = sessions.map_or(usize::MAX, |it| it.count).min(lane.concurrency);
        let fitting = STORM.div_duration_f64(lane.time_per_message(network)) as usize * at_once;
        let messages = fitting.clamp(8, MOST_MESSAGES.min((2 << 20) / message_size));
        lane.backlog = messages * dice.pick("backlog", &[0, 1, 1, 2]) / 2;
        lane.trickle = messages - lane.backlog;
        lane
    }

    /// What one message takes at worst, if it has a session to itself and nothing runs beside it.
    pub fn time_per_message(&self, network: Network) -> Duration {
        let waits = Duration::from_secs(2) + BATCH_WAIT * u32::from(self.batch.is_some());
        let round_trips = 8 + 4 * u32::from(self.handler.has_effects());
        let on_the_way =
            network.slowest_round_trip() * round_trips + network.time_to_send(self.message_size);
        self.handler.work + waits + on_the_way
    }

    pub fn lingering(&self) -> Duration {
        self.lock * 3 / 2
    }

    pub fn batch_size(&self) -> usize {
        self.batch.unwrap_or(1)
    }

    pub fn session_of(&self, number: usize) -> Option<usize> {
        self.sessions.map(|sessions| number / 2 % sessions.count)
    }

    /// How often its sender sends it.
    pub fn times_sent(&self, number: usize) -> usize {
        1 + usize::from(self.has_store && number % 5 == 1 && self.handler.is_healthy(number))
    }

    pub fn life_of(&self, number: usize) -> Option<Duration> {
        self.life.filter(|_| number.is_multiple_of(7))
    }
}

impl Retry {
    pub fn apply(self, builder: ProcessorBuilder) -> ProcessorBuilder {
        let paced = |policy: RetryPolicy, attempts| {
            policy.max_attempts(attempts).max_delay(LONGEST_RETRY_DELAY)
        };
        match self {
            Self::Off => builder.abandon_at_once(),
            Self::InPlace => builder.retry(paced(RetryPolicy::in_place(), ATTEMPTS)),
            Self::Parked => builder.retry(paced(RetryPolicy::parked(), ATTEMPTS)),
            Self::Tiered => (builder.retry(paced(RetryPolicy::in_place(), ATTEMPTS - 1)))
                .then_retry(paced(RetryPolicy::parked(), 1)),
            Self::Rescheduled => builder.retry(paced(RetryPolicy::rescheduled(), ATTEMPTS)),
        }
    }
}
