//! A receiver's link, which has credit only while calls to receive are waiting.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::future::{OptionFuture, join_all};
use futures::stream::BoxStream;
use parking_lot::Mutex;
use servicebus_message::{Error, ErrorKind, ReceivedMessage};
use servicebus_settlement::{Delivery, Holder, LinkEvent, Outcome, ReceiveLink, longest_lock};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until, timeout_at};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

/// How long after its wait a call may go on waiting for its drain to end.
pub(super) const GRACE: Duration = Duration::from_secs(3);
/// Once one message has come, a pause this long means that no more are ready.
const QUIET: Duration = Duration::from_millis(20);
/// How long a message waits for those behind it.
const GATHERING: Duration = Duration::from_secs(2);
/// A locked message that no call has taken by now is released. The shortest lock lasts 5 s.
const KEPT_FOR: Duration = Duration::from_secs(3);

pub(super) struct PulledLink {
    shared: Arc<Shared>,
    _reader: AbortOnDropHandle<()>,
}

struct Shared {
    link: Arc<dyn ReceiveLink>,
    holder: Holder,
    entity: String,
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    /// It outlives a call that is cancelled, so the next call gets what that one would have.
    arrived: VecDeque<Arrival>,
    /// The sum of what the waiting calls have asked for.
    wanted: u64,
    /// Whether those calls have let a message go stale, and have not been polled since. Credit for them
    /// would only lock and release it again and again.
    is_unattended: bool,
    /// A call that nobody polls never withdraws its share, and must not hold up the close.
    is_closing: bool,
    credit: u32,
    draining_since: Option<Instant>,
    drains_ended: u64,
    ended: Option<Error>,
}

struct Arrival {
    delivery: Delivery,
    at: Instant,
    release_at: Option<Instant>,
}

/// A call's share of the credit. It is withdrawn however the call ends, so that no message is
/// locked for nobody.
struct Share<'a>(&'a Shared, u32);

impl Drop for Share<'_> {
    fn drop(&mut self) {
        self.0.change(|state| state.wanted -= u64::from(self.1));
    }
}

/// Ends the link with its reader, which a runtime that shuts down drops.
struct Reader(Arc<Shared>);

impl Drop for Reader {
    fn drop(&mut self) {
        let cause = || Error::new(ErrorKind::Connection, "the link's runtime has shut down");
        self.0.state.lock().ended.get_or_insert_with(cause);
        self.0.change(|_| ());
    }
}

impl PulledLink {
    pub(super) fn new(
        link: Arc<dyn ReceiveLink>,
        events: BoxStream<'static, LinkEvent>,
        holder: Holder,
        entity: String,
        try_timeout: Duration,
    ) -> Self {
        let (state, changed) = (Mutex::default(), Notify::new());
        let shared = Arc::new(Shared { link, holder, entity, state, changed });
        let reader = Reader(Arc::clone(&shared));
        let reader = tokio::spawn(async move { reader.0.read(events, try_timeout).await });
        Self { shared, _reader: AbortOnDropHandle::new(reader) }
    }

    pub(super) fn link(&self) -> &Arc<dyn ReceiveLink> {
        &self.shared.link
    }

    /// Why the link has ended, once it holds no message that is still worth handing over.
    pub(super) fn spent(&self) -> Option<Error> {
        let state = self.shared.state.lock();
        state.ended.clone().filter(|_| state.arrived.is_empty())
    }

    /// Gives up to `max` messages soon after the first has come, and returns by `until` + [`GRACE`].
    ///
    /// Once `stop` is cancelled, it waits only for the messages that are on their way.
    pub(super) async fn take(
        &self,
        max: u32,
        until: Instant,
        stop: &CancellationToken,
    ) -> Vec<Delivery> {
        let shared = &*self.shared;
        let left_over = shared.take(max);
        if !left_over.is_empty() {
            return left_over;
        }
        // No credit can be added during a drain, so this call's follows the drain that is under way.
        let granted_after = shared.change(|state| {
            (state.wanted, state.is_unattended) = (state.wanted + u64::from(max), false);
            state.drains_to_end()
        });
        let demand = Share(shared, max);
        let is_full = |state: &State| state.arrived.len() >= max as usize;
        stop.run_until_cancelled(shared.gather(max, until)).await;
        let after = |drains| move |state: &State| is_full(state) || state.drains_ended >= drains;
        shared.wait(until + GRACE, after(granted_after)).await;
        drop(demand);
        let withdrawn_after = shared.state.lock().drains_to_end();
        shared.wait(until + GRACE, after(withdrawn_after)).await;
        shared.take(max)
    }

    /// Waits for the messages that are on their way, hands back what it can, and detaches.
    pub(super) async fn close(&self) {
        let Shared { link, holder, state, changed, .. } = &*self.shared;
        self.shared.change(|state| state.is_closing = true);
        loop {
            let changed = changed.notified();
            if state.lock().is_quiet() {
                break;
            }
            changed.await;
        }
        if matches!(holder, Holder::MessageLock | Holder::Link) {
            let unwanted = std::mem::take(&mut state.lock().arrived);
            join_all(unwanted.iter().map(|it| link.settle(it.delivery.id, &Outcome::Release)))
                .await;
        }
        link.close().await;
    }
}

impl Drop for PulledLink {
    fn drop(&mut self) {
        let Shared { holder: Holder::Deleted, entity, state, .. } = &*self.shared else {
            return;
        };
        let state = state.lock();
        if !state.arrived.is_empty() {
            let messages = state.arrived.iter().filter_map(|it| it.delivery.message.as_ref().ok());
            let message_ids: Vec<_> = messages.filter_map(ReceivedMessage::message_id).collect();
            let lost = state.arrived.len();
            tracing::error!(
                entity,
                lost,
                ?message_ids,
                "messages are lost: they were received and deleted, and no call to `receive` took them"
            );
        }
        // A broker that ends a link with a condition has sent all that it deleted.
        if state.credit > 0 && state.ended.as_ref().and_then(Error::condition).is_none() {
            tracing::warn!(
                entity,
                at_most = state.credit,
                "messages may be lost: a link that receives and deletes ended before its drain"
            );
        }
    }
}

impl Shared {
    /// Applies a change, and brings the link's credit in line with what the calls still want.
    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let (mut state, now) = (self.state.lock(), Instant::now());
        while let Some(stale) = state.arrived.pop_front_if(|first| first.is_stale(now)) {
            drop(self.link.settle(stale.delivery.id, &Outcome::Release));
            state.is_unattended = true;
        }
        let result = change(&mut state);
        if state.ended.is_some() && self.holder.ends_with_link() {
            state.arrived.clear();
        }
        let wanted = if state.is_unattended || state.is_closing { 0 } else { state.wanted };
        let target = wanted.saturating_sub(state.arrived.len() as u64);
        let target = u32::try_from(target).unwrap_or(u32::MAX);
        if state.ended.is_none() && state.draining_since.is_none() {
            if state.credit < target {
                self.link.grant(target - state.credit);
                state.credit = target;
            } else if state.credit > target {
                self.link.drain();
                state.draining_since = Some(now);
            }
        }
        self.changed.notify_waiters();
        result
    }

    fn take(&self, max: u32) -> Vec<Delivery> {
        self.change(|state| {
            let count = state.arrived.len().min(max as usize);
            state.arrived.drain(..count).map(|arrival| arrival.delivery).collect()
        })
    }

    /// Waits for a first message, and then until `max` have come or they pause.
    async fn gather(&self, max: u32, until: Instant) {
        let (mut count, mut deadline) = (0, until);
        while count < max as usize
            && self.wait(deadline, |state| state.arrived.len() != count).await
        {
            count = self.state.lock().arrived.len();
            deadline = if count == 0 { until } else { until.min(Instant::now() + QUIET) };
        }
    }

    /// Tells whether `condition` came true before the link ended, the `deadline` passed, or the
    /// first message had waited long enough.
    async fn wait(&self, deadline: Instant, condition: impl Fn(&State) -> bool) -> bool {
        loop {
            if self.state.lock().is_unattended {
                self.change(|state| state.is_unattended = false);
            }
            let changed = self.changed.notified();
            let deadline = match &*self.state.lock() {
                state if condition(state) => return true,
                state if state.ended.is_some() => return false,
                state => {
                    state.arrived.front().map_or(deadline, |it| deadline.min(it.at + GATHERING))
                }
            };
            if Instant::now() >= deadline || timeout_at(deadline, changed).await.is_err() {
                return false;
            }
        }
    }

    /// Reads the link between calls too, so that each message's age is known.
    async fn read(&self, mut events: BoxStream<'static, LinkEvent>, patience: Duration) {
        let timer = |at: Option<Instant>| OptionFuture::from(at.map(sleep_until));
        loop {
            let changed = self.changed.notified();
            let (release_at, give_up_at) = match &*self.state.lock() {
                state if state.ended.is_some() => return,
                state => (
                    state.arrived.front().and_then(|first| first.release_at),
                    state.draining_since.map(|since| since + patience),
                ),
            };
            tokio::select! {
                biased;
                event = events.next() => self.hear(event),
                Some(()) = timer(release_at) => self.change(|_| ()),
                Some(()) = timer(give_up_at) => return self.give_up(events, patience).await,
                () = changed => {}
            }
        }
    }

    /// A link whose drain goes unanswered is closed: the broker may have forgotten it.
    async fn give_up(&self, mut events: BoxStream<'static, LinkEvent>, patience: Duration) {
        let text = format!("the broker did not answer a drain within {patience:?}");
        let end = || self.hear(Some(LinkEvent::Ended(Error::new(ErrorKind::Timeout, text))));
        if self.holder != Holder::Deleted {
            end();
            return self.link.close().await;
        }
        // What comes before the broker's detach exists nowhere else.
        self.link.close().await;
        while let Some(event @ (LinkEvent::Delivery(_) | LinkEvent::Drained)) = events.next().await
        {
            self.hear(Some(event));
        }
        end();
    }

    fn hear(&self, event: Option<LinkEvent>) {
        self.change(|state| match event {
            Some(LinkEvent::Delivery(delivery)) => {
                state.credit = state.credit.saturating_sub(1);
                self.keep(&mut state.arrived, delivery);
            }
            Some(LinkEvent::Drained) => {
                (state.credit, state.draining_since) = (0, None);
                state.drains_ended += 1;
            }
            Some(LinkEvent::Ended(cause)) => state.ended = Some(cause),
            None => state.ended = Some(Error::new(ErrorKind::Connection, "the link is gone")),
        });
    }

    fn keep(&self, arrived: &mut VecDeque<Arrival>, delivery: Delivery) {
        let at = Instant::now();
        let message = delivery.message.as_ref().ok();
        let release_at = (self.holder == Holder::MessageLock).then(|| {
            let lock = message.map(|it| longest_lock(it.enqueued_time(), it.locked_until()));
            at + lock.map_or(KEPT_FOR, |lock| lock.min(KEPT_FOR))
        });
        // A message that comes again has lost the lock of its earlier delivery.
        if let Some(again) = message.filter(|it| release_at.is_some() && it.delivery_count() > 1)
            && let Some(place) = arrived.iter().position(|earlier| earlier.is_of(again))
            && let Some(earlier) = arrived.remove(place)
        {
            self.link.forget(earlier.delivery.id);
        }
        arrived.push_back(Arrival { delivery, at, release_at });
    }
}

impl State {
    /// What `drains_ended` will be once no drain is under way.
    fn drains_to_end(&self) -> u64 {
        self.drains_ended + u64::from(self.draining_since.is_some())
    }

    fn is_quiet(&self) -> bool {
        self.ended.is_some() || self.credit == 0 && self.draining_since.is_none()
    }
}

impl Arrival {
    fn is_stale(&self, now: Instant) -> bool {
        self.release_at.is_some_and(|at| at <= now)
    }

    fn is_of(&self, message: &ReceivedMessage) -> bool {
        let ours = self.delivery.message.as_ref();
        ours.is_ok_and(|ours| ours.sequence_number() == message.sequence_number())
    }
}
