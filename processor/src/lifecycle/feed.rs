//! One retained link to an entity without sessions, which is attached again whenever it is lost.

use std::time::Duration;

use servicebus_message::Error;
use servicebus_settlement::Target;
use tokio::time::Instant;

use super::{
    Action, LinkId, LinkNews,
    credit::Credit,
    intake::{Shared, earliest},
    recovery::Recovery,
};

/// For how long a replaced link may be silent before nothing is taken to be on its way.
const REPLACED_LINK_PATIENCE: Duration = Duration::from_secs(60);

/// The entity that a feed receives from.
#[derive(Clone, Copy)]
pub(super) enum Role {
    Main,
    RetryQueue,
}

enum Attachment {
    Absent,
    Opening(LinkId),
    Open(Credit),
}

pub(super) struct Feed {
    pub(super) recovery: Recovery,
    role: Role,
    attachment: Attachment,
    /// A link whose drain was late, and when to close it. A message that is still on its way there
    /// would lose its lock with it.
    replaced: Option<(LinkId, Instant)>,
}

impl Feed {
    pub(super) fn new(role: Role) -> Self {
        Self { recovery: Recovery::default(), role, attachment: Attachment::Absent, replaced: None }
    }

    /// Whether `link` is its current one.
    pub(super) fn has(&self, link: LinkId) -> bool {
        match &self.attachment {
            Attachment::Absent => false,
            Attachment::Opening(opening) => *opening == link,
            Attachment::Open(credit) => credit.link == link,
        }
    }

    pub(super) fn credit(&self) -> Option<&Credit> {
        if let Attachment::Open(credit) = &self.attachment { Some(credit) } else { None }
    }

    pub(super) fn credit_mut(&mut self) -> Option<&mut Credit> {
        if let Attachment::Open(credit) = &mut self.attachment { Some(credit) } else { None }
    }

    pub(super) fn outstanding(&self) -> usize {
        self.credit().map_or(0, Credit::outstanding)
    }

    pub(super) fn opened<M>(&mut self, link: LinkId, error: Option<Error>, shared: &mut Shared<M>) {
        match error {
            None => {
                self.attachment = Attachment::Open(Credit::new(link, shared));
                self.recovery.link_works(link, shared);
            }
            Some(error) => {
                self.attachment = Attachment::Absent;
                self.recovery.link_failed(link, error, shared);
            }
        }
    }

    /// Takes note of what happened on a link, if that is one of its own.
    pub(super) fn link_news<M>(
        &mut self,
        link: LinkId,
        news: &LinkNews<M>,
        shared: &mut Shared<M>,
    ) {
        if let Some((_, closes_at)) = self.replaced.as_mut().filter(|(it, _)| *it == link) {
            return match news {
                LinkNews::Delivered(_) => *closes_at = shared.now + REPLACED_LINK_PATIENCE,
                LinkNews::Drained | LinkNews::Failed(_) => self.close_replaced(shared),
                _ => {}
            };
        }
        let Some(credit) = self.credit_mut().filter(|credit| credit.link == link) else {
            return;
        };
        match news {
            LinkNews::Delivered(_) => {
                credit.delivered(shared.now);
                self.recovery.delivered(link);
            }
            LinkNews::Drained => credit.drained(),
            LinkNews::ProbeAnswered => credit.probe_answered(shared.now),
            LinkNews::Failed(error) => {
                self.close_current(Some(error), shared);
                self.recovery.link_failed(link, error.clone(), shared);
            }
            _ => {}
        }
    }

    /// Keeps a link attached while the processor is `running`, and tells when to look again.
    pub(super) fn advance<M>(
        &mut self,
        running: bool,
        wants_credit: bool,
        shared: &mut Shared<M>,
    ) -> Option<Instant> {
        if self.replaced.is_some_and(|(_, closes_at)| closes_at <= shared.now) {
            self.close_replaced(shared);
        }
        let due = self.keep_attached(running, wants_credit, shared);
        earliest([due, self.replaced.map(|(_, closes_at)| closes_at)])
    }

    fn keep_attached<M>(
        &mut self,
        running: bool,
        wants_credit: bool,
        shared: &mut Shared<M>,
    ) -> Option<Instant> {
        if let Attachment::Open(credit) = &mut self.attachment {
            let due = credit.watch(shared);
            // A link whose drain went unanswered can take no credit. Until some is wanted, it is
            // still the best way to settle and release.
            if credit.is_flowing() || credit.is_draining() || !wants_credit {
                return due;
            }
            if credit.may_deliver() {
                let link = credit.link;
                self.close_replaced(shared);
                self.replaced = Some((link, shared.now + REPLACED_LINK_PATIENCE));
                self.attachment = Attachment::Absent;
            }
            self.close_current(None, shared);
        }
        if !running || matches!(self.attachment, Attachment::Opening(_)) {
            return None;
        }
        let wait = self.recovery.wait(shared.now);
        if wait.is_none() {
            let link = shared.new_link();
            self.attachment = Attachment::Opening(link);
            shared.actions.push(match self.role {
                Role::Main => Action::Open(link, Target::Messages),
                Role::RetryQueue => Action::OpenRetryQueue(link),
            });
        }
        wait
    }

    pub(super) fn close<M>(&mut self, shared: &mut Shared<M>) {
        self.close_replaced(shared);
        self.close_current(None, shared);
    }

    fn close_replaced<M>(&mut self, shared: &mut Shared<M>) {
        shared.actions.extend(self.replaced.take().map(|(link, _)| Action::Close(link)));
    }

    /// The link has failed if there is a `cause`.
    fn close_current<M>(&mut self, cause: Option<&Error>, shared: &mut Shared<M>) {
        if let Attachment::Open(credit) = &self.attachment {
            credit.close(cause, shared);
            self.attachment = Attachment::Absent;
        }
    }
}
