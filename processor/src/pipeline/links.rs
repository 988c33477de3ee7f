//! The supervisor's links, and the work on them that takes time.

use std::{
    collections::HashMap,
    pin::pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures::{
    FutureExt, StreamExt,
    future::{BoxFuture, join_all, ready},
    stream::{self, AbortHandle, BoxStream, FuturesUnordered, SelectAll},
};
use servicebus_message::{Error, ErrorKind, SessionMismatch};
use servicebus_settlement::{LinkEvent, LockKeeper, OpenLink, Outcome, Target};
use servicebus_tracing_glue::{LevelGuard, Operation};
use tokio::time::{Instant, timeout};

use super::{
    Channel, Endpoint, Held, Pipeline, renewal::Renewal, supervisor::spawn, user_code::UserCode,
};
use crate::lifecycle::{Event, Hook, LinkId, LinkNews};

/// How long the broker has to answer a detach.
const CLOSE_PATIENCE: Duration = Duration::from_secs(5);
/// A refusal comes within a round trip. A wait for a session that has lasted so long is a real one.
const SESSION_WAIT_PROOF: Duration = Duration::from_secs(1);

enum Done {
    Opening(LinkId, Inlet, Result<Option<OpenLink>, Error>),
    Probing(LinkId, Result<(), Error>),
    Closing { link: LinkId, answered: bool },
    Other(Event<Held>),
}

/// An entity that is consumed, with the keeper of its locks. One renewal cannot name two entities.
#[derive(Clone)]
struct Inlet {
    endpoint: Arc<Endpoint>,
    keeper: Arc<LockKeeper<Renewal>>,
}

struct Attached {
    keeper: Arc<LockKeeper<Renewal>>,
    channel: Arc<Channel>,
    reading: AbortHandle,
    _session: Option<LevelGuard>,
}

pub(super) struct Links {
    pipeline: Arc<Pipeline>,
    main: Inlet,
    companion: Option<Inlet>,
    attached: HashMap<LinkId, Attached>,
    /// Each link's events, and then `None`.
    streams: SelectAll<BoxStream<'static, (LinkId, Option<LinkEvent>)>>,
    operations: FuturesUnordered<BoxFuture<'static, Done>>,
}

impl Links {
    pub(super) fn new(pipeline: &Arc<Pipeline>) -> Self {
        let inlet = |endpoint: &Arc<Endpoint>| Inlet {
            endpoint: Arc::clone(endpoint),
            keeper: Arc::new(LockKeeper::new(pipeline.options.renewal_cap().is_some())),
        };
        Self {
            pipeline: Arc::clone(pipeline),
            main: inlet(&pipeline.endpoint),
            companion: pipeline.companion.as_ref().map(inlet),
            attached: HashMap::new(),
            streams: SelectAll::new(),
            operations: FuturesUnordered::new(),
        }
    }

    pub(super) fn keep_locks(&self) -> impl Future<Output = ()> + Send + use<> {
        let inlets = self.companion.iter().chain([&self.main]);
        join_all(inlets.map(|inlet| inlet.keeper.run())).map(drop)
    }

    pub(super) fn poll_events(&mut self, task: &mut Context<'_>, events: &mut Vec<Event<Held>>) {
        while let Poll::Ready(Some(done)) = self.operations.poll_next_unpin(task) {
            events.extend(self.finish(done));
        }
        while let Poll::Ready(Some((link, event))) = self.streams.poll_next_unpin(task) {
            events.extend(self.hear(link, event).map(|news| Event::Link(link, news)));
        }
    }

    pub(super) fn open(&mut self, link: LinkId, target: Target) {
        self.open_at(self.main.clone(), link, target);
    }

    pub(super) fn open_companion(&mut self, link: LinkId) {
        if let Some(companion) = self.companion.clone() {
            self.open_at(companion, link, Target::Messages);
        }
    }

    fn open_at(&mut self, inlet: Inlet, link: LinkId, target: Target) {
        let opening = open(Arc::clone(&self.pipeline), Arc::clone(&inlet.endpoint), link, target);
        self.operations.push(opening.map(move |result| Done::Opening(link, inlet, result)).boxed());
    }

    pub(super) fn grant(&self, link: LinkId, credit: u32) {
        if let Some(channel) = self.channel(link) {
            channel.link.grant(credit);
        }
    }

    pub(super) fn drain(&self, link: LinkId) {
        if let Some(channel) = self.channel(link) {
            channel.link.drain();
        }
    }

    pub(super) fn probe(&mut self, link: LinkId) {
        if let Some(channel) = self.channel(link).cloned() {
            self.operations
                .push(Box::pin(async move { Done::Probing(link, channel.link.probe().await) }));
        }
    }

    pub(super) fn close(&mut self, link: LinkId) {
        if let Some(channel) = self.channel(link).cloned() {
            channel.give_up();
            self.operations.push(Box::pin(async move {
                let answered = timeout(CLOSE_PATIENCE, channel.link.close()).await.is_ok();
                Done::Closing { link, answered }
            }));
        }
    }

    pub(super) fn run_hook(&mut self, link: LinkId, hook: Hook, user_code: &Arc<UserCode>) {
        let Some(channel) = self.channel(link).cloned() else {
            return;
        };
        let ended = spawn(Arc::clone(user_code).run_hook(hook, channel)).map(move |result| {
            let wrecked = |_| Err(Error::new(ErrorKind::Handler, "a session hook panicked"));
            Done::Other(Event::Link(link, LinkNews::HookEnded(result.unwrap_or_else(wrecked))))
        });
        self.operations.push(ended.boxed());
    }

    pub(super) fn hand_back(&mut self, held: Held) {
        let answered = held.settle(Outcome::Release).map(|result| {
            Done::Other(Event::HandedBack { released: matches!(result, Ok(Outcome::Release)) })
        });
        self.operations.push(answered.boxed());
    }

    pub(super) fn forget(&mut self, link: LinkId) {
        self.attached.remove(&link);
    }

    fn channel(&self, link: LinkId) -> Option<&Arc<Channel>> {
        self.attached.get(&link).map(|attached| &attached.channel)
    }

    fn finish(&mut self, done: Done) -> Option<Event<Held>> {
        Some(match done {
            Done::Opening(link, inlet, Ok(Some(open))) => {
                Event::Opened(link, Ok(self.attach(link, inlet, open)))
            }
            Done::Opening(link, _, Ok(None)) => Event::NoSessionFree(link),
            Done::Opening(link, _, Err(error)) => Event::Opened(link, Err(error)),
            Done::Probing(link, Ok(())) => Event::Link(link, LinkNews::ProbeAnswered),
            Done::Probing(link, Err(error)) => {
                Event::Link(link, self.hear(link, Some(LinkEvent::Ended(error)))?)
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
    fn attach(&mut self, link: LinkId, inlet: Inlet, open: OpenLink) -> Option<String> {
        let OpenLink { link: handle, settler, events, session } = open;
        let Inlet { endpoint, keeper } = inlet;
        let session_id = session.as_ref().map(|session| session.id.clone());
        let channel =
            Channel::new(&self.pipeline, endpoint, link, handle, settler, session, &keeper);
        let (events, reading) = stream::abortable(events);
        let events = events.map(Some).chain(stream::once(ready(None)));
        self.streams.push(events.map(move |event| (link, event)).boxed());
        let _session = session_id.is_some().then(|| self.pipeline.telemetry.session_held());
        self.attached.insert(link, Attached { keeper, channel, reading, _session });
        session_id
    }

    fn hear(&mut self, link: LinkId, event: Option<LinkEvent>) -> Option<LinkNews<Held>> {
        let Attached { channel, keeper, .. } = self.attached.get(&link)?;
        Some(match event {
            Some(LinkEvent::Delivery(delivery)) => {
                LinkNews::Delivered(Held::new(channel, delivery, keeper))
            }
            Some(LinkEvent::Drained) => LinkNews::Drained,
            Some(LinkEvent::Ended(cause)) => {
                channel.failed(&cause);
                LinkNews::Failed(cause)
            }
            None => LinkNews::Closed,
        })
    }
}

async fn open(
    pipeline: Arc<Pipeline>,
    endpoint: Arc<Endpoint>,
    link: LinkId,
    target: Target,
) -> Result<Option<OpenLink>, Error> {
    let (started, waits_for_session) = (Instant::now(), target == Target::NextSession);
    let result = async {
        endpoint.source.connect().await?;
        endpoint.outlet.prepare().await?;
        let mut opening = pin!(endpoint.source.open(target));
        if waits_for_session {
            match timeout(SESSION_WAIT_PROOF, &mut opening).await {
                Ok(result) => return result,
                Err(_) => pipeline.tell(Event::AwaitingSession(link)),
            }
        }
        opening.await
    };
    let result = result.await.map_err(|error| match Arc::ptr_eq(&endpoint, &pipeline.endpoint) {
        true => name_the_other_builder(error, pipeline.options.sessions),
        false => error.context(format_args!("the retry queue {:?}", endpoint.entity.path())),
    });
    if pipeline.options.sessions && !matches!(result, Ok(None)) {
        pipeline.telemetry.measure(
            Operation::AcceptSession,
            started.elapsed(),
            result.as_ref().err(),
        );
    }
    result
}

fn name_the_other_builder(error: Error, sessions: bool) -> Error {
    let is_mismatch =
        error.kind() == ErrorKind::NotAllowed && error.to_string().contains("sessionful");
    let advice = match (is_mismatch, sessions) {
        (false, _) => return error,
        (true, false) => "the entity requires sessions, so use client.session_processor(..)",
        (true, true) => "the entity has no sessions, so use client.processor(..)",
    };
    error.clone().context(advice).with_source(SessionMismatch(error))
}
