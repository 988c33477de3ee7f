//! A receiver's link, which has credit only while a call to receive is waiting.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use servicebus_message::{Error, ErrorKind};
use servicebus_settlement::{Delivery, Link, LinkEvent};
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

/// Once one message has come, a pause this long means that no more are ready.
const QUIET: Duration = Duration::from_millis(20);

pub(super) struct Intake {
    pub(super) link: Arc<dyn Link>,
    events: BoxStream<'static, LinkEvent>,
    /// It outlives a call that is cancelled, so the next call gets what that one would have.
    pub(super) arrived: VecDeque<Delivery>,
    has_credit: bool,
    ended: Option<Error>,
    try_timeout: Duration,
}

/// Withdraws credit however the wait ends, so that no message is locked for nobody.
struct DrainOnDrop(Arc<dyn Link>);

impl Drop for DrainOnDrop {
    fn drop(&mut self) {
        self.0.drain();
    }
}

impl Intake {
    pub(super) fn new(
        link: Arc<dyn Link>,
        events: BoxStream<'static, LinkEvent>,
        try_timeout: Duration,
    ) -> Self {
        Self { link, events, arrived: VecDeque::new(), has_credit: false, ended: None, try_timeout }
    }

    /// Why the link has ended, if it has.
    pub(super) fn ended(&mut self) -> Option<Error> {
        while self.ended.is_none() && self.next_event().now_or_never().is_some() {}
        self.ended.clone()
    }

    /// Waits until some of up to `max` messages have arrived, the link ends, `wait` has passed, or
    /// `stop` is cancelled.
    pub(super) async fn fill(&mut self, max: u32, wait: Duration, stop: &CancellationToken) {
        self.finish_drain().await;
        if !self.arrived.is_empty() {
            return;
        }
        self.link.grant(max);
        self.has_credit = true;
        let drain = DrainOnDrop(self.link.clone());
        let last_moment = Instant::now() + wait;
        let mut deadline = last_moment;
        while self.arrived.len() < max as usize
            && self.ended.is_none()
            && let Ok(Some(())) =
                timeout_at(deadline, stop.run_until_cancelled(self.next_event())).await
        {
            deadline = last_moment.min(Instant::now() + QUIET);
        }
        drop(drain);
        self.finish_drain().await;
    }

    /// A link whose drain goes unanswered is closed: the broker may have forgotten it.
    pub(super) async fn finish_drain(&mut self) {
        while self.has_credit && self.ended.is_none() {
            if timeout(self.try_timeout, self.next_event()).await.is_err() {
                self.link.close().await;
                while self.ended.is_none() {
                    self.next_event().await;
                }
                let text =
                    format!("the broker did not answer a drain within {:?}", self.try_timeout);
                self.ended = Some(Error::new(ErrorKind::Timeout, text));
            }
        }
    }

    async fn next_event(&mut self) {
        match self.events.next().await {
            Some(LinkEvent::Delivery(delivery)) => self.arrived.push_back(delivery),
            Some(LinkEvent::Drained) => self.has_credit = false,
            Some(LinkEvent::Ended(cause)) => self.ended = Some(cause),
            None => self.ended = Some(Error::new(ErrorKind::Connection, "the link is gone")),
        }
    }
}
