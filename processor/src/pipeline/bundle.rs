//! Settlements that have something going with them: messages to send, or a session's new state.

use std::sync::Arc;

use futures::{
    FutureExt, TryFutureExt,
    future::{BoxFuture, Shared},
};
use servicebus_message::{Error, ErrorKind};
use servicebus_settlement::{Lock, Outcome};
use servicebus_tracing_glue::in_current_trace;
use tokio::sync::oneshot;

use super::{
    Held,
    origin::{Disposition, Outgoing, SessionState, Work},
    settle::{Claim, Reply, Settling, closed_before_answer},
};
use crate::{ErrorSource, lifecycle::Event};

/// The end of a bundle, for all who wait for it.
pub(super) type BundleAnswer = Shared<BoxFuture<'static, Result<(), Error>>>;

pub(super) enum BundleEnd {
    /// The settlements were sent, and this came of them.
    Settled(Result<(), Error>),
    /// What goes with them failed, or all was rolled back. The messages are as they were.
    Unsettled(Error),
}

/// It has several messages only if it is a session's batch in one transaction.
pub(super) struct Bundle {
    messages: Vec<(Held, Outcome)>,
    sends: Vec<Outgoing>,
    state: Option<SessionState>,
}

impl Bundle {
    pub(super) fn completing(held: &Held, sends: Vec<Outgoing>) -> Self {
        Self { messages: vec![(held.clone(), Outcome::Complete)], sends, state: None }
    }

    pub(super) async fn settle(self) -> BundleEnd {
        let Self { messages, sends, state } = self;
        let Some((first, outcome)) = messages.first() else {
            return BundleEnd::Settled(Ok(()));
        };
        if !first.pipeline().options.atomic {
            return match first.send(sends).await {
                Ok(()) => BundleEnd::Settled(first.settle(outcome.clone()).await.map(drop)),
                Err(error) => BundleEnd::Unsettled(error),
            };
        }
        match commit(first, &messages, sends, state).await {
            Err(error) if error.kind() != ErrorKind::OutcomeUnknown => {
                for (held, _) in &messages {
                    held.own_lock.iter().for_each(Lock::rolled_back);
                    held.heed_refusal(&error);
                }
                BundleEnd::Unsettled(error)
            }
            answer => {
                for (held, outcome) in messages {
                    held.account(&answer.clone().map(|()| outcome));
                }
                BundleEnd::Settled(answer)
            }
        }
    }
}

async fn commit(
    first: &Held,
    messages: &[(Held, Outcome)],
    sends: Vec<Outgoing>,
    state: Option<SessionState>,
) -> Result<(), Error> {
    let (channel, pipeline) = (&first.channel, first.pipeline());
    let mut dispositions = Vec::with_capacity(messages.len());
    for (held, outcome) in messages {
        held.loss().map_or(Ok(()), Err)?;
        held.keep_renewing();
        held.mark_settling();
        dispositions.push(Disposition {
            message: held.message.clone()?,
            outcome: outcome.clone(),
            holder: pipeline.rules.holder,
            on_link: Some((Arc::clone(&channel.link), held.id)),
        });
    }
    let settler = Arc::clone(&channel.settler);
    let work = Work { sends, state: state.clone(), dispositions, settler };
    let committed = channel.endpoint.outlet.commit(work, first.lost().boxed()).await;
    if let Some(state) = state {
        channel.state.lock().stored = committed.is_ok().then_some(state);
    }
    committed.map(|sent| pipeline.confirmed(sent))
}

/// A bundle in the making, whose messages are claimed as they join it.
pub(super) struct Claimed {
    bundle: Bundle,
    answer: BundleAnswer,
    tell: Reply,
}

impl Claimed {
    pub(super) fn new(state: Option<SessionState>) -> Self {
        let (tell, told) = oneshot::channel();
        let answer = told.map(|told| told.unwrap_or_else(|_| Err(closed_before_answer())));
        let bundle = Bundle { messages: Vec::new(), sends: Vec::new(), state };
        Self { bundle, answer: answer.boxed().shared(), tell }
    }

    /// `settling` is that of `held`, and its claim is open.
    pub(super) fn add(&mut self, held: &Held, settling: &mut Settling, outcome: Outcome) {
        let noted = settling.outbox.close();
        if outcome == Outcome::Complete {
            self.bundle.sends.extend(noted);
        }
        self.bundle.messages.push((held.clone(), outcome.clone()));
        let removing = outcome.removes();
        let answer = self.answer.clone().map_ok(|()| outcome).boxed();
        settling.claim = Claim::Handler { removing, answer };
        settling.bundle = Some(self.answer.clone());
    }

    /// Settles on a task that outlives the handler and the cut-off, since a commit that is dropped
    /// half-way leaves its outcome unknown. `reply` is for a handler that asked for the settlement.
    ///
    /// If the messages stay unsettled, their claims are open again and their attempt has failed.
    pub(super) fn start(self, reply: Option<Reply>) -> BundleAnswer {
        let Self { bundle, answer, tell } = self;
        let messages = bundle.messages.clone();
        tokio::spawn(in_current_trace(async move {
            let Some((first, outcome)) = messages.first() else {
                return drop(tell.send(Ok(())));
            };
            let source = ErrorSource::of(outcome);
            let end = first.pipeline().ended.run_until_cancelled(bundle.settle()).await;
            let result = match end.unwrap_or(BundleEnd::Settled(Err(closed_before_answer()))) {
                BundleEnd::Settled(result) => {
                    first.answer_handler(source, result.clone(), reply);
                    result
                }
                BundleEnd::Unsettled(error) => {
                    messages.iter().for_each(|(held, _)| held.reopen(source, &error));
                    if let Some(reply) = reply {
                        first.fail(error.clone().into());
                        drop(reply.send(Err(error.clone())));
                    }
                    Err(error)
                }
            };
            drop(tell.send(result));
        }));
        answer
    }
}

impl Held {
    /// Sends for a message that is about to be completed, and keeps its lock meanwhile.
    pub(super) async fn send(&self, messages: Vec<Outgoing>) -> Result<(), Error> {
        self.keep_renewing();
        let sent = tokio::select! {
            biased;
            loss = self.lost() => Err(loss),
            sent = self.channel.endpoint.outlet.send(messages) => sent,
        };
        sent.inspect_err(|error| self.heed_refusal(error))
    }

    /// Waits for a bundle that the handler started and did not wait for, since it may yet fail.
    pub(super) async fn bundle_ended(&self) {
        let bundle = self.settling.lock().bundle.take();
        if let Some(bundle) = bundle {
            drop(bundle.await);
        }
    }

    fn heed_refusal(&self, error: &Error) {
        self.heed_loss(error);
        if error.kind() == ErrorKind::Busy {
            self.pipeline().tell(Event::Throttled);
        }
    }
}
