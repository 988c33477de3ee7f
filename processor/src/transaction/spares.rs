//! Transactions that are declared ahead of need, which saves each message a round trip.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use servicebus_amqp_connection::Transaction as AmqpTransaction;
use servicebus_amqp_receiver::Management;
use servicebus_message::Error;
use tokio::time::{Instant, sleep_until};

/// Service Bus ends a transaction after two minutes, and most of those must be left for its work.
const MAX_AGE: Duration = Duration::from_secs(30);

/// Each one that is taken is replaced, so there are about as many as one round trip uses up.
pub(crate) struct Spares {
    management: Arc<Management>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The oldest first, each with the time at which it is rolled back unused.
    ready: VecDeque<(Instant, AmqpTransaction)>,
    last_taken: Option<Instant>,
    is_swept: bool,
}

impl Spares {
    pub(crate) fn new(management: Arc<Management>) -> Arc<Self> {
        Arc::new(Self { management, state: Mutex::default() })
    }

    /// Declares one now, and keeps it.
    pub(crate) async fn stock(self: &Arc<Self>) -> Result<(), Error> {
        let transaction = self.management.declare().await?;
        let mut state = self.state.lock();
        state.ready.push_back((Instant::now() + MAX_AGE, transaction));
        if !std::mem::replace(&mut state.is_swept, true) {
            tokio::spawn(sweep(Arc::downgrade(self)));
        }
        Ok(())
    }

    pub(crate) async fn take(self: &Arc<Self>) -> Result<AmqpTransaction, Error> {
        let now = Instant::now();
        let (spare, is_busy) = {
            let mut state = self.state.lock();
            let before = state.last_taken.replace(now);
            let mut ready = std::iter::from_fn(|| state.ready.pop_front());
            let spare = ready.find(|(end, transaction)| now < *end && transaction.is_live());
            (spare, before.is_some_and(|before| now < before + MAX_AGE))
        };
        // Where messages are rare, a spare would only grow old.
        if is_busy || spare.is_some() {
            let spares = Arc::clone(self);
            tokio::spawn(async move { spares.stock().await });
        }
        match spare {
            Some((_, transaction)) => Ok(transaction),
            None => self.management.declare().await,
        }
    }

    pub(crate) fn clear(&self) {
        self.state.lock().ready.clear();
    }

    /// Rolls back those that are too old, and tells when the next one is.
    fn drop_old(&self) -> Option<Instant> {
        let (now, mut state) = (Instant::now(), self.state.lock());
        state.ready.retain(|(end, _)| now < *end);
        state.is_swept = !state.ready.is_empty();
        state.ready.front().map(|(end, _)| *end)
    }
}

async fn sweep(spares: Weak<Spares>) {
    while let Some(next) = spares.upgrade().and_then(|spares| spares.drop_old()) {
        sleep_until(next).await;
    }
}
