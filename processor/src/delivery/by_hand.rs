//! Who gets to settle a message, and the settlements that a handler makes itself.

use std::sync::Arc;

use futures::{
    FutureExt,
    future::{BoxFuture, Shared, join_all},
};
use servicebus_message::{Error, ErrorKind};
use servicebus_settlement::Outcome;
use servicebus_tracing_glue::in_current_trace;
use smallvec::smallvec;
use tokio::sync::oneshot;

use super::{CallId, Concluded, Effects, Held, conclude, held::State};
use crate::control::{ErrorSource, SharedError};

/// How a handler's own settlement ends.
pub(crate) type Answer = Shared<BoxFuture<'static, Concluded>>;

/// It is `Nobody` again only after a settlement that was not applied.
#[derive(Default)]
pub(super) enum SettledBy {
    #[default]
    Nobody,
    Hand {
        completes: bool,
        removes: bool,
        answer: Answer,
    },
    Processor,
}

impl State {
    pub(crate) fn is_being_settled(&self) -> bool {
        !matches!(self.progress.lock().settled_by, SettledBy::Nobody)
    }

    /// Whether it may come again: its handler has sent it back, or that settlement has failed.
    pub(crate) fn is_returning(&self) -> bool {
        let progress = self.progress.lock();
        matches!(progress.settled_by, SettledBy::Hand { removes, .. } if !removes || progress.refusal.is_some())
    }

    /// The handler's own settlement, if it has made one.
    pub(crate) fn answer_by_hand(&self) -> Option<Answer> {
        match &self.progress.lock().settled_by {
            SettledBy::Hand { answer, .. } => Some(answer.clone()),
            _ => None,
        }
    }

    /// Tells whether the processor may settle it. From then on no handler can.
    pub(crate) fn reserve(&self) -> bool {
        let settled_by = &mut self.progress.lock().settled_by;
        if matches!(settled_by, SettledBy::Hand { .. }) {
            return false;
        }
        *settled_by = SettledBy::Processor;
        true
    }

    /// Waits for a settlement that the handler began and did not wait for, since it may yet fail.
    pub(crate) async fn settled_by_hand(&self) {
        if let Some(answer) = self.answer_by_hand() {
            answer.await;
        }
    }

    /// The source of a handler's error, which may only be passing on its settlement's refusal.
    pub(crate) fn source_of(&self, error: &SharedError) -> ErrorSource {
        match (&self.progress.lock().refusal, error.downcast_ref::<Error>()) {
            (Some((source, refusal)), Some(error)) if refusal.is_clone_of(error) => *source,
            _ => ErrorSource::Handler,
        }
    }

    /// Lets anyone settle it again, after a settlement that was not applied.
    pub(crate) fn reopen(&self, source: ErrorSource, error: &Error) {
        let mut progress = self.progress.lock();
        (progress.settled_by, progress.refusal) =
            (SettledBy::Nobody, Some((source, error.clone())));
    }

    /// The settlements that a completion has to wait for, so as not to overtake in its session.
    fn earlier_settlements(&self) -> Result<Vec<Answer>, Error> {
        let (mut answers, mut earlier) = (Vec::new(), self.progress.lock().earlier.upgrade());
        while let Some(message) = earlier {
            let progress = message.progress.lock();
            let SettledBy::Hand { completes, answer, .. } = &progress.settled_by else {
                return Err(would_overtake());
            };
            answers.push(answer.clone());
            earlier = progress.earlier.upgrade().filter(|_| !completes);
        }
        Ok(answers)
    }
}

impl Held {
    /// The settlement runs on a task of its own, which outlives the handler and the cut-off.
    pub(crate) async fn settle_by_hand(&self, call: CallId, outcome: Outcome) -> Result<(), Error> {
        let (reply, answer) = oneshot::channel();
        self.begin_by_hand(call, outcome, reply)?;
        answer.await.unwrap_or_else(|_| Err(closed_before_answer()))
    }

    fn begin_by_hand(&self, call: CallId, outcome: Outcome, reply: Reply) -> Result<(), Error> {
        let already = |text| Err(Error::new(ErrorKind::AlreadySettled, text));
        if self.is_deleted() {
            return already("the message needs no settlement: it was received and deleted");
        } else if self.consumer().settling.has_unit_of_work {
            let text = "with a unit of work, a message is settled after the commit: return from the \
                        handler, with Failure::permanent to dead-letter it";
            return Err(Error::new(ErrorKind::NotAllowed, text));
        }
        let (completes, removes) = (outcome == Outcome::Complete, outcome.removes());
        let earlier = if completes { self.earlier_settlements() } else { Ok(Vec::new()) };
        let progress = &mut *self.progress.lock();
        if !matches!(progress.settled_by, SettledBy::Nobody) {
            return already("the message is settled already");
        }
        let earlier = earlier?;
        let state = match progress.notes.check_whole(call) {
            Ok(()) if removes => self.link.take_state_for(self.id)?,
            Err(refusal) if completes => return Err(refusal),
            _ => None,
        };
        let sends = Some(progress.notes.close()).filter(|_| completes).unwrap_or_default();
        let settling = self.clone().settle_after(earlier, outcome, Effects { sends, state }, reply);
        let task = tokio::spawn(in_current_trace(settling));
        let answer = task.map(|ended| ended.unwrap_or_else(|_| unanswered())).boxed().shared();
        progress.settled_by = SettledBy::Hand { completes, removes, answer };
        Ok(())
    }

    async fn settle_after(
        self,
        earlier: Vec<Answer>,
        outcome: Outcome,
        effects: Effects,
        reply: Reply,
    ) -> Concluded {
        let (source, control) = (ErrorSource::of(&outcome), &self.consumer().control);
        let concluding = async {
            match join_all(earlier).await.iter().all(Concluded::is_removal) {
                true => conclude(smallvec![(self.clone(), effects)], outcome).await,
                false => Concluded::NotApplied { error: would_overtake(), culprit: None },
            }
        };
        let concluded =
            control.ended.run_until_cancelled(concluding).await.unwrap_or_else(unanswered);
        match &concluded {
            Concluded::Confirmed(_) => drop(reply.send(Ok(()))),
            Concluded::Unconfirmed(error) => {
                self.progress.lock().refusal = Some((source, error.clone()));
                if reply.send(Err(error.clone())).is_err() {
                    control.report(self.error(source, Arc::new(error.clone())));
                }
            }
            Concluded::NotApplied { error, .. } => {
                self.reopen(source, error);
                self.fail(Arc::new(error.clone()));
                drop(reply.send(Err(error.clone())));
            }
        }
        control.progress.notify_waiters();
        concluded
    }
}

type Reply = oneshot::Sender<Result<(), Error>>;

fn would_overtake() -> Error {
    let text = "an earlier message of the session has to be settled first: complete a batch in its \
                order, or return from the handler";
    Error::new(ErrorKind::NotAllowed, text)
}

fn unanswered() -> Concluded {
    Concluded::Unconfirmed(closed_before_answer())
}

fn closed_before_answer() -> Error {
    let text = "the processor closed before the broker answered the settlement";
    Error::new(ErrorKind::OutcomeUnknown, text)
}
