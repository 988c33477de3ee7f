//! A processor whose handlers run until the test ends them.

use std::{sync::Arc, time::Duration};

use parking_lot::{Mutex, MutexGuard};
use tokio::{
    sync::oneshot,
    time::{Instant, sleep},
};

use super::fake::{Fake, World};
pub use crate::{ErrorKind::*, ErrorSource as Source, *};

pub fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

pub fn error(kind: ErrorKind) -> Error {
    Error::new(kind, kind.as_str())
}

pub fn text(context: &MessageContext) -> String {
    context.message().text().unwrap().to_owned()
}

pub fn tasks() -> usize {
    tokio::runtime::Handle::current().metrics().num_alive_tasks()
}

pub enum End {
    Ok,
    Err(BoxError),
    Panic,
}

pub fn failure() -> End {
    End::Err("it failed".into())
}

struct Call {
    contexts: Vec<MessageContext>,
    end: oneshot::Sender<End>,
}

#[derive(Clone)]
pub struct Rig {
    pub world: Arc<Mutex<World>>,
    pub started: Instant,
    pub errors: Arc<Mutex<Vec<ErrorContext>>>,
    calls: Arc<Mutex<Vec<Call>>>,
}

impl Rig {
    /// A broker with a message for each word. `a1` is in the session `a`, and `1` in none.
    pub fn new(words: &str) -> Self {
        let (errors, calls) = Default::default();
        let rig = Self {
            world: Arc::new(Mutex::new(World::new())),
            started: Instant::now(),
            errors,
            calls,
        };
        rig.send(words);
        rig
    }

    pub fn send(&self, words: &str) {
        for word in words.split_whitespace() {
            let message = Message::new(word.to_owned()).with_message_id(word);
            let message = match word.trim_end_matches(char::is_numeric) {
                session if session.len() == 1 => message.with_session_id(session),
                _ => message,
            };
            self.world().enqueue(message, Duration::ZERO);
        }
    }

    pub fn world(&self) -> MutexGuard<'_, World> {
        self.world.lock()
    }

    pub fn builder(&self, entity: impl Into<Entity>, sessions: bool) -> ProcessorBuilder {
        let errors = Arc::clone(&self.errors);
        let builder =
            ProcessorBuilder::new(Arc::new(Fake(Arc::clone(&self.world))), entity.into(), sessions);
        builder.process_error(|error| async move {
            errors.lock().push(error);
            Ok(())
        })
    }

    pub fn plain(&self) -> ProcessorBuilder {
        self.builder("jobs", false)
    }

    pub fn sessions(&self) -> ProcessorBuilder {
        self.builder("jobs", true)
    }

    /// The handler: it waits for [`end`](Self::end).
    pub async fn handle(self, contexts: Vec<MessageContext>) -> Result<(), BoxError> {
        let (end, ended) = oneshot::channel();
        self.calls.lock().push(Call { contexts, end });
        match ended.await.unwrap() {
            End::Ok => Ok(()),
            End::Err(error) => Err(error),
            End::Panic => std::panic::resume_unwind(Box::new("boom")),
        }
    }

    pub fn with_handler(&self, builder: ProcessorBuilder) -> ProcessorBuilder {
        let rig = self.clone();
        builder.process_message(|context| rig.handle(vec![context]))
    }

    pub fn with_batches(
        &self,
        builder: ProcessorBuilder,
        size: usize,
        wait: Duration,
    ) -> ProcessorBuilder {
        let rig = self.clone();
        builder.process_batch(size, wait, |batch| rig.handle(batch))
    }

    pub async fn start(&self, builder: ProcessorBuilder) -> ProcessorAsyncClient {
        self.start_as_is(self.with_handler(builder)).await
    }

    pub async fn start_as_is(&self, builder: ProcessorBuilder) -> ProcessorAsyncClient {
        let processor = builder.build().unwrap();
        processor.start().await.unwrap();
        self.settle().await;
        processor
    }

    /// Lets everything happen that needs no time. A paused clock moves only when all tasks are idle.
    pub async fn settle(&self) {
        sleep(ms(1)).await;
    }

    pub async fn pass(&self, time: Duration) {
        let end = Instant::now() + time;
        while Instant::now() < end {
            sleep(ms(250).max(time / 50).min(end - Instant::now())).await;
            self.world().pump();
        }
        self.settle().await;
    }

    /// The messages of each running handler.
    pub fn contexts(&self) -> Vec<Vec<MessageContext>> {
        let mut calls = self.calls.lock();
        calls.retain(|call| !call.end.is_closed());
        calls.iter().map(|call| call.contexts.clone()).collect()
    }

    /// The bodies in the running handlers, with `+` between those of a batch.
    pub fn running(&self) -> String {
        let name = |contexts: &Vec<MessageContext>| {
            contexts.iter().map(text).collect::<Vec<_>>().join("+")
        };
        self.contexts().iter().map(name).collect::<Vec<_>>().join(" ")
    }

    pub fn context(&self, word: &str) -> MessageContext {
        let found = self.contexts().concat().into_iter().find(|context| text(context) == word);
        found.unwrap_or_else(|| panic!("{word} is not among the running: {}", self.running()))
    }

    pub async fn end(&self, word: &str, end: End) {
        self.context(word);
        let index = self
            .calls
            .lock()
            .iter()
            .position(|call| call.contexts.iter().any(|context| text(context) == word));
        let _ = self.calls.lock().remove(index.unwrap()).end.send(end);
        self.settle().await;
    }

    /// What the processor has asked of the broker since the last time, without renewals.
    pub fn asked(&self) -> String {
        let calls = std::mem::take(&mut self.world().calls).into_iter().map(|(_, call)| call);
        calls.filter(|call| !call.starts_with("renew")).collect::<Vec<_>>().join(", ")
    }

    /// The whole seconds at which the processor asked for something that begins with `prefix`.
    pub fn seconds_of(&self, prefix: &str) -> Vec<u64> {
        self.times_of(prefix).iter().map(|time| (*time + ms(100)).as_secs()).collect()
    }

    pub fn times_of(&self, prefix: &str) -> Vec<Duration> {
        let world = self.world();
        world
            .calls
            .iter()
            .filter(|(_, call)| call.starts_with(prefix))
            .map(|(at, _)| *at - self.started)
            .collect()
    }

    /// The errors since the last time.
    pub fn reported(&self) -> Vec<(ErrorSource, ErrorKind)> {
        let errors = std::mem::take(&mut *self.errors.lock());
        errors.iter().map(|error| (error.source(), error.kind())).collect()
    }

    /// How many deliveries have counted against each message that the broker still has.
    pub fn charges(&self) -> Vec<u32> {
        self.world().messages.values().map(|stored| stored.charged).collect()
    }

    pub async fn break_links(&self, kind: ErrorKind) {
        let links = self.world().links.len();
        (0..links).for_each(|link| self.world().end_link(link, error(kind)));
        self.settle().await;
    }
}
