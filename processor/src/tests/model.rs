//! Random orders of commands, deliveries, handler results and faults, with the bounds checked after
//! every step. `MODEL_SEEDS` runs more of them.

use std::{
    collections::{HashMap, HashSet},
    panic::catch_unwind,
    sync::Arc,
};

use fastrand::Rng;
use futures::FutureExt;
use tokio::time::Instant;

use super::rig::*;

const STEPS: usize = 150;
/// How many failed probes of a circuit breaker may be locked beyond the bound.
const SET_ASIDE: usize = 16;

#[test]
fn the_bounds_hold_in_any_order_of_events_and_nothing_is_left_behind() {
    let seeds = std::env::var("MODEL_SEEDS").map_or(200, |seeds| seeds.parse().unwrap());
    let fails = |&seed: &u64| {
        let run = || {
            let runtime = tokio::runtime::Builder::new_current_thread()
                .enable_time()
                .start_paused(true)
                .build();
            runtime.unwrap().block_on(Model::new(seed).run());
        };
        catch_unwind(run).is_err()
    };
    let failed: Vec<u64> = (0..seeds).filter(fails).take(5).collect();
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
}

struct Model {
    random: Rng,
    rig: Rig,
    processor: ProcessorAsyncClient,
    sessions: bool,
    deletes: bool,
    batches: bool,
    concurrency: usize,
    bound: usize,
    sent: usize,
    closing_since: Option<Instant>,
    /// While it is stopped, how many messages it has accepted and not finished.
    stopped_with: Option<usize>,
    /// For each session, the last message to be seen by a handler.
    latest: HashMap<String, usize>,
    seen: HashSet<String>,
}

impl Model {
    fn new(seed: u64) -> Self {
        let (mut random, rig) = (Rng::with_seed(seed), Rig::new(""));
        rig.world().lock = secs(random.choice([5, 60]).unwrap());
        let (sessions, deletes) = (random.bool(), random.u8(..5) == 0);
        let (concurrency, prefetch) = (random.usize(1..5), random.choice([0, 0, 1, 5]).unwrap());
        let batch = if sessions { 1 } else { random.choice([1, 1, 3]).unwrap() };
        let mut bound = concurrency * batch + prefetch;
        let mut builder = rig
            .builder("jobs", sessions)
            .max_concurrent_calls(concurrency)
            .prefetch_count(prefetch);
        if sessions {
            builder =
                builder.max_concurrent_sessions(concurrency + 1).max_messages_per_session_turn(3);
            bound = 1 + prefetch;
        }
        builder = match random.u8(..5) {
            _ if deletes => builder.receive_mode(ReceiveMode::ReceiveAndDelete),
            0 => builder.retry(RetryPolicy::in_place().max_attempts(2)),
            1 => {
                bound += if sessions { 0 } else { SET_ASIDE };
                let policy = random.bool().then(RetryPolicy::in_place);
                policy
                    .into_iter()
                    .fold(builder, ProcessorBuilder::retry)
                    .circuit_breaker(CircuitBreaker::new().open_after(2, 4))
            }
            2 if batch == 1 => builder.layer(tower::limit::ConcurrencyLimitLayer::new(concurrency)),
            _ => builder,
        };
        let builder = if batch > 1 {
            rig.with_batches(builder, batch, secs(1))
        } else {
            rig.with_handler(builder)
        };
        let processor = builder.idle_probe_interval(secs(20)).build().unwrap();
        let (latest, seen) = Default::default();
        Self {
            random,
            rig,
            processor,
            sessions,
            deletes,
            batches: batch > 1,
            concurrency,
            bound,
            sent: 0,
            closing_since: None,
            stopped_with: None,
            latest,
            seen,
        }
    }

    async fn run(mut self) {
        self.processor.start().await.unwrap();
        for _ in 0..STEPS {
            self.step().await;
            self.rig.settle().await;
            self.check();
        }
        if self.closing_since.is_none() && self.random.bool() {
            self.recover().await;
        }
        self.finish().await;
    }

    fn send(&mut self, session: u8) {
        self.sent += 1;
        let session =
            if self.sessions { char::from(b'a' + session).to_string() } else { String::new() };
        self.rig.send(&format!("{session}{}", self.sent));
    }

    async fn step(&mut self) {
        let kind =
            self.random.choice([Connection, Connection, Busy, Timeout, Unauthorized]).unwrap();
        let links = self.rig.world().links.len();
        let link = (links > 0).then(|| self.random.usize(links.saturating_sub(4)..links));
        match self.random.u16(..400) {
            0..100 => {
                let session = self.random.u8(..6);
                self.send(session);
            }
            100..220 => self.end_a_handler().await,
            220..270 => {
                self.rig.pass(ms(self.random.choice([100, 1000, 4000, 30_000]).unwrap())).await
            }
            270..295 => {
                self.stopped_with = None;
                self.processor.start().now_or_never();
            }
            295..305 => {
                self.processor.request_stop();
                self.rig.settle().await;
                self.stopped_with = Some(self.processor.health().in_handlers);
            }
            305..315 => {
                self.processor.set_concurrency(self.random.usize(1..=self.concurrency)).unwrap()
            }
            315..330 => {
                link.into_iter().for_each(|link| self.rig.world().end_link(link, error(kind)))
            }
            330..345 => link.into_iter().for_each(|link| self.rig.world().flush(link)),
            345..350 => {
                link.into_iter().for_each(|link| self.rig.world().links[link].silent ^= true)
            }
            350..399 => {
                let faults = &mut self.rig.world().faults;
                match self.random.u8(..7) {
                    0 => faults.open.push_back(error(kind)),
                    1 => faults.settle.push_back(error(kind)),
                    2 => faults.renew.push_back(error(if self.random.bool() {
                        kind
                    } else {
                        LockLost
                    })),
                    3 => faults.ignore_drains = self.random.bool(),
                    4 => faults.latency = ms(self.random.choice([0, 300, 2000]).unwrap()),
                    _ => faults.stalled = self.random.u8(..3) == 0,
                }
            }
            _ => {
                self.closing_since.get_or_insert(Instant::now());
                self.processor.request_close();
            }
        }
    }

    async fn end_a_handler(&mut self) {
        let Some(context) = self.random.choice(self.rig.contexts().concat()) else {
            return;
        };
        match self.random.u8(..12) {
            0 => drop(context.complete().now_or_never()),
            1 => drop(context.abandon().now_or_never()),
            2 => context.release_session(),
            3 => self.rig.end(&text(&context), End::Panic).await,
            4 | 5 => self.rig.end(&text(&context), failure()).await,
            _ => self.rig.end(&text(&context), End::Ok).await,
        }
    }

    fn check(&mut self) {
        let running = self.rig.contexts();
        assert!(running.len() <= self.concurrency, "too many handlers");
        if let (Some(before), false) = (&mut self.stopped_with, self.deletes) {
            let accepted = self.processor.health().in_handlers;
            assert!(
                accepted <= std::mem::replace(before, accepted),
                "a handler started after a stop"
            );
        }
        let mut busy_sessions = HashSet::new();
        for context in running.concat() {
            self.seen.insert(text(&context));
            if let Some(session) = context.session_id() {
                assert!(busy_sessions.insert(session.to_owned()), "two handlers in one session");
                self.check_order(session, text(&context)[1..].parse().unwrap());
            }
        }
        // A batch keeps hold of a message whose lock is lost until the others are answered.
        let bound = self.bound + if self.batches { self.processor.health().settling } else { 0 };
        let world = self.rig.world();
        assert!(
            world.sent.iter().all(|sent| sent.settlements <= 1),
            "a delivery was settled twice"
        );
        assert!(!self.sessions || world.calls.iter().all(|(_, call)| !call.starts_with("release")));
        let current =
            world.links.iter().enumerate().rev().take(if self.sessions { usize::MAX } else { 1 });
        for (index, link) in current.filter(|(_, link)| link.credit > 0 && !link.draining) {
            let held = world
                .sent
                .iter()
                .filter(|sent| sent.held && (!self.sessions || sent.link == index))
                .count();
            assert!(
                link.credit as usize + held <= bound,
                "credit {} with {held} held: {:?}",
                link.credit,
                self.processor.health()
            );
        }
    }

    /// A message may start only when the broker holds none before it in its session.
    fn check_order(&mut self, session: &str, number: usize) {
        if self.latest.insert(session.to_owned(), number).is_some_and(|latest| latest >= number) {
            return;
        }
        let world = self.rig.world();
        let mut bodies =
            world.messages.values().map(|stored| stored.message.body().text().unwrap());
        let earlier = bodies.find(|body| {
            body.strip_prefix(session).is_some_and(|n| n.parse::<usize>().unwrap() < number)
        });
        assert_eq!(earlier, None, "{session}{number} overtook it");
    }

    /// Once the faults end, every message is processed and full concurrency returns.
    async fn recover(&mut self) {
        self.rig.world().faults = Default::default();
        self.stopped_with = None;
        self.processor.start().await.unwrap();
        self.processor.set_concurrency(self.concurrency).unwrap();
        self.rig.pass(secs(90)).await;
        self.check();
        self.send(0);
        let deadline = Instant::now() + secs(600);
        while !self.rig.charges().is_empty() || self.processor.health().oldest_handler.is_some() {
            assert!(Instant::now() < deadline, "stalled: {:?}", self.processor.health());
            match self.rig.contexts().first() {
                Some(contexts) => self.rig.end(&text(&contexts[0]), End::Ok).await,
                None => self.rig.pass(secs(1)).await,
            }
            self.check();
        }
        assert!(self.deletes || self.seen.len() == self.sent, "a message was never handled");
        self.rig.pass(secs(60)).await;
        (0..18).for_each(|index| self.send(index % 6));
        self.rig.pass(secs(3)).await;
        assert_eq!(self.rig.contexts().len(), self.concurrency, "{:?}", self.processor.health());
    }

    async fn finish(self) {
        let Self { rig, processor, closing_since, .. } = self;
        let deadline = closing_since.unwrap_or(Instant::now()) + secs(35);
        tokio::time::timeout_at(deadline, processor.close()).await.expect("closing took too long");
        drop(processor);
        rig.settle().await;
        assert_eq!((rig.running(), tasks()), (String::new(), 0));
        rig.reported();
        assert!(rig.world().links.iter().all(|link| !link.open), "a link is left");
        assert_eq!(Arc::strong_count(&rig.world), 1, "a lock or a message is left");
    }
}
