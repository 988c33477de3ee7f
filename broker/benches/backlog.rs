//! What one message costs at the head of a short and of a long backlog.

#[allow(dead_code)]
#[path = "../tests/broker/peer.rs"]
mod peer;
#[allow(dead_code)]
#[path = "../tests/broker/wire.rs"]
mod wire;

use std::time::{Duration, Instant};

use peer::{Attach, Peer};
use servicebus_broker::{Broker, EntityHandle, Message, Queue};
use wire::{ACCEPTED, Composite, DISPOSITION, NULL, composite};

const BACKLOGS: [u32; 2] = [100_000, 1_000_000];
const ROUNDS: u32 = 9;
const PER_ROUND: u32 = 5000;
const PER_SESSION: u32 = 10;
const HOUR: Duration = Duration::from_secs(3600);

struct Bench {
    broker: Broker,
    queue: EntityHandle,
    peer: Peer,
}

impl Bench {
    fn new(queue: Queue, messages: impl Iterator<Item = Message>) -> Self {
        let broker = start();
        let queue = broker.add_queue(queue.lock_duration(HOUR)).unwrap();
        queue.send_all(messages).unwrap();
        let mut peer = Peer::connect(&broker);
        peer.sender("q");
        Self { broker, queue, peer }
    }

    fn take_and_complete(&mut self, attach: Attach, count: u32) {
        let mut link = self.peer.attach(attach).unwrap();
        let deliveries = self.peer.drain(&mut link, count);
        let [first, last] =
            [0, count - 1].map(|at| deliveries[at as usize].transfer.field(1).clone());
        self.peer.wire.send(composite![DISPOSITION, true, first, last, true, composite![ACCEPTED]]);
        self.peer.detach(link);
    }

    fn pass_an_hour(&self) -> Duration {
        time(|| self.broker.fast_forward(HOUR))
    }
}

fn start() -> Broker {
    let runtime = tokio::runtime::Builder::new_current_thread().build();
    let builder = Broker::builder().idle_link_timeout(Duration::MAX);
    runtime.unwrap().block_on(builder.start()).unwrap()
}

fn time(work: impl FnOnce()) -> Duration {
    let started = Instant::now();
    work();
    started.elapsed()
}

fn median(round: impl FnMut() -> Duration) -> Duration {
    let mut times: Vec<_> = std::iter::repeat_with(round).take(ROUNDS as usize).collect();
    times.sort();
    times[times.len() / 2]
}

fn plain(backlog: u32) -> Bench {
    Bench::new(Queue::new("q").max_delivery_count(100), (0..backlog).map(|_| "body".into()))
}

fn settling(backlog: u32) -> Duration {
    let mut bench = plain(backlog);
    let round = median(|| time(|| bench.take_and_complete(Attach::receiver("q"), PER_ROUND)));
    assert_eq!(bench.queue.ledger().completed, u64::from(ROUNDS * PER_ROUND));
    round
}

fn settling_in_sessions(backlog: u32) -> Duration {
    let message = |number: u32| {
        Message::new("body").with_session_id((number % (backlog / PER_SESSION)).to_string())
    };
    let mut bench = Bench::new(Queue::new("q").requires_session(), (0..backlog).map(message));
    let round = median(|| {
        time(|| {
            (0..PER_ROUND / PER_SESSION)
                .for_each(|_| bench.take_and_complete(Attach::session("q", NULL), PER_SESSION))
        })
    });
    assert_eq!(bench.queue.ledger().completed, u64::from(ROUNDS * PER_ROUND));
    round
}

fn losing_locks(backlog: u32) -> Duration {
    let mut bench = plain(backlog);
    let mut link = bench.peer.receiver("q");
    let round = median(|| {
        bench.peer.drain(&mut link, PER_ROUND);
        bench.pass_an_hour()
    });
    assert_eq!(bench.queue.ledger().locks_lost, u64::from(ROUNDS * PER_ROUND));
    round
}

/// The messages that expire in one round lie all over the queue.
fn expiring(backlog: u32) -> Duration {
    let message = |number: u32| {
        Message::new("body").with_time_to_live(HOUR * (1 + number % (backlog / PER_ROUND)))
    };
    let bench = Bench::new(Queue::new("q").dead_letter_on_expiration(), (0..backlog).map(message));
    let round = median(|| bench.pass_an_hour());
    assert_eq!(bench.queue.ledger().expired, u64::from(ROUNDS * PER_ROUND));
    round
}

fn main() {
    let start = median(|| time(|| drop(start())));
    println!("A broker starts and stops in {start:.1?}.\n");
    println!(
        "| For each message | Backlog of {} | Backlog of {} |\n|---|---|---|",
        BACKLOGS[0], BACKLOGS[1]
    );
    for (name, measure) in [
        ("Take and complete", settling as fn(u32) -> Duration),
        ("The same, accepting a session for every 10", settling_in_sessions),
        ("Expire a lock", losing_locks),
        ("Expire and dead-letter", expiring),
    ] {
        let [short, long] = BACKLOGS.map(|backlog| measure(backlog) / PER_ROUND);
        println!("| {name} | {short:.1?} | {long:.1?} |");
    }
}
