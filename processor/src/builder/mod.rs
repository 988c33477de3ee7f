//! Building a processor: its options here, its handlers and its checks beside.

mod check;
mod handlers;
mod settings;

use std::{fmt, sync::Arc, time::Duration};

use servicebus_message::{Entity, Error};
use servicebus_settlement::{ReceiveMode, RetryPolicy};
use servicebus_tracing_glue::RouteTable;

pub use settings::ProcessorOptions;

use crate::{
    CircuitBreaker, ProcessorAsyncClient, ServiceBusClient,
    handler::{Handler, HandlerSetup, Hooks, Layers},
    options::Options,
    pipeline::{Origin, Pipeline},
};

impl ServiceBusClient {
    /// Begins a processor for a queue, a subscription or a dead-letter queue without sessions.
    pub fn processor(&self, entity: impl Into<Entity>) -> ProcessorBuilder {
        ProcessorBuilder::new(Arc::new(self.clone()), entity.into(), false)
    }

    /// Begins a processor for a queue or a subscription that requires sessions.
    ///
    /// Each session's messages run one at a time, in order.
    pub fn session_processor(&self, entity: impl Into<Entity>) -> ProcessorBuilder {
        ProcessorBuilder::new(Arc::new(self.clone()), entity.into(), true)
    }
}

/// The options and handlers of a [`ProcessorAsyncClient`]. Only a handler is required.
#[must_use = "a builder does nothing until it is built"]
pub struct ProcessorBuilder {
    origin: Arc<dyn Origin>,
    entity: Entity,
    options: Options,
    handlers: Vec<Handler>,
    layers: Layers,
    hooks: Hooks,
    routes: Result<Option<RouteTable>, Error>,
}

impl ProcessorBuilder {
    pub(crate) fn new(origin: Arc<dyn Origin>, entity: Entity, sessions: bool) -> Self {
        Self {
            origin,
            entity,
            options: Options::new(sessions),
            handlers: Vec::new(),
            layers: Layers::default(),
            hooks: Hooks::default(),
            routes: Ok(None),
        }
    }

    /// How many handlers run at once. The default is 1.
    ///
    /// With sessions it bounds handlers across all of them, and defaults to
    /// [`max_concurrent_sessions`](Self::max_concurrent_sessions).
    pub fn max_concurrent_calls(mut self, calls: usize) -> Self {
        self.options.max_concurrent_calls = Some(calls);
        self
    }

    /// How many messages may wait for a free slot, in each session if there are any. The default is 0.
    ///
    /// Their locks are renewed while they wait, and other consumers cannot have them. Each slot still
    /// waits for its settlement's answer, so for throughput use [`auto_prefetch`](Self::auto_prefetch).
    pub fn prefetch_count(mut self, messages: usize) -> Self {
        self.options.prefetch_count = messages;
        self
    }

    /// Keeps handlers from waiting for the network. By default each message costs its slot a round trip.
    ///
    /// A slot is free as soon as user code ends, and the processor fetches as many messages ahead as
    /// its handlers finish in a round trip: none if they are slow. Settlements are still confirmed,
    /// and a session still waits for each answer. It needs peek-lock.
    pub fn auto_prefetch(mut self) -> Self {
        self.options.auto_prefetch = true;
        self
    }

    /// How many bytes of messages [`auto_prefetch`](Self::auto_prefetch) may hold beyond those in
    /// handlers. The default is 64 MiB.
    pub fn max_prefetch_bytes(mut self, bytes: usize) -> Self {
        self.options.max_prefetch_bytes = Some(bytes);
        self
    }

    /// Whether a message stays on the broker while it is processed. The default is peek-lock.
    pub fn receive_mode(mut self, mode: ReceiveMode) -> Self {
        self.options.receive_mode = mode;
        self
    }

    /// Leaves settlement to the handler: `Ok` does not complete, and `Err` does not abandon.
    ///
    /// The error handler still runs, and a [permanent](crate::Failure::permanent) failure still
    /// dead-letters. A message left unsettled returns when its lock runs out; a session's is abandoned.
    pub fn disable_auto_complete(mut self) -> Self {
        self.options.auto_complete = false;
        self
    }

    /// For how long a message's lock is renewed, from each start of its handler. The default is 5 min.
    ///
    /// A message that waits so long for a slot is released. Zero turns renewal off, for sessions too.
    pub fn max_auto_lock_renew_duration(mut self, duration: Duration) -> Self {
        self.options.max_auto_lock_renew_duration = duration;
        self
    }

    /// How long closing waits for accepted handlers before it cuts them off. The default is 30 s.
    pub fn drain_timeout(mut self, timeout: Duration) -> Self {
        self.options.drain_timeout = timeout;
        self
    }

    /// The pause between attempts after a lasting fault, such as a disabled entity, and the longest
    /// back-off after a transient one. The default is 10 s.
    pub fn monitor_interval(mut self, interval: Duration) -> Self {
        self.options.monitor_interval = interval;
        self
    }

    /// How long a link may have credit and no delivery before the broker is asked whether it still
    /// knows the link. The default is 1 min.
    pub fn idle_probe_interval(mut self, interval: Duration) -> Self {
        self.options.idle_probe_interval = interval;
        self
    }

    /// Cancels a handler that runs for longer, and treats that as its failure. The default is no limit.
    pub fn handler_timeout(mut self, timeout: Duration) -> Self {
        self.options.handler_timeout = Some(timeout);
        self
    }

    /// Cancels a handler whose lock is lost, or a batch's once all its locks are. By default it runs on.
    pub fn cancel_on_lock_loss(mut self) -> Self {
        self.options.cancel_on_lock_loss = true;
        self
    }

    /// Closes the processor once so many deliveries have been processed. The default is no limit.
    ///
    /// Sessions that are received and deleted may go past it, since what has arrived is never dropped.
    pub fn max_messages(mut self, deliveries: usize) -> Self {
        self.options.max_messages = Some(deliveries);
        self
    }

    /// Tries a failed message again after a delay. By default it is abandoned, and comes straight back.
    pub fn retry(mut self, policy: RetryPolicy) -> Self {
        self.options.retry = Some(policy);
        self
    }

    /// Goes on with `policy` once the policies before it have made their attempts.
    ///
    /// Each has its own attempts and back-off, and [`attempt`](crate::MessageContext::attempt)
    /// counts on through them.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use servicebus_processor::{ProcessorBuilder, RetryPolicy};
    /// # fn configure(builder: ProcessorBuilder) -> ProcessorBuilder {
    /// let hour = Duration::from_secs(3600);
    /// builder
    ///     .retry(RetryPolicy::in_place().max_attempts(3))
    ///     .then_retry(RetryPolicy::rescheduled().initial_delay(hour / 60).max_delay(hour))
    /// # }
    /// ```
    pub fn then_retry(mut self, policy: RetryPolicy) -> Self {
        self.options.later_tiers.push(policy);
        self
    }

    /// Names the queue in which a subscription's [rescheduled](RetryPolicy::rescheduled) copies wait.
    ///
    /// This processor consumes it too, within the same concurrency, and its dead letters stay there.
    /// It has to exist, and no other subscription may use it.
    pub fn retry_queue(mut self, queue: impl Into<Entity>) -> Self {
        self.options.retry_queue = Some(queue.into());
        self
    }

    /// Makes a message's [sends](crate::MessageContext::send), its session's state and its
    /// settlement one transaction, which takes effect wholly or not at all, through any crash.
    ///
    /// The processor gets a connection of its own. It needs peek-lock, and the Standard or the
    /// Premium tier. By default the sends are confirmed first, and the completion follows.
    pub fn atomic(mut self) -> Self {
        self.options.atomic = true;
        self
    }

    /// How many messages may be [parked](RetryPolicy::parked) at once. The default is 1,000.
    ///
    /// Any more wait in place, in their slots, and [`Health::parking_full`](crate::Health) says so.
    pub fn max_parked(mut self, messages: usize) -> Self {
        self.options.max_parked = Some(messages);
        self
    }

    /// Runs a batch whose handler failed again in halves, and those in halves, so that the failure
    /// falls only on the messages that cause it. By default it falls on all.
    ///
    /// One bad message among 100 costs up to 15 calls. A failure of every message costs 199.
    pub fn split_failed_batches(mut self) -> Self {
        self.options.split_failed_batches = true;
        self
    }

    /// Pauses intake while handlers keep failing. By default there is no breaker.
    pub fn circuit_breaker(mut self, breaker: CircuitBreaker) -> Self {
        self.options.circuit_breaker = Some(breaker);
        self
    }

    /// How many sessions are held at once. The default is 1.
    pub fn max_concurrent_sessions(mut self, sessions: usize) -> Self {
        self.options.max_concurrent_sessions = Some(sessions);
        self
    }

    /// How long a session is kept while it has no message. The default is 1 s.
    pub fn session_idle_timeout(mut self, timeout: Duration) -> Self {
        self.options.session_idle_timeout = Some(timeout);
        self
    }

    /// After how many messages a session makes way, if all session slots are taken. The default is 100.
    pub fn max_messages_per_session_turn(mut self, messages: usize) -> Self {
        self.options.max_messages_per_session_turn = Some(messages);
        self
    }

    /// Takes only these sessions, in turn. By default it takes whichever is free next.
    pub fn session_ids(mut self, ids: impl IntoIterator<Item: Into<String>>) -> Self {
        let mut seen = std::collections::HashSet::new();
        let distinct =
            ids.into_iter().map(Into::into).filter(|id: &String| seen.insert(id.clone()));
        self.options.session_ids = Some(distinct.collect());
        self
    }

    /// Makes the processor, which is stopped and has not touched the network.
    ///
    /// It fails with [`InvalidConfiguration`](crate::ErrorKind::InvalidConfiguration), naming the
    /// option, or with [`Unsupported`](crate::ErrorKind::Unsupported) where the broker cannot do
    /// what is asked.
    pub fn build(self) -> Result<ProcessorAsyncClient, Error> {
        let Self { origin, entity, mut options, handlers, layers, hooks, routes } = self;
        let handler = check::one_handler(handlers)?;
        check::layers(&handler, &layers)?;
        options.has_service = !layers.is_empty() || matches!(handler, Handler::Service(_));
        options.session_hooks = hooks.session_opened.is_some() || hooks.session_closing.is_some();
        check::options(&options, &entity)?;
        let wire = |entity| Arc::clone(&origin).wire(entity, &options);
        let mut wiring = wire(&entity)?;
        let companion = options.retry_queue.as_ref().map(wire).transpose();
        let companion =
            companion.map_err(|error| error.context("retry_queue"))?.map(|it| it.endpoint);
        if let Some(routes) = routes? {
            wiring.telemetry = wiring.telemetry.with_routes(routes);
        }
        check::broker(&options, &*wiring.endpoint.source)?;
        let setup = HandlerSetup { handler, layers, hooks };
        Ok(ProcessorAsyncClient::owning(Pipeline::new(&entity, options, wiring, companion, setup)))
    }
}

impl fmt::Debug for ProcessorBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ProcessorBuilder")
            .field("entity", &self.entity)
            .field("options", &self.options)
            .finish_non_exhaustive()
    }
}
