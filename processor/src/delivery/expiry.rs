//! For how long a message may wait, before its time to live would delete it or its session.

use std::time::{Duration, SystemTime};

use servicebus_message::{MessageState, ReceivedMessage, clock};
use servicebus_settlement::{Lock, later};
use tokio::time::Instant;

use super::{Link, held::State, renewal::Renewal};
use crate::lifecycle::{EXPIRY_MARGIN, Seen};

impl State {
    /// Dead letters do not expire.
    pub(crate) async fn time_left(&self) -> Option<Duration> {
        let expires = !self.consumer().settling.rules.in_dead_letter_queue;
        let deadline = deadline_of(self.message.as_ref().ok().filter(|_| expires)?)?;
        Some(deadline.duration_since(broker_time(self.lock()).await).unwrap_or_default())
    }
}

impl Link {
    /// A page of the session's messages. One that cannot be had is empty, and is asked for again.
    pub(crate) async fn look_ahead(&self, from: i64) -> Vec<Seen> {
        let page = self.settler.peek_from(from).await.unwrap_or_default();
        let expires = page.iter().any(|message| deadline_of(message).is_some());
        let time = broker_time(self.lock.as_ref().filter(|_| expires)).await;
        let now = Instant::now();
        let seen = |message: &ReceivedMessage| Seen {
            sequence_number: message.sequence_number(),
            deadline: deadline_of(message)
                .map(|deadline| later(now, deadline.duration_since(time).unwrap_or_default())),
        };
        page.iter().map(seen).collect()
    }
}

/// The time by the broker's clock, which is the one that schedules and expiry go by.
pub(super) async fn broker_time(lock: Option<&Lock<Renewal>>) -> SystemTime {
    match lock {
        Some(lock) => lock.broker_time().await,
        None => clock::now(),
    }
}

fn deadline_of(message: &ReceivedMessage) -> Option<SystemTime> {
    // Service Bus goes on calling a message scheduled after it has come due.
    let is_active = match message.state() {
        MessageState::Scheduled => {
            message.lock_token().is_some()
                || message.enqueued_time() >= message.scheduled_enqueue_time()
        }
        state => state == MessageState::Active,
    };
    let margin = EXPIRY_MARGIN.min(message.time_to_live()? / 5);
    message.expires_at().filter(|_| is_active)?.checked_sub(margin)
}
