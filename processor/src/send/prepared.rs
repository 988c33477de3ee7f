//! Sending many messages in as few batches as their entity allows.

use std::collections::BTreeMap;

use servicebus_amqp_connection::{Batch, Encoded, Limits};
use servicebus_message::{Error, ErrorKind, Message};
use servicebus_tracing_glue::{Operation, Stamp, TraceContext};

use super::Sender;

/// The messages of one call to one destination, in their order. They are encoded once, so that each
/// attempt sends the same.
pub(crate) struct Prepared {
    pub(crate) sender: Sender,
    pub(crate) messages: Vec<Encoded>,
    pub(crate) stamps: Vec<Stamp>,
    /// What picks each one's partition.
    keys: Vec<Option<String>>,
}

/// A batch, and where its messages stand among all.
struct Part {
    positions: Vec<usize>,
    batch: Batch,
}

pub(crate) fn partition_key(message: &Message) -> Option<String> {
    message.session_id().or(message.partition_key()).map(str::to_owned)
}

impl Prepared {
    /// Each message may continue a trace of its own.
    pub(crate) fn new(
        sender: &Sender,
        outgoing: impl IntoIterator<Item = (Message, Option<TraceContext>)>,
    ) -> Result<Self, Error> {
        let (mut stamps, mut keys) = (Vec::new(), Vec::new());
        let messages = Encoded::all(outgoing.into_iter().map(|(message, trace)| {
            keys.push(partition_key(&message));
            let (message, stamp) = match trace {
                Some(trace) => trace.in_scope(|| sender.prepare(message))?,
                None => sender.prepare(message)?,
            };
            stamps.push(stamp);
            Ok(message)
        }))?;
        sender.amqp()?.check_support(&messages)?;
        Ok(Self { sender: sender.clone(), messages, stamps, keys })
    }

    /// Attaches the link, and refuses a message that is too large for it.
    pub(super) async fn check(&self) -> Result<(), Error> {
        let limits = self.sender.limits().await?;
        self.messages.iter().try_for_each(|message| limits.check(message))
    }

    pub(super) async fn send(&self) -> Result<(), Error> {
        if self.messages.is_empty() {
            return Ok(());
        }
        let sending = async {
            let send = |batch: Batch| async move { self.sender.deliver(&batch).await };
            self.in_turn(self.sender.limits().await?, "sent", send).await.map(drop)
        };
        self.sender.observe(Operation::Send, &self.stamps, sending).await
    }

    /// Gives the sequence numbers, in the order of the messages.
    pub(super) async fn schedule(&self) -> Result<Vec<i64>, Error> {
        if self.messages.is_empty() {
            return Ok(Vec::new());
        }
        let (amqp, retry) = (self.sender.amqp()?, &self.sender.0.retry);
        let scheduling = async {
            let limits = self.sender.limits().await?.for_scheduling();
            let schedule = |batch: Batch| async move {
                retry.run_paced(|| amqp.schedule(batch.messages())).await
            };
            let mut in_order = vec![0; self.messages.len()];
            for (positions, numbers) in self.in_turn(limits, "scheduled", schedule).await? {
                positions.into_iter().zip(numbers).for_each(|(at, number)| in_order[at] = number);
            }
            Ok(in_order)
        };
        self.sender.observe(Operation::Schedule, &self.stamps, scheduling).await
    }

    /// Gives each batch to `call`, and returns its results with the positions of its messages.
    async fn in_turn<T, F>(
        &self,
        limits: Limits,
        verb: &str,
        call: impl Fn(Batch) -> F,
    ) -> Result<Vec<(Vec<usize>, T)>, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let mut left = self.split([(0..self.messages.len()).collect()], limits)?;
        let mut results = Vec::new();
        while let Some(Part { positions, batch }) = left.pop() {
            let error = match call(batch).await {
                Ok(result) => {
                    results.push((positions, result));
                    continue;
                }
                Err(error) => error,
            };
            let is_refused_batch = error.kind() == ErrorKind::NotAllowed && positions.len() > 1;
            let first_key = &self.keys[positions[0]];
            if is_refused_batch && positions.iter().any(|at| self.keys[*at] != *first_key) {
                let later = left.into_iter().rev().flat_map(|part| part.positions);
                left = self.split(self.by_key(positions.into_iter().chain(later)), limits)?;
            } else if is_refused_batch && first_key.is_none() {
                // With duplicate detection, each message's id is its key.
                left.extend(self.split(positions.into_iter().map(|at| vec![at]), limits)?);
            } else {
                let sent = results.into_iter().flat_map(|(positions, _)| positions).collect();
                return Err(self.with_progress(error, sent, verb));
            }
        }
        Ok(results)
    }

    /// Those without a key come first. An entity with sessions refuses them, and then has none of the rest.
    fn by_key(&self, positions: impl Iterator<Item = usize>) -> Vec<Vec<usize>> {
        let mut groups: BTreeMap<_, Vec<usize>> = BTreeMap::new();
        positions.for_each(|at| groups.entry(&self.keys[at]).or_default().push(at));
        groups.into_values().collect()
    }

    /// The batches of each group, the last one first.
    fn split(
        &self,
        groups: impl IntoIterator<Item = Vec<usize>>,
        limits: Limits,
    ) -> Result<Vec<Part>, Error> {
        let mut parts = Vec::new();
        for group in groups {
            let batches =
                limits.split(group.iter().map(|at| self.messages[*at].clone()).collect())?;
            let mut positions = group.into_iter();
            parts.extend(batches.into_iter().map(|batch| Part {
                positions: positions.by_ref().take(batch.messages().len()).collect(),
                batch,
            }));
        }
        parts.reverse();
        Ok(parts)
    }

    fn with_progress(&self, error: Error, mut sent: Vec<usize>, verb: &str) -> Error {
        sent.sort_unstable();
        let (done, total) = (sent.len(), self.messages.len());
        let which = match sent.last() {
            None => return error,
            Some(last) if last + 1 == done => "the first ",
            Some(_) => "",
        };
        error.context(format!("{which}{done} of {total} messages were {verb}")).with_sent(sent)
    }
}
