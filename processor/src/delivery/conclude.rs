//! The only way to settle: automatically, by hand, or for a rescheduled copy.

use std::{mem, sync::Arc};

use futures::{FutureExt, future::Either};
use servicebus_message::{Error, ErrorKind};
use servicebus_settlement::{BUSY_REST, Lock, Outcome};

use super::{Effects, Held, with_blame};
use crate::{
    lifecycle::{Event, Messages},
    send::Outgoing,
    transaction::{Commit, Disposition},
};

#[derive(Clone)]
pub(crate) enum Concluded {
    /// The broker has confirmed this outcome.
    Confirmed(Outcome),
    /// The settlement was sent, and was refused or never answered. No handler may run again for it.
    Unconfirmed(Error),
    /// The messages are as they were, and still ours unless their lock is lost.
    NotApplied {
        error: Error,
        /// The position of the message whose sends failed ahead. Those before it have sent theirs.
        culprit: Option<usize>,
    },
}

impl Concluded {
    pub(super) fn is_removal(&self) -> bool {
        matches!(self, Self::Confirmed(outcome) if outcome.removes())
    }
}

/// Gives `messages` their `outcome`, with their effects. Only a session's batch has several.
///
/// A settlement that has nothing going with it is sent by the time that this returns.
pub(crate) fn conclude(
    messages: Messages<(Held, Effects)>,
    mut outcome: Outcome,
) -> impl Future<Output = Concluded> + use<> {
    if let [(Held(only), _)] = &messages[..] {
        only.message.iter().for_each(|message| outcome.fit_to(message));
    }
    match &messages[..] {
        [(only, effects)] if effects.is_empty() => Either::Left(only.settle(outcome)),
        _ => Either::Right(Box::pin(in_two_steps(messages, outcome))),
    }
}

/// First the sends that go ahead, which under `atomic()` are none. Then the rest, in a transaction
/// if it is more than one thing.
async fn in_two_steps(mut messages: Messages<(Held, Effects)>, outcome: Outcome) -> Concluded {
    messages.iter().for_each(|(held, _)| held.keep_renewing());
    // In turn, since nothing of a session's later message may leave if an earlier one fails.
    for (position, (held, effects)) in messages.iter_mut().enumerate() {
        let goes_ahead = !effects.sends.is_empty() && !held.consumer().settling.atomic;
        if goes_ahead && let Err(error) = held.send(mem::take(&mut effects.sends)).await {
            return Concluded::NotApplied {
                error: held.heed_refusal(error),
                culprit: Some(position),
            };
        }
    }
    if let [(only, effects)] = &messages[..]
        && effects.is_empty()
    {
        return only.settle(outcome).await;
    }
    let (messages, effects): (Vec<Held>, Vec<Effects>) = messages.into_iter().unzip();
    match commit(&messages, effects, &outcome).await {
        Err(mut error) if error.kind() != ErrorKind::OutcomeUnknown => {
            for held in &messages {
                held.own_lock.iter().for_each(Lock::rolled_back);
                error = held.heed_refusal(error);
            }
            Concluded::NotApplied { error, culprit: None }
        }
        answer => {
            let answer = answer.map(|()| outcome);
            messages.iter().for_each(|held| held.account(&answer));
            answer.map_or_else(Concluded::Unconfirmed, Concluded::Confirmed)
        }
    }
}

async fn commit(messages: &[Held], effects: Vec<Effects>, outcome: &Outcome) -> Result<(), Error> {
    let Some(first) = messages.first() else {
        return Ok(());
    };
    let (link, consumer) = (&first.link, first.consumer());
    let mut dispositions = Vec::with_capacity(messages.len());
    for held in messages {
        held.loss().map_or(Ok(()), Err)?;
        held.mark_settling();
        dispositions.push(Disposition {
            message: held.message.clone()?,
            outcome: outcome.clone(),
            holder: consumer.holder(),
            on_link: Some((Arc::clone(&link.receiver), held.id)),
        });
    }
    let state = effects.iter().rev().find_map(|effects| effects.state.clone());
    let sends = effects.into_iter().flat_map(|effects| effects.sends).collect();
    let commit =
        Commit { sends, state: state.clone(), dispositions, settler: Arc::clone(&link.settler) };
    let committed = consumer.output.commit(commit, first.lost().boxed()).await;
    if let Some(state) = state {
        link.remember_state(committed.is_ok().then_some(state));
    }
    committed.map(|sent| first.confirmed(Some(sent)))
}

impl Held {
    async fn send(&self, messages: Vec<Outgoing>) -> Result<(), Error> {
        tokio::select! {
            biased;
            loss = self.lost() => Err(loss),
            sent = self.consumer().output.send(messages) => sent,
        }
    }

    fn heed_refusal(&self, error: Error) -> Error {
        self.heed_loss(&error);
        if error.kind() == ErrorKind::Busy {
            self.consumer().mailbox.tell(Event::Throttled(BUSY_REST));
        }
        with_blame(error)
    }
}
