//! The AMQP session through which transactions reach other entities.
//!
//! Service Bus takes a session whose first link is a coordinator as one for transactions across
//! entities. The entity of the next link becomes its *via* entity, and later senders on it are
//! routed through that. Nothing but this order says so.

use std::sync::Arc;

use servicebus_amqp_proto::client::{LinkKind, Placement, SessionId};

use crate::engine::{Engine, LinkEnd};
use crate::link::LinkHandle;

/// Handles that the via entity's own links leave to senders. They work from any session.
const KEPT_FOR_SENDERS: usize = 128;

pub(crate) struct ViaSession {
    pub(crate) id: SessionId,
    via_links: Vec<Arc<LinkEnd>>,
    /// An entity with sessions takes no receiver that is there only to name it.
    is_named_for_good: bool,
}

impl ViaSession {
    pub(crate) fn new(id: SessionId) -> Self {
        Self { id, via_links: Vec::new(), is_named_for_good: false }
    }

    pub(crate) fn place_via_link(id: SessionId, engine: &Engine) -> Placement {
        let has_room = engine.update(|state| state.machine.free_handles(id)) > KEPT_FOR_SENDERS;
        if has_room { Placement::On(id) } else { Placement::Any }
    }

    pub(crate) fn note_via_link(&mut self, link: &LinkHandle, kind: &LinkKind) {
        if link.session == self.id && *kind != LinkKind::Requests {
            self.via_links.retain(|ending| ending.cause.get().is_none());
            self.via_links.push(link.ending.clone());
            self.is_named_for_good |= matches!(kind, LinkKind::SessionReceiver(..));
        }
    }

    pub(crate) fn has_lost_via(&self) -> bool {
        !self.via_links.is_empty() && !self.knows_via()
    }

    /// Whether Azure keeps the via entity once its links are gone is unknown, so that is not assumed.
    pub(crate) fn knows_via(&self) -> bool {
        self.is_named_for_good || self.via_links.iter().any(|ending| ending.cause.get().is_none())
    }
}
