//! One run: the backlog, the storm, the calm in which all must be settled, and the close.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures::future::join_all;
use futures::stream::{FuturesUnordered, StreamExt};
use servicebus_broker::{EntityHandle, Queue};
use servicebus_processor::{Health, HealthState, Message, ReceivedMessage, ServiceBusClient};
use tokio::runtime::Handle;
use tokio::time::{Instant, sleep, timeout};

use crate::checks::patience;
use crate::dependency::Dependency;
use crate::episode::{Episode, STORM};
use crate::handler::{Handler, number_of};
use crate::journal::{
    self, DeadLetter, Journal, Output, Sample, micros, narrate_at, now, record, record_in, tell,
};
use crate::plan::{Lane, MAX_DELIVERIES, Plan};
use crate::seat::{Seat, Struck};
use crate::stage::{Stage, in_virtual_time};
use crate::store::Database;

const SAMPLING_INTERVAL: Duration = Duration::from_secs(5);
/// Past the longest deadline of the client, nothing of a closed processor may be left.
const CLEARING_TIME: Duration = Duration::from_secs(130);

struct World {
    plan: Arc<Plan>,
    stage: Stage,
    /// By lane.
    queues: Vec<EntityHandle>,
    outputs: Vec<EntityHandle>,
    seats: Vec<Vec<Seat>>,
}

pub fn simulate(seed: u64, plan: &Arc<Plan>, with_history: bool) -> Journal {
    in_virtual_time(seed, async || {
        run(plan.clone(), with_history).await;
        journal::close()
    })
}

async fn run(plan: Arc<Plan>, with_history: bool) {
    let tasks = || Handle::current().metrics().num_alive_tasks();
    let stage = Stage::start(plan.network).await;
    let bus = &stage.bus;
    let tasks_before = tasks();
    let queues = plan.lanes.iter().map(|lane| bus.broker().add_queue(queue(lane)).unwrap());
    let queues = Vec::from_iter(queues);
    let outputs = plan.lanes.iter().map(|lane| bus.broker().add_queue(outputs(lane)).unwrap());
    let outputs = Vec::from_iter(outputs);
    for (lane, queue) in plan.lanes.iter().zip(&queues) {
        queue.send_all(messages(lane, 0..lane.backlog, plan.backlog_age)).unwrap();
    }
    sleep(plan.backlog_age).await;
    journal::open(plan.lanes.len(), with_history);
    let started = bus.now();

    let mut clients = Vec::new();
    let mut client = || {
        if clients.is_empty() || !plan.one_client {
            clients.push(match plan.max_retries {
                Some(retries) => bus.client_builder().max_retries(retries).build().unwrap(),
                None => bus.client(),
            });
        }
        clients[clients.len() - 1].clone()
    };
    let feeder = client();
    let seats = plan.lanes.iter().enumerate().map(|(lane, options)| {
        let database = Arc::new(Database::new(
            lane,
            plan.has_inbox,
            plan.has_states,
            options.handler.failures / 2,
        ));
        let seat = |_| {
            let (client, database) = (client(), database.clone());
            let (dependency, sender) = (Dependency::default(), client.sender(&*options.outputs));
            Seat::new(Handler { plan: plan.clone(), lane, dependency, database, sender }, client)
        };
        (0..options.processors).map(seat).collect()
    });
    let world = World { seats: seats.collect(), plan, stage, queues, outputs };
    tokio::select! {
        biased;
        () = world.storm_and_calm(feeder) => {}
        () = world.keep_sampling() => {}
    }
    join_all(world.seats.iter().flatten().map(Seat::close)).await;
    world.record_totals();
    join_all(clients.iter().map(ServiceBusClient::close)).await;
    sleep(CLEARING_TIME).await;
    world.record_remains(started, tasks() - tasks_before);
}

fn queue(lane: &Lane) -> Queue {
    let queue = Queue::new(&lane.queue).lock_duration(lane.lock).max_delivery_count(MAX_DELIVERIES);
    let queue = if lane.partitioned { queue.partitioned() } else { queue };
    if lane.sessions.is_some() { queue.requires_session() } else { queue }
}

fn outputs(lane: &Lane) -> Queue {
    let (queue, week) = (Queue::new(&lane.outputs), Duration::from_secs(7 * 86_400));
    if lane.detects_duplicates { queue.duplicate_detection(week) } else { queue }
}

fn messages(lane: &Lane, numbers: Range<usize>, wait: Duration) -> impl Iterator<Item = Message> {
    numbers.flat_map(move |number| vec![message(lane, number, wait); lane.times_sent(number)])
}

/// Its time to live begins to count after `wait`.
fn message(lane: &Lane, number: usize, wait: Duration) -> Message {
    let message = Message::new(vec![b'x'; lane.message_size]).with_subject(number.to_string());
    let message = message.with_message_id(number.to_string());
    let message = match lane.life_of(number) {
        Some(life) => message.with_time_to_live(wait + life),
        None => message,
    };
    match lane.session_of(number) {
        Some(session) => message.with_session_id(session.to_string()),
        // In a transaction, a retry copy can join its original's partition only by a key.
        None if lane.atomic && lane.partitioned => message.with_partition_key(number.to_string()),
        None => message,
    }
}

impl World {
    async fn storm_and_calm(&self, feeder: ServiceBusClient) {
        join_all(self.seats.iter().flatten().map(Seat::start)).await;
        let episodes = self.plan.episodes.iter().map(|episode| self.play(episode));
        let feeds = (0..self.queues.len()).map(|lane| feed(&self.plan, lane, &feeder));
        tokio::join!(biased; FuturesUnordered::from_iter(episodes).count(), join_all(feeds), sleep(STORM));

        tell!("CALM");
        let calm = now();
        record(|journal| journal.calm = calm);
        join_all(self.plan.lanes.iter().enumerate().map(async |(lane, options)| {
            let left = self.left_in(lane);
            let _ = timeout(patience(&self.plan, options, left), self.settled(lane)).await;
            let left_at_end = self.left_in(lane);
            record_in(lane, |lane| (lane.left_at_calm, lane.left_at_end) = (left, left_at_end));
        }))
        .await;
    }

    async fn play(&self, episode: &Episode) {
        let (lane, seats) = (episode.lane, &self.seats[episode.lane]);
        let (queue, outputs) = (&self.queues[lane], &self.outputs[lane]);
        episode
            .play(&self.stage, &Struck { queue, outputs, seats, seat: &seats[episode.seat] })
            .await;
    }

    /// What the broker holds, and what was deleted on its way to a handler that has not ended.
    fn left_in(&self, lane: usize) -> usize {
        let counts = self.queues[lane].counts();
        let in_work = self.seats[lane].iter().map(|seat| seat.health().in_handlers);
        let deleted = if self.plan.lanes[lane].deletes { in_work.sum() } else { 0 };
        counts.available + counts.locked + counts.scheduled + deleted
    }

    async fn settled(&self, lane: usize) {
        while self.left_in(lane) > 0 {
            sleep(SAMPLING_INTERVAL).await;
        }
    }

    async fn keep_sampling(&self) {
        let is_idle = |health: &Health| {
            let has_work = health.oldest_handler.is_some() || health.parked > 0;
            health.state == HealthState::Running && health.stalled.is_none() && !has_work
        };
        loop {
            sleep(SAMPLING_INTERVAL).await;
            for (lane, (queue, seats)) in self.queues.iter().zip(&self.seats).enumerate() {
                let healths = Vec::from_iter(seats.iter().map(Seat::health));
                let sample = Sample {
                    time: now(),
                    available: queue.counts().available,
                    looks_idle: healths.iter().all(is_idle),
                    all_are_ready: healths.iter().all(Health::is_ready),
                    all_are_working: healths.iter().all(Health::is_working),
                    reconnects: healths.iter().map(|health| health.reconnects).sum(),
                };
                record_in(lane, |lane| lane.samples.push(sample));
            }
        }
    }

    fn record_totals(&self) {
        let (traffic, usage, end) =
            (self.stage.bus.broker().traffic(), self.stage.bus.broker().usage(), now());
        tell!("{usage:?} {traffic:?}");
        let tokens = traffic.tokens_accepted + traffic.tokens_refused;
        let other = traffic.requests + traffic.attaches + traffic.connections + tokens;
        record(|journal| {
            (journal.usage, journal.other_requests, journal.end) = (usage, other, end)
        });
    }

    fn record_remains(&self, started: SystemTime, tasks_left: usize) {
        let links_left = self.stage.bus.broker().traffic().open_links;
        record(|journal| (journal.tasks_left, journal.links_left) = (tasks_left, links_left));
        for event in self.stage.bus.broker().take_events() {
            let time = micros(event.time().duration_since(started).unwrap_or_default());
            narrate_at(time, format_args!("broker {}", journal::Shown(&event)));
            if let Some(lane) = self.queues.iter().position(|it| Some(it.path()) == event.entity())
            {
                record_in(lane, |lane| lane.events.push((time, event)));
            }
        }
        (0..self.queues.len()).for_each(|lane| self.record_contents(lane));
    }

    fn record_contents(&self, lane: usize) {
        let (options, queue) = (&self.plan.lanes[lane], &self.queues[lane]);
        let dead_letter = |message: &ReceivedMessage| DeadLetter {
            number: number_of(message),
            sequence: message.sequence_number(),
            kind: (message.property("failure-kind").and_then(|kind| kind.as_str()))
                .filter(|_| message.dead_letter_reason() != Some("MaxDeliveryCountExceeded"))
                .map(Into::into),
            description: message.dead_letter_description().unwrap_or_default().into(),
            reason: message.dead_letter_reason().unwrap_or_default().into(),
        };
        let output = |message: &ReceivedMessage| {
            let (number, sequence, position) = message.json().unwrap();
            Output { number, sequence, position }
        };
        let state = |session: String| {
            let stored = queue.session_state(&session);
            (session, stored.map_or(Vec::new(), |it| serde_json::from_slice(&it).unwrap()))
        };
        let sessions =
            options.sessions.filter(|_| options.handler.keeps_state).map_or(0, |it| it.count);
        record_in(lane, |record| {
            record.dead_letters = queue.dead_letters().iter().map(dead_letter).collect();
            record.outputs = self.outputs[lane].messages().iter().map(output).collect();
            record.stranded =
                queue.transfer_dead_letter_queue().messages().iter().map(output).collect();
            record.states = (0..sessions).map(|id| state(id.to_string())).collect();
        });
    }
}

/// Sends in bursts throughout the storm. A send that fails may or may not have arrived.
async fn feed(plan: &Plan, lane: usize, client: &ServiceBusClient) {
    let (options, end) = (&plan.lanes[lane], Instant::now() + STORM);
    let sender = client.sender(&*options.queue);
    let mut numbers = options.backlog..options.backlog + options.trickle;
    while !numbers.is_empty() {
        let burst = numbers.start..numbers.end.min(numbers.start + fastrand::usize(1..=8));
        numbers.start = burst.end;
        let share = burst.len() as f64 / options.trickle as f64;
        let pause = STORM.mul_f64(share * 1.8 * fastrand::f64());
        if Instant::now() + pause > end {
            return;
        }
        sleep(pause).await;
        match sender.send_all(messages(options, burst.clone(), Duration::ZERO)).await {
            Ok(()) => record_in(lane, |lane| lane.sent.extend(burst)),
            Err(error) => tell!("sending {burst:?} to {} failed: {error}", options.queue),
        }
    }
}
