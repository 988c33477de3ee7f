//! What a test or an administrator does to a running broker from outside.

use std::num::NonZeroU64;

use super::connection::HIGH_WATER;
use super::link::{LinkEndpoint, NodeKind, Stage};
use super::{ConnectionId, LinkId, Server};
use crate::clock::Millis;
use crate::condition::{Condition, Refusal};
use crate::description::Status;
use crate::entities::EntityId;

impl Server {
    pub fn set_status(&mut self, entity: EntityId, status: Status) -> Result<(), Refusal> {
        self.namespace.get_mut(entity)?.store.options.status = status;
        self.detach_unusable_links();
        Ok(())
    }

    pub fn remove_entity(&mut self, entity: EntityId) -> Result<(), Refusal> {
        self.namespace.remove(entity)?;
        self.detach_unusable_links();
        let namespace = &self.namespace;
        self.waiting.retain(|&id, _| namespace.get(id).is_ok());
        Ok(())
    }

    pub(super) fn delete_idle_entities(&mut self) {
        while let Some(id) = self.namespace.next_idle(|id| {
            self.waiting.get(&id).is_some_and(|waiting| !waiting.acceptors.is_empty())
        }) {
            // It fails only for a dead-letter queue, and those have no idle time.
            let _ = self.remove_entity(id);
        }
    }

    pub(super) fn detach_unusable_links(&mut self) {
        let check = |link: &LinkEndpoint, entity| match link.node {
            _ if self.namespace.get(entity).is_err() => Err(Refusal::not_found(&link.path)),
            NodeKind::Entity if link.peer_receives => self.namespace.check_receive(entity),
            NodeKind::Entity => self.namespace.check_send(entity, link.via),
            _ => Ok(()),
        };
        let unusable =
            |(&id, link): (&LinkId, &LinkEndpoint)| Some((id, check(link, link.entity?).err()?));
        let links: Vec<(LinkId, Refusal)> = self.links.iter().filter_map(unusable).collect();
        for (id, refusal) in links {
            self.detach(id, refusal);
        }
    }

    /// The open send and receive links of one entity, or the open links of every kind.
    fn open_links(&self, entity: Option<EntityId>) -> Vec<LinkId> {
        let is_meant = |link: &LinkEndpoint| {
            link.stage == Stage::Open
                && (entity.is_none() || (link.node, link.entity) == (NodeKind::Entity, entity))
        };
        let links = self.links.iter().filter(|(_, link)| is_meant(link));
        links.map(|(&id, _)| id).collect()
    }

    pub fn detach_links(&mut self, entity: Option<EntityId>, condition: Condition) {
        for id in self.open_links(entity) {
            self.detach(id, condition.because("The link was detached by an injected fault."));
        }
    }

    pub fn forget_links(&mut self, entity: Option<EntityId>) {
        for id in self.open_links(entity) {
            self.retire(id, Stage::Forgotten);
        }
    }

    fn connection_ids(&self) -> Vec<ConnectionId> {
        self.connections.keys().copied().collect()
    }

    pub fn cut_connections(&mut self) {
        for id in self.connection_ids() {
            self.disconnect(id);
        }
    }

    pub fn close_connections(&mut self, condition: Condition) {
        for id in self.connection_ids() {
            let refusal = condition.because("The connection was closed by an injected fault.");
            self.close(id, Some(refusal));
        }
    }

    pub fn black_hole_connections(&mut self) {
        for connection in self.connections.values_mut() {
            connection.is_black_hole = true;
        }
    }

    /// Lets only a hundredth of a second's deliveries wait for each socket, ahead of replies.
    pub fn set_bandwidth(&mut self, bytes_per_second: Option<NonZeroU64>) {
        let slice = bytes_per_second.map_or(u64::MAX, |rate| rate.get().div_ceil(100));
        self.high_water = slice.min(HIGH_WATER as u64) as usize;
        for connection in self.connections.values_mut() {
            connection.outbox.high_water = self.high_water;
        }
    }

    pub fn set_skew(&mut self, skew: Millis) {
        self.skew = skew;
        for id in self.connection_ids() {
            self.watch_connection_soon(id);
        }
    }

    /// Moves the clock on, without counting the jump as silence from the clients.
    pub fn fast_forward(&mut self, by: std::time::Duration) {
        self.clock.jump(by);
        let now = self.clock.now();
        for connection in self.connections.values_mut() {
            connection.activity.last_read = now;
        }
        self.catch_up();
    }
}
