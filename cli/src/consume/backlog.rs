//! Finding out that an entity is empty, for `--until-empty`.
//!
//! A broker that sends nothing may only be slow, so silence merely prompts a peek, which decides.

use std::time::Duration;

use servicebus_message::{MessageState, names};
use servicebus_operations::peek::{PAGE, due_time, peek_in_order};
use servicebus_processor::{Error, ProcessorAsyncClient, ReceivedMessage, Receiver};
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
}

impl Backlog {
    pub fn new(receiver: Receiver, awaits_retries: bool) -> Self {
        Self { receiver, awaits_retries, found: None }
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
        if let Some(number) = self.found {
            self.found = self.first_from(number).await?;
        }
        if self.found.is_none() {
            self.found = self.first_from(1).await?;
        }
        Ok(self.found.is_none())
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
        match due_time(message) {
            Some(_) => self.awaits_retries && message.property(names::RETRY_ATTEMPT).is_some(),
            None => message.state() != MessageState::Deferred,
        }
    }
}
