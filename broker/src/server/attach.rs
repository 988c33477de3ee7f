//! Attaching links, and accepting sessions with them.

use std::collections::VecDeque;
use std::sync::Arc;

use super::auth::Rights;
use super::connection::{HANDLE_MAX, illegal};
use super::faults::{Reply, Verdict};
use super::intake::SENDER_CREDIT;
use super::link::{Drain, Link, Node, Port, Stage};
use super::{ConnectionId, LinkId, Server};
use crate::amqp::field::{Field, code};
use crate::amqp::frame::{Attach, address_of};
use crate::amqp::writer::Writer;
use crate::clock::{Millis, ticks};
use crate::condition::{Condition, Refusal};
use crate::entities::EntityId;
use crate::entities::address::{managed_entity, path_of};
use crate::entities::content::check_session_id;
use crate::entities::store::ReceiveMode;
use crate::fault::Operation;
use crate::ledger::EventKind;

const MAX_LINKS: usize = 10_000;
const MAX_ATTACH_SIZE: usize = 8 * 1024;
const MAX_SESSION_WAIT: Millis = 65_000;
const SESSION_FILTER: &str = "com.microsoft:session-filter";
const SOURCE_FILTER: usize = 7;
const SETTLED: u8 = 1;

/// The value of the session filter, if the source has one: bare, or described as Go sends it.
fn session_filter<'a>(attach: &Attach<'a>) -> Option<Field<'a>> {
    let source = attach.source.composite().filter(|_| attach.peer_receives)?;
    source.1.fields::<11>()[SOURCE_FILTER].entry(SESSION_FILTER)
}

impl Server {
    pub(super) fn on_attach(
        &mut self,
        connection_id: ConnectionId,
        channel: u16,
        attach: Attach,
    ) -> Result<(), Refusal> {
        self.make_room(connection_id, channel, &attach)?;
        let path = path_of(address_of(attach.node()).unwrap_or_default());
        let (node, path) = match managed_entity(&path) {
            Some(entity) => (Node::Management, entity),
            None if path.eq_ignore_ascii_case("$cbs") => (Node::Cbs, "$cbs"),
            None => (Node::Entity, &*path),
        };
        let link = Link {
            connection: connection_id,
            channel,
            peer_handle: attach.handle,
            handle: None,
            name: attach.name.into(),
            path: path.into(),
            node,
            peer_receives: attach.peer_receives,
            mode: match attach.snd_settle_mode {
                Some(SETTLED) => ReceiveMode::Delete,
                _ => ReceiveMode::PeekLock,
            },
            stage: Stage::Attaching,
            request: attach.raw.to_vec(),
            entity: None,
            session_id: None,
            reply_address: address_of(attach.target).map(str::to_owned),
            delivery_count: match attach.peer_receives {
                true => 0,
                false => attach.initial_delivery_count,
            },
            credit: 0,
            credit_in_line: 0,
            drain: Drain::No,
            is_blocked: false,
            is_starved: false,
            arriving: None,
            leaving: None,
            replies: VecDeque::new(),
            last_used: self.now(),
            timer: None,
        };
        let id = self.next_id();
        self.session(connection_id, channel)?.links.insert(attach.handle, id);
        let connection = self.connection(connection_id)?;
        connection.link_count += 1;
        connection.links_by_name.insert(link.name.clone(), id);
        if node != Node::Entity && attach.peer_receives {
            connection.reply_links.push(id);
        }
        self.links.insert(id, link);

        let operations: &[Operation] = match node {
            Node::Management | Node::Cbs => &[],
            _ if session_filter(&attach).is_some() => {
                self.usage.session_accepts += 1;
                self.usage.billed_operations += 1;
                &[Operation::Attach, Operation::AcceptSession]
            }
            _ => &[Operation::Attach],
        };
        self.traffic.attaches += u64::from(node == Node::Entity);
        self.intercept(operations, path, move |server, Verdict { permit, reply }| {
            if let Err(refusal) = permit.and_then(|()| server.bind(id, reply)) {
                server.reply(reply, move |server| server.detach(id, refusal));
            }
        });
        Ok(())
    }

    /// Refuses an attach that breaks the protocol or the connection's limits.
    fn make_room(
        &mut self,
        id: ConnectionId,
        channel: u16,
        attach: &Attach,
    ) -> Result<(), Refusal> {
        if let Ok(old) = self.link_at(id, channel, attach.handle) {
            if self.links.get(&old).is_some_and(Link::is_live) {
                return Err(illegal(format!("Handle {} is in use.", attach.handle)));
            }
            self.remove_link(old);
        }
        let limit = if attach.raw.len() > MAX_ATTACH_SIZE {
            format!("An attach may take at most {MAX_ATTACH_SIZE} bytes.")
        } else if self.session(id, channel)?.links.len() > HANDLE_MAX as usize {
            format!("A session may have at most {} links.", HANDLE_MAX + 1)
        } else if self.connection(id)?.link_count >= MAX_LINKS {
            format!("A connection may have at most {MAX_LINKS} links.")
        } else {
            return Ok(());
        };
        Err(Condition::ResourceLimitExceeded.because(limit))
    }

    /// Whether the link's connection holds a token that covers it.
    pub(super) fn check_access(&self, id: LinkId) -> Result<(), Refusal> {
        let Some(link) = self.links.get(&id) else {
            return Ok(());
        };
        let Some(grants) = self.connections.get(&link.connection).map(|open| &open.grants) else {
            return Ok(());
        };
        match link.node {
            Node::Cbs => Ok(()),
            Node::Management => grants.check(&format!("{}/$management", link.path), None),
            Node::Entity if link.peer_receives => grants.check(&link.path, Some(Rights::Listen)),
            Node::Entity => grants.check(&link.path, Some(Rights::Send)),
        }
    }

    /// Ties a link to its node. It opens now, or when a session is free for it.
    fn bind(&mut self, id: LinkId, reply: Reply) -> Result<(), Refusal> {
        let Some(link) = self.links.get(&id).filter(|link| link.is_live()) else {
            return Ok(());
        };
        let (node, request) = (link.node, link.request.clone());
        let attach = Attach::read(Field::first(&request));
        let attach = attach.ok_or_else(|| illegal("The attach is malformed."))?;
        check_supported(&attach)?;
        self.check_access(id)?;
        if node != Node::Cbs {
            let entity = self.namespace.find(&link.path)?;
            if let Some(link) = self.links.get_mut(&id) {
                link.entity = Some(entity);
            }
            match node {
                Node::Entity if attach.peer_receives => {
                    return self.bind_consumer(id, entity, &attach, reply);
                }
                Node::Entity => self.namespace.check_send(entity)?,
                Node::Management | Node::Cbs => {}
            }
        }
        self.reply(reply, move |server| server.open_link(id, None));
        Ok(())
    }

    fn bind_consumer(
        &mut self,
        id: LinkId,
        entity: EntityId,
        attach: &Attach,
        reply: Reply,
    ) -> Result<(), Refusal> {
        self.namespace.check_receive(entity)?;
        self.check_receiver_count(entity)?;
        let store = &self.namespace.get(entity)?.store;
        let filter = match (session_filter(attach), store.options.requires_session) {
            (Some(filter), true) => filter.described().map_or(filter, |(_, value)| value),
            (None, false) => {
                self.reply(reply, move |server| server.open_link(id, None));
                return Ok(());
            }
            (None, true) => {
                return Err(Condition::NotAllowed.because(format!(
                    "It is not possible for an entity that requires sessions to create a \
                     non-sessionful message receiver: '{}'.",
                    store.path
                )));
            }
            (Some(_), false) => {
                return Err(Condition::NotAllowed.because(format!(
                    "A sessionful message receiver cannot be created on an entity that does not \
                     require sessions: '{}'.",
                    store.path
                )));
            }
        };
        if let Some(session) = filter.text() {
            check_session_id(session)?;
            return self.grant_session(id, entity, session.into(), reply);
        }
        if !filter.is_null() {
            let text = "The session filter has to be a string or null.";
            return Err(Condition::ArgumentError.because(text));
        }
        let wait = attach.properties.get("com.microsoft:timeout");
        let wait = wait.integer().or(wait.float().map(|wait| wait as Millis));
        let wait = wait.unwrap_or(MAX_SESSION_WAIT).clamp(0, MAX_SESSION_WAIT);
        self.set_link_timer(id, self.now() + wait, move |server| {
            let text = format!("No session became available within {wait} ms.");
            server.leave_line(id);
            server.reply(reply, move |server| server.detach(id, Condition::Timeout.because(text)));
        });
        self.await_session(id, entity, reply);
        Ok(())
    }

    pub(super) fn grant_session(
        &mut self,
        id: LinkId,
        entity: EntityId,
        session: Arc<str>,
        reply: Reply,
    ) -> Result<(), Refusal> {
        let until = (self.namespace)
            .update(entity, |store, effects| store.accept_session(&session, id, effects))?;
        if let Some(link) = self.links.get_mut(&id) {
            link.session_id = Some(session);
            let timer = link.timer.take();
            self.cancel(timer);
        }
        self.reply(reply, move |server| server.open_link(id, Some(until)));
        Ok(())
    }

    fn open_link(&mut self, id: LinkId, session_locked_until: Option<Millis>) {
        let locked_until = session_locked_until.map(|until| until + self.skew);
        let max_message_size = self.settings.max_message_size;
        let Some(mut port) = self.port(id).filter(|port| port.link.is_live()) else {
            return;
        };
        port.send_attach(max_message_size, locked_until);
        // Credit that came behind the attach counts from now.
        let credit = std::mem::take(&mut port.link.credit);
        port.link.stage = Stage::Open;
        port.link.last_used = port.namespace.effects.now;
        if port.link.peer_receives {
            port.link.set_credit(credit, port.namespace);
        } else {
            port.link.credit = SENDER_CREDIT;
            port.send_flow(false);
        }
        if let (Node::Entity, Some(entity)) = (port.link.node, port.link.entity) {
            let (path, receives) = (port.link.path.clone(), port.link.peer_receives);
            (self.namespace)
                .apply(entity, |store, _| store.ledger.receivers += u64::from(receives));
            self.log(EventKind::Attached, Some(path.clone()));
            self.watch_link(id);
            self.intercept(&[Operation::KeepLink], &path, move |server, verdict| {
                if let Err(refusal) = verdict.permit {
                    server.detach(id, refusal);
                }
            });
        }
        self.pump(id);
    }
}

fn check_supported(attach: &Attach) -> Result<(), Refusal> {
    let via = attach.properties.get("com.microsoft:transfer-destination-address");
    if matches!(attach.target.composite(), Some((code::COORDINATOR, _))) || !via.is_null() {
        let text = "The embedded broker does not support transactions or send-via.";
        return Err(Condition::NotImplemented.because(text));
    }
    match address_of(attach.node()) {
        Some(_) => Ok(()),
        None => Err(Condition::NotAllowed.because("The link names no address.")),
    }
}

impl Port<'_> {
    fn send_attach(&mut self, max_message_size: usize, session_locked_until: Option<Millis>) {
        let request = std::mem::take(&mut self.link.request);
        let Some(attach) = Attach::read(Field::first(&request)) else {
            return;
        };
        let handle = *self.link.handle.insert(self.session.handles.take());
        let session_id = self.link.session_id.clone();
        self.frame(code::ATTACH, |fields| {
            fields.string(attach.name).uint(handle).boolean(!attach.peer_receives);
            fields.optional(attach.snd_settle_mode, Writer::ubyte);
            fields.optional(attach.rcv_settle_mode, Writer::ubyte);
            match &session_id {
                Some(id) => write_session_source(fields, &attach, id),
                None => _ = fields.raw(attach.source.raw),
            }
            fields.raw(attach.target.raw).nulls(2);
            fields.optional(attach.peer_receives.then_some(0), Writer::uint);
            fields.ulong(max_message_size as u64).nulls(2);
            fields.optional(session_locked_until, |fields, until| {
                fields
                    .map(|map| _ = map.symbol("com.microsoft:locked-until-utc").long(ticks(until)))
            });
        });
    }

    /// The first half of a refusal: an attach with neither source nor target.
    pub fn send_refusing_attach(&mut self) {
        let handle = *self.link.handle.insert(self.session.handles.take());
        let (name, peer_receives) = (self.link.name.clone(), self.link.peer_receives);
        self.frame(code::ATTACH, |fields| {
            fields.string(&name).uint(handle).boolean(!peer_receives).nulls(6);
            fields.optional(peer_receives.then_some(0), Writer::uint).nulls(4);
        });
    }
}

/// The peer's source, with the granted session in its filter, in the form that the peer used.
fn write_session_source(writer: &mut Writer, attach: &Attach, session_id: &str) {
    let source = attach.source.composite().map_or(Field::NULL, |(_, list)| list);
    let descriptor = session_filter(attach).and_then(Field::described);
    writer.descriptor(code::SOURCE).list(|fields| {
        for (position, field) in source.fields::<11>().into_iter().enumerate() {
            if position != SOURCE_FILTER {
                fields.raw(field.raw);
                continue;
            }
            fields.map(|filters| {
                filters.symbol(SESSION_FILTER);
                if let Some((descriptor, _)) = descriptor {
                    filters.raw_descriptor(descriptor.raw);
                }
                filters.string(session_id);
            });
        }
    });
}
