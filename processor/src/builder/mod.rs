//! Building a processor: its options here, its handlers and its way to the broker beside.

mod backend;
mod handlers;

use std::{fmt, sync::Arc, time::Duration};

use servicebus_message::{Entity, Error};
use servicebus_settlement::{DurationSetting, ReceiveMode, RetryPolicy};
use servicebus_tracing_glue::RouteTable;
use tokio::sync::mpsc;

use crate::{
    client::ServiceBusClient,
    config::{Batch, CircuitBreaker, Config, Options, ProcessorOptions, Shape},
    control::{Control, ProcessorAsyncClient},
    delivery::{Backend, EntityClient, Mailbox},
    handler::{Handler, HandlerSetup, Hooks, Layers},
    supervisor::Blueprint,
    unit_of_work::UnitOfWork,
};

impl ServiceBusClient {
    /// Begins a processor for a queue, a subscription or a dead-letter queue without sessions.
    pub fn processor(&self, entity: impl Into<Entity>) -> ProcessorBuilder {
        ProcessorBuilder::new(Arc::new(self.clone()), entity.into(), false)
    }

    /// Begins a processor for a queue or a subscription that requires sessions.
    ///
    /// Each session's messages run one at a time, in order.
    ///
    /// A session is given up once its running work is settled: when it is idle, when its turn is
    /// used up, on `release_session()`, and on a stop or a close. Its messages are never released,
    /// which could reorder them. Closing its link returns them in order, with their delivery counts
    /// unchanged. So a failed settlement gives the session up, and with prefetch an abandon does.
    pub fn session_processor(&self, entity: impl Into<Entity>) -> ProcessorBuilder {
        ProcessorBuilder::new(Arc::new(self.clone()), entity.into(), true)
    }
}

/// The options and handlers of a [`ProcessorAsyncClient`]. Only a handler is required.
#[must_use = "a builder does nothing until it is built"]
pub struct ProcessorBuilder {
    backend: Arc<dyn Backend>,
    entity: Entity,
    sessions: bool,
    atomic: bool,
    batch: Option<Batch>,
    options: Options,
    handlers: Vec<Handler>,
    layers: Layers,
    hooks: Hooks,
    unit_of_work: Option<Box<dyn UnitOfWork>>,
    routes: Result<Option<RouteTable>, Error>,
}

impl ProcessorBuilder {
    pub(crate) fn new(backend: Arc<dyn Backend>, entity: Entity, sessions: bool) -> Self {
        Self {
            backend,
            entity,
            sessions,
            atomic: false,
            batch: None,
            options: Options::default(),
            handlers: Vec::new(),
            layers: Layers::default(),
            hooks: Hooks::default(),
            unit_of_work: None,
            routes: Ok(None),
        }
    }

    /// Sets the options that `options` names, and leaves the others as they are.
    ///
    /// So calls before this one are defaults that settings can change, and calls after it are fixed.
    pub fn options(mut self, options: ProcessorOptions) -> Self {
        self.options.merge(options.0);
        self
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
        self.options.prefetch_count = Some(messages);
        self
    }

    /// Keeps handlers from waiting for the network. By default each message costs its slot a round trip.
    ///
    /// A slot is free as soon as user code ends, and the processor fetches as many messages ahead as
    /// its handlers finish in a round trip: none if they are slow. Settlements are still confirmed,
    /// and a session still waits for each answer. It needs peek-lock.
    ///
    /// It asks for nothing ahead at first, and reaches its size, with a quarter to spare, in about
    /// five round trips. It asks for at most 5,000 messages, and none while the broker is busy or
    /// if a call takes 20 round trips. Messages go back, with their delivery counts unchanged, once
    /// one has waited a second longer than twice a call and a round trip. Intake stops when
    /// confirmations do.
    ///
    /// A killed process leaves up to a round trip's worth of settlements unconfirmed, and those
    /// that had not left come again.
    pub fn auto_prefetch(mut self) -> Self {
        self.options.auto_prefetch = Some(true);
        self
    }

    /// How many bytes of messages [`auto_prefetch`](Self::auto_prefetch) may hold beyond those in
    /// handlers. The default is 64 MiB.
    ///
    /// A broker is asked for messages and not for bytes, so this goes by the largest recent
    /// message. If messages suddenly grow, those that pass the limit are released as they arrive.
    pub fn max_prefetch_bytes(mut self, bytes: usize) -> Self {
        self.options.max_prefetch_bytes = Some(bytes);
        self
    }

    /// Whether a message stays on the broker while it is processed. The default is peek-lock.
    ///
    /// In receive-and-delete mode nothing can go back. So what the broker has already sent is still
    /// processed after a stop, and until the drain timeout after a close. If a link ends while
    /// messages may be on their way, the error handler gets `OutcomeUnknown` with how many may be
    /// lost.
    pub fn receive_mode(mut self, mode: ReceiveMode) -> Self {
        self.options.receive_mode = Some(mode);
        self
    }

    /// Leaves settlement to the handler: `Ok` does not complete, and `Err` does not abandon.
    ///
    /// The error handler still runs, and a [permanent](crate::Failure::permanent) failure still
    /// dead-letters. A message left unsettled returns when its lock runs out; a session's is abandoned.
    pub fn disable_auto_complete(mut self) -> Self {
        self.options.auto_complete = Some(false);
        self
    }

    /// For how long a message's lock is renewed, from each start of its handler. The default is 1 h.
    ///
    /// A handler whose lock would then run out is cancelled first, and fails as timed out. A message
    /// that waits so long for a slot is released. Zero turns all that off, for sessions too.
    pub fn max_auto_lock_renew_duration(mut self, duration: Duration) -> Self {
        self.options.max_auto_lock_renew_duration = Some(DurationSetting(duration));
        self
    }

    /// How long closing waits for accepted handlers before it cuts them off. The default is 30 s.
    pub fn drain_timeout(mut self, timeout: Duration) -> Self {
        self.options.drain_timeout = Some(DurationSetting(timeout));
        self
    }

    /// The pause between attempts after a lasting fault, such as a disabled entity, and the longest
    /// back-off after a transient one. The default is 10 s.
    ///
    /// That back-off starts at 100 ms, or at 2 s if the broker is busy, and starts again after a
    /// delivery or after this long without a fault.
    pub fn monitor_interval(mut self, interval: Duration) -> Self {
        self.options.monitor_interval = Some(DurationSetting(interval));
        self
    }

    /// How long a link may have credit and no delivery before the broker is asked whether it still
    /// knows the link. The default is 1 min.
    pub fn idle_probe_interval(mut self, interval: Duration) -> Self {
        self.options.idle_probe_interval = Some(DurationSetting(interval));
        self
    }

    /// Cancels a handler that runs for longer, and treats that as its failure. The default is no limit.
    pub fn handler_timeout(mut self, timeout: Duration) -> Self {
        self.options.handler_timeout = Some(DurationSetting(timeout));
        self
    }

    /// Cancels a handler as soon as its lock is lost, or a batch's once all its locks are.
    ///
    /// By default it runs on, and a session's is cancelled a second later.
    pub fn cancel_on_lock_loss(mut self) -> Self {
        self.options.cancel_on_lock_loss = Some(true);
        self
    }

    /// Closes the processor once so many deliveries have been processed. The default is no limit.
    ///
    /// Sessions that are received and deleted may go past it, since what has arrived is never dropped.
    pub fn max_messages(mut self, deliveries: usize) -> Self {
        self.options.max_messages = Some(deliveries);
        self
    }

    /// Abandons a failed message at once, as Microsoft's processors do, and opens no circuit.
    ///
    /// An outage of a few seconds then uses up the deliveries of healthy messages. By default a failed
    /// message backs off, and is not charged for failures that seem to be an outage.
    pub fn abandon_at_once(mut self) -> Self {
        self.options.abandon_at_once = Some(true);
        self
    }

    /// Sets the attempts and the delays of a failed message. By default it is abandoned after a
    /// back-off of up to a minute, until the entity's maximum delivery count ends it.
    pub fn retry(mut self, policy: RetryPolicy) -> Self {
        self.options.retry = Some(policy.into());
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
        self.options.then_retry.get_or_insert_default().push(policy);
        self
    }

    /// Names the queue for a subscription's replays and [rescheduled](RetryPolicy::rescheduled) copies.
    ///
    /// This processor consumes it too, within the same concurrency, and its dead letters stay there.
    /// It has to exist, and no other subscription may use it.
    ///
    /// Copies come from it one at a time. A message whose `retry-entity` property does not name
    /// this subscription is dead-lettered as `Unroutable`. With [`atomic`](Self::atomic) the queue
    /// has its own connection, and its own transfer dead-letter queue.
    pub fn retry_queue(mut self, queue: impl Into<Entity>) -> Self {
        self.options.retry_queue = Some(queue.into().path());
        self
    }

    /// Makes a message's [sends](crate::MessageContext::send), its session's state and its
    /// settlement one transaction, which takes effect wholly or not at all, through any crash.
    ///
    /// The processor gets a connection of its own. It needs peek-lock, and the Standard or the
    /// Premium tier. By default the sends are confirmed first, and the completion follows.
    ///
    /// Service Bus routes all of a connection's transactions through one entity, which is why the
    /// connection is not shared. A transient fault starts the transaction again without calling the
    /// handler again, and a commit that is not answered is never repeated. A message that noted
    /// nothing needs no transaction. On the Basic tier the processor takes no message, and its
    /// health says why.
    pub fn atomic(mut self) -> Self {
        self.atomic = true;
        self
    }

    /// Runs each call of the handler in a transaction of `store`, such as `servicebus-outbox`, so that
    /// its writes happen once and its [sends](crate::MessageContext::send) are never lost.
    ///
    /// The handler cannot settle by hand, and is cancelled when its lock is lost. A session's state
    /// follows the store's commit, under [`atomic`](Self::atomic) too, even if the message then dies.
    pub fn unit_of_work(mut self, store: impl UnitOfWork) -> Self {
        self.unit_of_work = Some(Box::new(store));
        self
    }

    /// How many failed messages may wait without a slot. The default is 1,000, and they never hold more
    /// than 256 MiB.
    ///
    /// Any more wait in place, in their slots, and [`Health::parking_full`](crate::Health) says so.
    pub fn max_parked(mut self, messages: usize) -> Self {
        self.options.max_parked = Some(messages);
        self
    }

    /// Splits a failed batch even under [`disable_auto_complete`](Self::disable_auto_complete) or in
    /// receive-and-delete mode. Elsewhere that is the default.
    pub fn split_failed_batches(mut self) -> Self {
        self.options.split_failed_batches = Some(true);
        self
    }

    /// Sets when the circuit opens, and how often it is probed.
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
    ///
    /// A handler's time does not count, and the broker then has to confirm that nothing is on its
    /// way, so a slow network never makes a session look empty.
    pub fn session_idle_timeout(mut self, timeout: Duration) -> Self {
        self.options.session_idle_timeout = Some(DurationSetting(timeout));
        self
    }

    /// After how many messages a session makes way, if all session slots are taken. The default is 100.
    pub fn max_messages_per_session_turn(mut self, messages: usize) -> Self {
        self.options.max_messages_per_session_turn = Some(messages);
        self
    }

    /// Takes only these sessions, in turn. By default it takes whichever is free next.
    ///
    /// One that is held elsewhere is asked for again every second. One that was empty is asked for
    /// after a pause that doubles from 1 s up to [`monitor_interval`](Self::monitor_interval).
    pub fn session_ids(mut self, ids: impl IntoIterator<Item: Into<String>>) -> Self {
        self.options.session_ids = Some(ids.into_iter().map(Into::into).collect());
        self
    }

    /// Makes the processor, which is stopped and has not touched the network.
    ///
    /// It fails with [`InvalidConfiguration`](crate::ErrorKind::InvalidConfiguration), naming the
    /// option, or with [`Unsupported`](crate::ErrorKind::Unsupported) where the broker cannot do
    /// what is asked.
    pub fn build(self) -> Result<ProcessorAsyncClient, Error> {
        let Self { backend, entity, sessions, atomic, batch, options, .. } = self;
        let Self { handlers, layers, hooks, unit_of_work, routes, .. } = self;
        let handler = handlers::the_only(handlers, &layers)?;
        let shape = Shape {
            entity: entity.clone(),
            is_service_bus: backend.is_service_bus(),
            sessions,
            atomic,
            batch,
            has_service: !layers.is_empty() || matches!(handler, Handler::Service(_)),
            has_session_hooks: hooks.session_opened.is_some() || hooks.session_closing.is_some(),
            has_unit_of_work: unit_of_work.is_some(),
        };
        let config = Config::new(&options, &shape)?;

        let (mailbox, mail) = mpsc::unbounded_channel();
        let mailbox = Mailbox(mailbox);
        let mut client = backend.client_for(&entity, &config, &mailbox)?;
        if let Some(routes) = routes? {
            client.telemetry = client.telemetry.with_routes(routes);
        }
        let retry_client =
            config.retry_queue.as_ref().map(|queue| backend.client_for(queue, &config, &mailbox));
        let retry_client =
            retry_client.transpose().map_err(|error| error.context("retry_queue"))?;
        let retry_client =
            retry_client.map(|it| EntityClient { telemetry: client.telemetry.clone(), ..it });

        let (namespace, concurrency) = (backend.namespace().to_owned(), config.flow.concurrency);
        let telemetry = client.telemetry.clone();
        let setup = HandlerSetup { handler, layers, hooks, unit_of_work };
        let blueprint = Blueprint { config, setup, client, retry_client, mailbox, mail };
        let launch = Box::new(|control, errors| blueprint.launch(control, errors));
        let control = Control::new(entity.path(), namespace, concurrency, launch);
        telemetry.observe_health(Arc::downgrade(&control) as _);
        Ok(ProcessorAsyncClient::owning(control))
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
