//! A handle to one link of the state machine, whose answers are futures.

use std::sync::Arc;

use bytes::Bytes;
use servicebus_amqp_proto::client::{
    self as proto, Answer, Attached, Cause, DeliveryState, Failure, LinkId, LinkPlan,
    OutgoingDelivery, Payload, Placement, SessionId, Ticket,
};
use servicebus_message::{Confirmation, Error, ErrorKind};
use tokio::sync::{mpsc, oneshot};

use crate::engine::{Engine, Events, LinkEnd, Listeners, Waiter, now};
use crate::errors::of_failure;
use crate::slot::Live;

/// An attached link. Calls take effect in their order, and none blocks. Dropping it detaches.
///
/// Deadlines are the link's own: one that stops answering ends, whether or not anybody still waits.
pub struct LinkHandle {
    pub(crate) engine: Arc<Engine>,
    id: LinkId,
    pub(crate) session: SessionId,
    pub(crate) ending: Arc<LinkEnd>,
    name: String,
    attached: Box<Attached>,
}

/// Makes a send, a settlement or a request part of a transaction.
#[derive(Clone)]
pub struct TransactionId {
    pub(crate) bytes: Bytes,
    /// The transaction lasts no longer than this link.
    pub(crate) coordinator: Arc<LinkHandle>,
}

impl LinkHandle {
    /// If this is cancelled, the pending attach is withdrawn.
    pub(crate) async fn attach(
        engine: &Arc<Engine>,
        plan: LinkPlan,
        placement: Placement,
    ) -> Result<(Self, Events), Error> {
        let ((answer, attached), (sink, events)) = (oneshot::channel(), mpsc::unbounded_channel());
        let ending = Arc::new(LinkEnd::default());
        let listeners = Listeners { attached: Some(answer), events: sink, ending: ending.clone() };
        let begun = engine.update(|state| {
            let (id, session) = state.machine.attach(&plan, placement, now())?;
            state.links.insert(id, listeners);
            Ok((id, session))
        });
        let (id, session) = begun.map_err(|cause| engine.error(cause))?;
        let (engine, name) = (engine.clone(), plan.name);
        let mut link = Self { engine, id, session, ending, name, attached: Box::default() };
        let attached = attached.await.unwrap_or(Err(Cause::ConnectionClosed));
        link.attached = attached.map_err(|cause| link.engine.error(cause))?;
        Ok((link, events))
    }

    /// The link's name, which is also its address for replies.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What the broker's Attach said.
    pub fn attached(&self) -> &Attached {
        &self.attached
    }

    /// Sends an encoded message, and gives the broker's answer. If this is dropped before the
    /// message has begun to leave, it never does.
    pub async fn send(
        &self,
        payload: Payload,
        format: u32,
        transaction: Option<&TransactionId>,
    ) -> Result<(), Error> {
        let txn_id = transaction.map(|it| self.enlist(it)).transpose()?.cloned();
        self.exchange(self.engine.new_ticket(), OutgoingDelivery { payload, format, txn_id })
            .await
            .map(drop)
    }

    pub(crate) async fn exchange(
        &self,
        ticket: Ticket,
        message: OutgoingDelivery,
    ) -> Result<Answer, Error> {
        let answer = self.post(ticket, message);
        let mut withdrawal = Withdrawal { link: self, ticket: Some(ticket) };
        let answer = answer.await;
        withdrawal.ticket = None;
        answer
    }

    /// Queues a message now. It leaves whether or not the future is polled.
    pub(crate) fn post(
        &self,
        ticket: Ticket,
        message: OutgoingDelivery,
    ) -> impl Future<Output = Result<Answer, Error>> + use<> {
        let answer = self.ask(ticket, |machine| machine.send(self.id, message, ticket));
        let dialect = self.engine.dialect;
        async move { flatten(answer.await).map_err(|failure| of_failure(failure, dialect)) }
    }

    /// Adds credit.
    pub fn grant(&self, credit: u32) {
        self.engine.update(|state| state.machine.grant(self.id, credit));
    }

    /// Asks the broker to use or withdraw all credit. [`Drained`](crate::Event::Drained) follows.
    pub fn drain(&self) {
        self.engine.update(|state| state.machine.drain(self.id));
    }

    /// Queues a settlement now. The future gives the broker's answer, and need not be polled.
    ///
    /// An error of the kind `Connection` means that nothing was sent. After a rollback the
    /// delivery can be settled again.
    pub fn settle(
        &self,
        id: u32,
        state: DeliveryState,
        transaction: Option<&TransactionId>,
    ) -> Confirmation {
        let state = match transaction.map(|transaction| self.enlist(transaction)) {
            Some(Ok(transaction)) => state.in_transaction(transaction),
            Some(Err(refusal)) => return Confirmation::given(Err(refusal)),
            None => state,
        };
        let (ticket, (reply, confirmation)) = (self.engine.new_ticket(), Confirmation::channel());
        self.queue(ticket, Waiter::Settlement(reply), |to| to.settle(self.id, id, state, ticket));
        confirmation
    }

    /// Drops what is kept for a delivery that will not be settled on this link.
    pub fn forget(&self, id: u32) {
        self.engine.update(|state| state.machine.forget(self.id, id));
    }

    /// Waits for a sign that the broker still knows the link. If none comes, the link ends.
    pub async fn probe(&self) -> Result<(), Error> {
        let ticket = self.engine.new_ticket();
        let answer = self.ask(ticket, |machine| machine.probe(self.id, ticket));
        flatten(answer.await).map(drop).map_err(|failure| match failure {
            Failure::Unanswered(cause) => self.engine.error(cause),
            other => of_failure(other, self.engine.dialect),
        })
    }

    /// Detaches, and waits a short while for the broker's reply.
    pub async fn close(&self) {
        self.detach();
        self.ending.happened.cancelled().await;
    }

    fn detach(&self) {
        self.engine.update(|state| state.machine.detach(self.id, now()));
    }

    /// The id to put on the wire. The broker would detach a link for one that it does not know.
    pub(crate) fn enlist<'a>(&self, transaction: &'a TransactionId) -> Result<&'a Bytes, Error> {
        let TransactionId { bytes, coordinator } = transaction;
        if !coordinator.is_live() {
            let text = "the transaction was rolled back, because its link was lost";
            Err(Error::new(ErrorKind::Connection, text))
        } else if !Arc::ptr_eq(&coordinator.engine, &self.engine) && self.is_live() {
            Err(Error::new(ErrorKind::NotAllowed, "the transaction is another connection's"))
        } else {
            Ok(bytes)
        }
    }

    fn ask(
        &self,
        ticket: Ticket,
        question: impl FnOnce(&mut proto::Connection),
    ) -> oneshot::Receiver<Result<Answer, Failure>> {
        let (reply, answer) = oneshot::channel();
        self.queue(ticket, Waiter::Question(reply), question);
        answer
    }

    fn queue(&self, ticket: Ticket, waiter: Waiter, question: impl FnOnce(&mut proto::Connection)) {
        self.engine.update(|state| match self.ending.cause.get() {
            Some(cause) => {
                _ = waiter.answer(Err(Failure::NotSent(cause.clone())), self.engine.dialect)
            }
            None => {
                state.waiting.insert(ticket, waiter);
                question(&mut state.machine);
            }
        });
    }
}

impl Live for LinkHandle {
    fn is_live(&self) -> bool {
        self.ending.cause.get().is_none() && self.engine.is_open()
    }
}

impl Drop for LinkHandle {
    fn drop(&mut self) {
        self.detach();
    }
}

struct Withdrawal<'a> {
    link: &'a LinkHandle,
    ticket: Option<Ticket>,
}

impl Drop for Withdrawal<'_> {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket {
            self.link.engine.update(|state| state.machine.withdraw(self.link.id, ticket));
        }
    }
}

fn flatten(
    answer: Result<Result<Answer, Failure>, oneshot::error::RecvError>,
) -> Result<Answer, Failure> {
    answer.unwrap_or(Err(Failure::Unanswered(Cause::ConnectionClosed)))
}
