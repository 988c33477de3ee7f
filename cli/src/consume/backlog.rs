//! Finding out that an entity is empty, for `--until-empty`.
//!
//! A broker that sends nothing may only be slow, so silence merely prompts a peek, which decides.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use servicebus_message::{MessageState, names};
use servicebus_operations::peek::{PAGE, due_time, peek_in_order};
use servicebus_processor::{Error, ErrorKind, ProcessorAsyncClient, ReceivedMessage, Receiver};
use tokio::time::sleep;

const FIRST_PAUSE: Duration = Duration::from_millis(100);
/// Each peek is billed, so they grow rarer while they find something.
const LONGEST_PAUSE: Duration = Duration::from_secs(3);

pub struct Backlog {
    receiver: Receiver,
    /// Whether the scheduled copies of failed messages are this command's to wait for.
    awaits_retries: bool,
    /// The message found last time. Looking there first saves paging past the scheduled ones again.
    found: Option<i64>,
    /// Whether a peek has passed an active message whose encoding is invalid.
    has_malformed: Arc<AtomicBool>,
}

impl Backlog {
    pub fn new(receiver: Receiver, awaits_retries: bool) -> Self {
        let has_malformed = Arc::new(AtomicBool::new(false));
        let flag = has_malformed.clone();
        receiver.operate(move |head| _ = flag.fetch_or(is_active(&head), Relaxed));
        Self { receiver, awaits_retries, found: None, has_malformed }
    }

    /// Waits until the processor has nothing to do, and the entity nothing to give it.
    pub async fn emptied(&mut self, processor: &ProcessorAsyncClient) -> Result<(), Error> {
        let (mut pause, mut received) = (FIRST_PAUSE, 0);
        loop {
            sleep(pause).await;
            let health = processor.health();
            let is_idle = health.in_handlers + health.settling + health.parked == 0;
            if std::mem::replace(&mut received, health.received) < received || !is_idle {
                continue;
            }
            match self.is_empty().await {
                Ok(true) => return Ok(()),
                Err(error) if !error.is_transient() => return Err(error),
                _ => pause = LONGEST_PAUSE.min(pause * 2),
            }
        }
    }

    pub async fn is_empty(&mut self) -> Result<bool, Error> {
        self.has_malformed.store(false, Relaxed);
        if let Some(number) = self.found {
            self.found = self.first_from(number).await?;
        }
        if self.found.is_none() {
            self.found = self.first_from(1).await?;
        }
        if self.found.is_some() || !self.has_malformed.load(Relaxed) {
            return Ok(self.found.is_none());
        }
        // The processor dead-letters a malformed message, unless that is a dead letter already.
        let text = "a malformed message is left, which only a purge of everything removes";
        match self.receiver.entity().is_dead_letter_queue() {
            true => Err(Error::new(ErrorKind::InvalidEncoding, text)),
            false => Ok(false),
        }
    }

    async fn first_from(&self, from: i64) -> Result<Option<i64>, Error> {
        let mut page = peek_in_order(&self.receiver, from, 1).await?;
        while let Some(after) = page.last().and_then(|last| last.sequence_number().checked_add(1)) {
            if let Some(message) = page.iter().find(|message| self.is_awaited(message)) {
                return Ok(Some(message.sequence_number()));
            }
            page = peek_in_order(&self.receiver, after, PAGE).await?;
        }
        Ok(None)
    }

    fn is_awaited(&self, message: &ReceivedMessage) -> bool {
        let is_retry = message.property(names::RETRY_ATTEMPT).is_some();
        is_active(message) || self.awaits_retries && is_retry && due_time(message).is_some()
    }
}

fn is_active(message: &ReceivedMessage) -> bool {
    due_time(message).is_none() && message.state() != MessageState::Deferred
}
