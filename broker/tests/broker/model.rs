//! Seeded runs of two competing receivers, in which the broker has to agree with a plain model.

use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use servicebus_broker::{Broker, EntityHandle, Message, Queue};

use crate::peer::*;
use crate::wire::*;
use crate::{HOUR, bodies, with_queue};

const MAX_DELIVERIES: u32 = 3;

#[derive(Clone, Debug)]
enum Step {
    Send { session: u8 },
    Receive { by: usize, session: u8, credit: u32 },
    Settle { by: usize, which: usize, outcome: u64 },
    Detach { by: usize },
    ExpireLocks,
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let outcome = prop::sample::select(&[ACCEPTED, MODIFIED, MODIFIED, RELEASED, REJECTED]);
    let step = prop_oneof![
        4 => (0..3_u8).prop_map(|session| Step::Send { session }),
        4 => (0..2_usize, 0..3_u8, 0..4_u32).prop_map(|(by, session, credit)| Step::Receive { by, session, credit }),
        6 => (0..2_usize, 0..9_usize, outcome).prop_map(|(by, which, outcome)| Step::Settle { by, which, outcome }),
        1 => (0..2_usize).prop_map(|by| Step::Detach { by }),
        1 => Just(Step::ExpireLocks),
    ];
    prop::collection::vec(step, 1..120)
}

struct Expected {
    session: u8,
    charged: u32,
    lock: Option<uuid::Uuid>,
}

struct Receiver {
    link: Link,
    session: u8,
    /// Deliveries with their messages' numbers. Their locks may be gone.
    unsettled: Vec<(u32, Delivery)>,
}

struct Run {
    broker: Broker,
    queue: EntityHandle,
    peer: Peer,
    has_sessions: bool,
    receivers: [Option<Receiver>; 2],
    messages: BTreeMap<u32, Expected>,
    dead: Vec<u32>,
    sent: u32,
}

impl Run {
    fn new(has_sessions: bool) -> Self {
        let queue = Queue::new("q").lock_duration(HOUR).max_delivery_count(MAX_DELIVERIES);
        let (broker, queue) =
            with_queue(if has_sessions { queue.requires_session() } else { queue });
        let mut peer = Peer::connect(&broker);
        peer.sender("q");
        Self {
            broker,
            queue,
            peer,
            has_sessions,
            receivers: [None, None],
            messages: BTreeMap::new(),
            dead: Vec::new(),
            sent: 0,
        }
    }

    fn take(&mut self, step: Step) {
        match step {
            Step::Send { session } => self.send(session),
            Step::Receive { by, session, credit } => {
                self.attach(by, session);
                self.receive(by, credit);
            }
            Step::Settle { by, which, outcome } => self.settle(by, which, outcome),
            Step::Detach { by } => self.detach(by),
            Step::ExpireLocks => self.expire_locks(),
        }
        let locked = self.messages.values().filter(|message| message.lock.is_some()).count();
        let counts = self.queue.counts();
        assert_eq!((counts.locked, counts.available), (locked, self.messages.len() - locked));
    }

    fn send(&mut self, session: u8) {
        self.sent += 1;
        self.queue
            .send(Message::new(self.sent.to_string()).with_session_id(session.to_string()))
            .unwrap();
        self.messages.insert(self.sent, Expected { session, charged: 0, lock: None });
    }

    fn attach(&mut self, by: usize, session: u8) {
        if self.receivers[by].is_some() {
            return;
        }
        let is_held = self.receivers.iter().flatten().any(|other| other.session == session);
        let link = self.peer.attach(match self.has_sessions {
            true => Attach::session("q", session.to_string()),
            false => Attach::receiver("q"),
        });
        assert_eq!(link.is_err(), self.has_sessions && is_held);
        self.receivers[by] =
            link.ok().map(|link| Receiver { link, session, unsettled: Vec::new() });
    }

    /// The oldest unlocked messages come, in order, and no others.
    fn receive(&mut self, by: usize, credit: u32) {
        let Some(receiver) = &mut self.receivers[by] else {
            return;
        };
        let mut deliveries = self.peer.drain(&mut receiver.link, credit).into_iter();
        let due = self.messages.iter_mut().filter(|(_, message)| {
            message.lock.is_none() && (!self.has_sessions || message.session == receiver.session)
        });
        for (&number, message) in due.take(credit as usize) {
            let delivery = deliveries.next().expect("an available message is delivered");
            assert_eq!(delivery.label(), format!("{number}#{}", message.charged + 1));
            message.lock = Some(delivery.token());
            receiver.unsettled.push((number, delivery));
        }
        assert!(deliveries.next().is_none());
    }

    fn settle(&mut self, by: usize, which: usize, outcome: u64) {
        let Some(Receiver { unsettled, .. }) =
            self.receivers[by].as_mut().filter(|it| !it.unsettled.is_empty())
        else {
            return;
        };
        let (number, delivery) = unsettled.remove(which % unsettled.len());
        let is_held =
            self.messages.get(&number).is_some_and(|it| it.lock == Some(delivery.token()));
        assert_eq!(self.peer.settle(&delivery, composite![outcome]).is_ok(), is_held);
        match outcome {
            _ if !is_held => {}
            ACCEPTED => drop(self.messages.remove(&number)),
            REJECTED => self.bury(number),
            _ => self.unlock(number, outcome == MODIFIED),
        }
    }

    fn detach(&mut self, by: usize) {
        let Some(receiver) = self.receivers[by].take() else {
            return;
        };
        self.peer.detach(receiver.link);
        if self.has_sessions {
            receiver.unsettled.iter().for_each(|&(number, _)| self.unlock(number, false));
        }
    }

    fn expire_locks(&mut self) {
        self.broker.fast_forward(HOUR);
        let locked = self.messages.iter().filter(|(_, message)| message.lock.is_some());
        for number in locked.map(|(&number, _)| number).collect::<Vec<_>>() {
            self.unlock(number, true);
        }
        if self.has_sessions {
            for receiver in self.receivers.iter_mut().filter_map(Option::take) {
                assert_eq!(self.peer.detached(&receiver.link), "com.microsoft:session-lock-lost");
            }
        }
    }

    fn unlock(&mut self, number: u32, is_charged: bool) {
        let message = self.messages.get_mut(&number).unwrap();
        message.lock = None;
        message.charged += u32::from(is_charged);
        if message.charged == MAX_DELIVERIES {
            self.bury(number);
        }
    }

    fn bury(&mut self, number: u32) {
        self.messages.remove(&number);
        self.dead.push(number);
    }

    fn assert_nothing_is_lost(mut self) {
        let numbers = |entity: &EntityHandle| {
            bodies(entity).iter().map(|body| body.parse().unwrap()).collect::<Vec<u32>>()
        };
        self.dead.sort();
        assert_eq!(numbers(&self.queue.dead_letter_queue()), self.dead);
        assert_eq!(numbers(&self.queue), self.messages.keys().copied().collect::<Vec<_>>());
        let left = (self.messages.len() + self.dead.len()) as u64;
        assert_eq!(self.queue.ledger().completed + left, u64::from(self.sent));
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 128,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn no_message_is_lost_locked_twice_or_out_of_order(has_sessions: bool, steps in steps()) {
        let mut run = Run::new(has_sessions);
        steps.into_iter().for_each(|step| run.take(step));
        run.assert_nothing_is_lost();
    }
}
