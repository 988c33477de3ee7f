//! Handlers that send, with and without `atomic()`, and transactions by hand.

mod atomic;
mod by_hand;
mod noted;
mod sagas;

use crate::rig::*;

/// The queue `jobs` of a [`Rig`], and two queues to send to.
struct Chain {
    rig: Rig,
    invoices: EntityHandle,
    audit: EntityHandle,
}

impl Chain {
    async fn new(sessions: bool, words: &str) -> Self {
        let rig = Rig::new(sessions, words).await;
        let [invoices, audit] =
            ["invoices", "audit"].map(|it| rig.bus.broker().add_queue(it).unwrap());
        Self { rig, invoices, audit }
    }

    /// Its handler sends the body on, and then fails where the test says so.
    fn forwarding(&self, atomic: bool) -> ProcessorBuilder {
        let handlers = self.handlers.clone();
        self.atomic_if(atomic).process_message(|context| async move {
            handlers.note([&context]);
            forward(&context)?;
            handlers.result(&context)
        })
    }

    fn atomic_if(&self, atomic: bool) -> ProcessorBuilder {
        if atomic { self.builder().atomic() } else { self.builder() }
    }

    fn inject(&self, fault: Fault) {
        self.bus.broker().inject(fault);
    }

    /// The bodies in `jobs`, `invoices` and `audit`.
    fn contents(&self) -> [String; 3] {
        [&self.queue, &self.invoices, &self.audit].map(bodies)
    }

    fn reported(&self) -> Vec<(ErrorSource, ErrorKind)> {
        self.handlers.errors().iter().map(|error| (error.source(), error.kind())).collect()
    }
}

impl std::ops::Deref for Chain {
    type Target = Rig;

    fn deref(&self) -> &Rig {
        &self.rig
    }
}

fn forward(context: &MessageContext) -> Result<(), Error> {
    context.send("invoices", text(context).to_owned())?;
    context.send("audit", text(context).to_owned())
}

fn bodies(entity: &EntityHandle) -> String {
    entity.messages().iter().map(|message| message.text().unwrap()).collect::<Vec<_>>().join(" ")
}
