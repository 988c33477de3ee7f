//! Receiving the chosen dead letters, sending their copies, and completing them.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use futures::future::join_all;
use futures::{StreamExt, stream};
use servicebus_processor::{ReceivedMessage, Receiver, Sender};
use tokio_util::sync::CancellationToken;

use super::copy::copy_of;
use crate::outbox;
use crate::target::explained;
use crate::terminal::{Progress, messages, say};

const ROUND: usize = 250;
const QUIET: Duration = Duration::from_secs(3);

pub struct Mover<'a> {
    receiver: &'a Receiver,
    sender: &'a Sender,
    chosen: HashSet<i64>,
    total: usize,
    replayed: usize,
    /// The way past a dead letter that is to stay is to keep it locked.
    held: HashMap<i64, ReceivedMessage>,
    /// How many held ones have come round again, their locks expired, since anything new came.
    repeats: usize,
}

impl<'a> Mover<'a> {
    pub fn new(receiver: &'a Receiver, sender: &'a Sender, chosen: HashSet<i64>) -> Self {
        let total = chosen.len();
        Self { receiver, sender, chosen, total, replayed: 0, held: HashMap::new(), repeats: 0 }
    }

    /// Gives what to tell the user, whether it ends well or not.
    pub async fn run(mut self, interrupted: &CancellationToken) -> Result<String, String> {
        let result = self.move_all(interrupted).await;
        // One that can't be released returns when its lock expires.
        let release = async |message| drop(self.receiver.release(message).await);
        stream::iter(self.held.values()).for_each_concurrent(ROUND, release).await;

        let (count, destination) = (messages(self.total), self.sender.entity());
        let partly = format!("replayed {} of {count} to {destination}", self.replayed);
        match result {
            Ok(()) if self.replayed == self.total => {
                Ok(format!("replayed {count} to {destination}"))
            }
            Ok(()) if self.chosen.is_empty() => {
                Err(format!("{partly}; the rest were refused, and stay dead"))
            }
            Ok(()) => Ok(format!("interrupted: {partly}")),
            Err(cause) => Err(format!("{cause}; {partly}")),
        }
    }

    async fn move_all(&mut self, interrupted: &CancellationToken) -> Result<(), String> {
        let (source, mut progress) = (self.receiver.entity(), Progress::new());
        while !self.chosen.is_empty() {
            progress.show(format!("replayed {} of {}", self.replayed, self.total));
            let count = ROUND.min(self.chosen.len() + self.held.len());
            let receiving = self.receiver.receive(count, QUIET);
            let Some(received) = interrupted.run_until_cancelled(receiving).await else {
                break;
            };
            let received = received
                .map_err(|error| format!("cannot receive from {source}: {}", explained(&error)))?;
            if received.is_empty() {
                return Err("the rest are locked by another receiver, deferred or gone".to_owned());
            }
            let wanted = self.hold_unwanted(received);
            self.replace(wanted).await?;
            if self.repeats > 2 * self.held.len() + ROUND {
                return Err("the rest lie behind more dead letters than can be passed \
                            before their locks expire"
                    .to_owned());
            }
        }
        Ok(())
    }

    fn hold_unwanted(&mut self, received: Vec<ReceivedMessage>) -> Vec<ReceivedMessage> {
        let mut wanted = Vec::new();
        for message in received {
            let number = message.sequence_number();
            let is_repeat = if self.chosen.remove(&number) {
                wanted.push(message);
                false
            } else {
                self.held.insert(number, message).is_some()
            };
            self.repeats = if is_repeat { self.repeats + 1 } else { 0 };
        }
        wanted
    }

    async fn replace(&mut self, dead: Vec<ReceivedMessage>) -> Result<(), String> {
        let source = self.receiver.entity();
        let copies: Vec<_> = dead.iter().map(|message| copy_of(message, source)).collect();
        let mut rest = dead.into_iter();
        while let untried @ [_, ..] = &copies[copies.len() - rest.len()..] {
            let result = outbox::send_in_order(self.sender, untried).await;
            let sent = result.as_ref().map_or_else(|stopped| stopped.sent, |()| untried.len());
            self.replayed += sent;
            let mut fault = self.complete(rest.by_ref().take(sent).collect()).await.err();
            if let (Err(stopped), Some(unsent)) = (result, rest.next()) {
                let number = unsent.sequence_number();
                self.held.insert(number, unsent);
                let refusal = format!("cannot send dead letter {number}: {}", stopped.cause());
                if fault.is_none() && !stopped.blames_the_message() {
                    fault = Some(refusal);
                } else {
                    say(refusal);
                }
            }
            if let Some(fault) = fault {
                self.held.extend(rest.map(|message| (message.sequence_number(), message)));
                return Err(fault);
            }
        }
        Ok(())
    }

    async fn complete(&self, sent: Vec<ReceivedMessage>) -> Result<(), String> {
        let answers = join_all(sent.iter().map(|message| self.receiver.complete(message))).await;
        let failures: Vec<_> = answers.into_iter().filter_map(Result::err).collect();
        failures.first().map_or(Ok(()), |error| {
            let (count, source) = (messages(failures.len()), self.receiver.entity());
            Err(format!("sent {count} that may also still be in {source}: {}", explained(error)))
        })
    }
}
