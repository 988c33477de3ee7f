//! The supervisor's links, and the work on them that takes time.

use std::{
    cell::LazyCell,
    collections::BTreeMap,
    panic::{AssertUnwindSafe, catch_unwind},
    pin::pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures::{
    FutureExt, StreamExt,
    future::{BoxFuture, ready},
    stream::{self, AbortHandle, BoxStream, FuturesUnordered, SelectAll},
};
use servicebus_message::{Error, ErrorKind, SessionMismatch};
use servicebus_settlement::{LinkEvent, Now, OpenLink, Outcome, Target};
use servicebus_tracing_glue::{LevelGuard, Operation, ProcessSpan};
use tokio::time::{Instant, timeout};

use smallvec::smallvec;

use super::spawn;
use crate::{
    delivery::{Concluded, Consumer, Effects, Held, History, Link, conclude},
    handler::{UserCode, error_type},
    lifecycle::{Event, Hook, LinkId, LinkNews},
};

/// How long the broker has to answer a detach.
const CLOSE_PATIENCE: Duration = Duration::from_secs(5);
/// A refusal comes within a round trip. A wait for a session that has lasted so long is a real one.
const SESSION_WAIT_PROOF: Duration = Duration::from_secs(1);
const EVENTS_AT_ONCE: usize = 64;

enum Done {
    Opening(LinkId, Arc<Consumer>, Result<Option<OpenLink>, Error>),
    Probing(LinkId, Result<(), Error>),
    Closing { link: LinkId, answered: bool },
    Other(Event<Held>),
}

struct Attached {
    link: Arc<Link>,
    reading: AbortHandle,
    _session: Option<LevelGuard>,
}

pub(super) struct Links {
    own: Arc<Consumer>,
    retry_queue: Option<Arc<Consumer>>,
    attached: BTreeMap<LinkId, Attached>,
    /// Each link's events, as many at a time as have come, and then `None`.
    streams: SelectAll<BoxStream<'static, (LinkId, Vec<Option<LinkEvent>>)>>,
    operations: FuturesUnordered<BoxFuture<'static, Done>>,
}

impl Links {
    pub(super) fn new(own: Arc<Consumer>, retry_queue: Option<Arc<Consumer>>) -> Self {
        let (attached, streams, operations) = Default::default();
        Self { own, retry_queue, attached, streams, operations }
    }

    pub(super) fn poll_events(
        &mut self,
        task: &mut Context<'_>,
        mut tell: impl FnMut(Event<Held>),
    ) {
        while let Poll::Ready(Some(done)) = self.operations.poll_next_unpin(task) {
            self.finish(done).into_iter().for_each(&mut tell);
        }
        let now = LazyCell::new(Now::read);
        while let Poll::Ready(Some((id, events))) = self.streams.poll_next_unpin(task) {
            for news in events.into_iter().filter_map(|event| self.hear(id, event, *now)) {
                tell(Event::Link(id, news));
            }
        }
    }

    pub(super) fn open(&mut self, id: LinkId, target: Target) {
        self.open_at(Arc::clone(&self.own), id, target);
    }

    pub(super) fn open_retry_queue(&mut self, id: LinkId) {
        if let Some(consumer) = self.retry_queue.clone() {
            self.open_at(consumer, id, Target::Messages);
        }
    }

    fn open_at(&mut self, consumer: Arc<Consumer>, id: LinkId, target: Target) {
        self.operations.push(Box::pin(async move {
            let opened = open(&consumer, id, target).await;
            Done::Opening(id, consumer, opened)
        }));
    }

    pub(super) fn grant(&self, id: LinkId, credit: u32) {
        self.link(id).inspect(|link| link.receiver.grant(credit));
    }

    pub(super) fn drain(&self, id: LinkId) {
        self.link(id).inspect(|link| link.receiver.drain());
    }

    pub(super) fn probe(&mut self, id: LinkId) {
        if let Some(link) = self.link(id).cloned() {
            self.operations
                .push(Box::pin(async move { Done::Probing(id, link.receiver.probe().await) }));
        }
    }

    pub(super) fn look_ahead(&mut self, id: LinkId, from: i64) {
        if let Some(link) = self.link(id).cloned() {
            self.operations.push(Box::pin(async move {
                Done::Other(Event::Link(id, LinkNews::LookedAhead(link.look_ahead(from).await)))
            }));
        }
    }

    pub(super) fn close(&mut self, id: LinkId) {
        if let Some(link) = self.link(id).cloned() {
            link.give_up();
            self.operations.push(Box::pin(async move {
                let answered = timeout(CLOSE_PATIENCE, link.receiver.close()).await.is_ok();
                Done::Closing { link: id, answered }
            }));
        }
    }

    pub(super) fn run_hook(&mut self, id: LinkId, hook: Hook, user_code: &Arc<UserCode>) {
        let Some(link) = self.link(id).cloned() else {
            return;
        };
        let ended = spawn(Arc::clone(user_code).run_hook(hook, link)).map(move |result| {
            let wrecked = |_| Err(Error::new(ErrorKind::Handler, "a session hook panicked"));
            Done::Other(Event::Link(id, LinkNews::HookEnded(result.unwrap_or_else(wrecked))))
        });
        self.operations.push(ended.boxed());
    }

    pub(super) fn hand_back(&mut self, held: Held) {
        // A retry in place that is handed back ends with the failure that it waited on.
        if let Some(history) = held.take_history() {
            // This runs the `Display` and the `Drop` of the user's error.
            drop(catch_unwind(AssertUnwindSafe(move || {
                let History { span, error, .. } = *history;
                span.iter().for_each(|span| span.fail(error_type(&error), &error));
                span.iter().for_each(ProcessSpan::end);
            })));
        }
        let answered =
            conclude(smallvec![(held, Effects::default())], Outcome::Release).map(|concluded| {
                let released = matches!(concluded, Concluded::Confirmed(Outcome::Release));
                Done::Other(Event::HandedBack { released })
            });
        self.operations.push(answered.boxed());
    }

    pub(super) fn forget(&mut self, link: LinkId) {
        self.attached.remove(&link);
    }

    fn link(&self, id: LinkId) -> Option<&Arc<Link>> {
        self.attached.get(&id).map(|attached| &attached.link)
    }

    fn finish(&mut self, done: Done) -> Option<Event<Held>> {
        Some(match done {
            Done::Opening(link, consumer, Ok(Some(open))) => {
                Event::Opened(link, Ok(self.attach(link, consumer, open)))
            }
            Done::Opening(link, _, Ok(None)) => Event::NoSessionFree(link),
            Done::Opening(link, _, Err(error)) => Event::Opened(link, Err(error)),
            Done::Probing(link, Ok(())) => Event::Link(link, LinkNews::ProbeAnswered),
            Done::Probing(link, Err(error)) => {
                Event::Link(link, self.hear(link, Some(LinkEvent::Ended(error)), Now::read())?)
            }
            Done::Closing { answered: true, .. } => return None,
            Done::Closing { link, answered: false } => {
                self.attached.get(&link)?.reading.abort();
                return None;
            }
            Done::Other(event) => event,
        })
    }

    /// Gives the id of the session that the link holds.
    fn attach(&mut self, id: LinkId, consumer: Arc<Consumer>, open: OpenLink) -> Option<String> {
        let OpenLink { link: receiver, settler, events, session } = open;
        let session_id = session.as_ref().map(|session| session.id.clone());
        let _session = session.is_some().then(|| consumer.telemetry.session_held());
        let link = Link::new(consumer, id, receiver, settler, session);
        let (events, reading) = stream::abortable(events);
        let events = events.map(Some).chain(stream::once(ready(None)));
        self.streams
            .push(events.ready_chunks(EVENTS_AT_ONCE).map(move |events| (id, events)).boxed());
        self.attached.insert(id, Attached { link, reading, _session });
        session_id
    }

    fn hear(&mut self, id: LinkId, event: Option<LinkEvent>, now: Now) -> Option<LinkNews<Held>> {
        let link = self.link(id)?;
        Some(match event {
            Some(LinkEvent::Delivery(delivery)) => {
                LinkNews::Delivered(Held::new(link, delivery, now))
            }
            Some(LinkEvent::Drained) => LinkNews::Drained,
            Some(LinkEvent::Ended(cause)) => {
                link.failed(&cause);
                LinkNews::Failed(cause)
            }
            None => LinkNews::Closed,
        })
    }
}

async fn open(consumer: &Consumer, id: LinkId, target: Target) -> Result<Option<OpenLink>, Error> {
    let (started, is_session) = (Instant::now(), target != Target::Messages);
    let waits_for_session = target == Target::NextSession;
    let result = async {
        consumer.source.connect().await?;
        consumer.output.prepare().await?;
        let mut opening = pin!(consumer.source.open(target));
        if waits_for_session {
            match timeout(SESSION_WAIT_PROOF, &mut opening).await {
                Ok(result) => return result,
                Err(_) => consumer.mailbox.tell(Event::AwaitingSession(id)),
            }
        }
        opening.await
    };
    let result = result.await.map_err(|error| match consumer.is_retry_queue() {
        true => error.context(format_args!("the retry queue {:?}", consumer.entity.path())),
        false => name_the_other_builder(error, is_session),
    });
    if is_session && !matches!(result, Ok(None)) {
        consumer.telemetry.measure(
            Operation::AcceptSession,
            started.elapsed(),
            result.as_ref().err(),
        );
    }
    result
}

fn name_the_other_builder(error: Error, sessions: bool) -> Error {
    let advice = match (SessionMismatch::is(&error), sessions) {
        (false, _) => return error,
        (true, false) => "the entity requires sessions, so use client.session_processor(..)",
        (true, true) => "the entity has no sessions, so use client.processor(..)",
    };
    error.clone().context(advice).with_source(SessionMismatch(error))
}
