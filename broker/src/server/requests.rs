//! Request and response links: reading a request, and routing its reply.

use std::sync::Arc;

use jiff::Timestamp;
use servicebus_amqp_proto::codec::{Item, Writer, encoded};
use servicebus_amqp_proto::frame::code;

use super::link::{NodeKind, Stage};
use super::{ConnectionId, LinkId, Server};
use crate::clock::shown;
use crate::condition::{Condition, Refusal};
use crate::entities::content::{random_uuid, slot};
use crate::entities::sections::Sections;
use crate::entities::store::ReceiveMode;
use crate::entities::stored::Token;
use crate::entities::{EntityId, TransactionId};

/// A request, with the link that it came on.
pub(super) struct Request {
    pub connection: ConnectionId,
    pub entity: Option<EntityId>,
    pub path: Arc<str>,
    pub channel: u16,
    /// The via entity, if the link names one in the old form.
    pub via: Option<EntityId>,
    pub transaction: Option<TransactionId>,
    node: NodeKind,
    message_id: Vec<u8>,
    reply_to: Option<String>,
    properties: Vec<u8>,
    body: Vec<u8>,
}

impl Request {
    pub fn property(&self, name: &str) -> Item<'_> {
        Item::first(&self.properties).at(name)
    }

    pub fn body(&self) -> Item<'_> {
        Item::first(&self.body)
    }

    pub fn operation(&self) -> &str {
        self.property("operation").as_str().unwrap_or_default()
    }
}

/// The status and the encoded body of a reply.
pub(super) struct Response {
    status: i32,
    description: &'static str,
    body: Vec<u8>,
}

impl Response {
    fn bare(status: i32, description: &'static str) -> Self {
        let body = Item::NULL.raw().to_vec();
        Self { status, description, body }
    }

    pub fn done() -> Self {
        Self::bare(200, "OK")
    }

    pub fn accepted() -> Self {
        Self::bare(202, "Accepted")
    }

    pub fn no_content() -> Self {
        Self::bare(204, "No Content")
    }

    pub fn with(entries: impl FnOnce(&mut Writer)) -> Self {
        Self { body: encoded(|writer| _ = writer.map(entries)), ..Self::done() }
    }
}

impl Server {
    pub(super) fn on_request(
        &mut self,
        id: LinkId,
        transaction: Option<TransactionId>,
        bytes: Vec<u8>,
    ) {
        let sections =
            Sections::read(&bytes).and_then(|sections| match sections.value().is_well_formed() {
                true => Ok(sections),
                false => Err(Condition::DecodeError.because("The request's body is malformed.")),
            });
        let (sections, link) = match (sections, self.links.get(&id)) {
            (Ok(sections), Some(link)) => (sections, link),
            (Err(refusal), _) => return self.detach(id, refusal),
            (_, None) => return,
        };
        let properties: [Item; slot::COUNT] = sections.properties.fields();
        let request = Request {
            connection: link.connection,
            entity: link.entity,
            path: link.path.clone(),
            channel: link.channel,
            via: link.via,
            transaction,
            node: link.node,
            message_id: properties[slot::MESSAGE_ID].raw().to_vec(),
            reply_to: properties[slot::REPLY_TO].as_str().map(str::to_owned),
            properties: sections.application_properties.raw().to_vec(),
            body: sections.value().raw().to_vec(),
        };
        if let Some(entity) = request.entity {
            self.namespace.touch(entity);
        }
        match request.node {
            NodeKind::Cbs => self.on_cbs_request(request),
            _ => self.on_management_request(request),
        }
    }

    pub(super) fn respond(&mut self, request: &Request, result: Result<Response, Refusal>) {
        let Some(id) = self.reply_link(request) else {
            return;
        };
        let [status_key, description_key, condition_key] = match request.node {
            NodeKind::Cbs => ["status-code", "status-description", "error-condition"],
            _ => ["statusCode", "statusDescription", "errorCondition"],
        };
        let result = result.map_err(|refusal| self.tracked(refusal, &request.path));
        let reply = encoded(|writer| {
            writer.descriptor(code::PROPERTIES).list(|properties| {
                properties.nulls(slot::CORRELATION_ID).raw(&request.message_id);
                properties.nulls(slot::COUNT - slot::CORRELATION_ID - 1);
            });
            writer.descriptor(code::APPLICATION_PROPERTIES).map(|map| match &result {
                Ok(response) => {
                    map.string(status_key).int(response.status);
                    map.string(description_key).string(response.description);
                }
                Err(Refusal { condition, description }) => {
                    map.string(status_key).int(condition.status());
                    map.string(description_key).string(description);
                    map.string(condition_key).symbol(condition.as_str());
                }
            });
            let body = result.as_ref().map_or(Item::NULL.raw(), |response| &response.body);
            writer.descriptor(code::VALUE).raw(body);
        });
        if let Some(port) = self.open_port(id) {
            *port.held_bytes += reply.len();
            port.link.replies.push_back(reply);
            self.pump(id);
        }
    }

    pub fn tracked(&self, mut refusal: Refusal, path: &str) -> Refusal {
        refusal.description += &self.tracking(path);
        refusal
    }

    /// How Azure ends the text of an error, with a time by which a client can measure its clock.
    pub(super) fn tracking(&self, path: &str) -> String {
        let time = Timestamp::from_millisecond(shown(self.now(), self.skew));
        let time = time.unwrap_or(Timestamp::MAX).strftime("%Y-%m-%dT%H:%M:%S");
        format!(" TrackingId:{}, SystemTracker:{path}, Timestamp:{time}", random_uuid())
    }

    /// Each SDK names its reply link differently: by address, by link name, or not at all.
    fn reply_link(&self, request: &Request) -> Option<LinkId> {
        let reply_to = request.reply_to.as_deref();
        let rank = |&id: &LinkId| {
            let link = self.links.get(&id)?;
            let rank = (
                reply_to.is_some() && link.reply_address.as_deref() == reply_to,
                Some(&*link.name) == reply_to,
                link.channel == request.channel,
            );
            let is_on_node =
                (link.node, link.entity) == (request.node, request.via.or(request.entity));
            (is_on_node && link.stage == Stage::Open && rank != (false, false, false))
                .then_some((rank, id))
        };
        let candidates = &self.connections.get(&request.connection)?.reply_links;
        candidates.iter().filter_map(rank).max().map(|(_, id)| id)
    }

    pub(super) fn send_replies(&mut self, id: LinkId) {
        let Some(mut port) = self.open_port(id) else {
            return;
        };
        while port.link.credit > 0 && !port.link.replies.is_empty() {
            if !port.has_room() {
                return self.block(id);
            }
            let reply = port.link.replies.pop_front().unwrap_or_default();
            *port.held_bytes -= reply.len();
            port.link.credit -= 1;
            let tag = Token::random(port.link.delivery_count.into()).uuid().into_bytes();
            let settled = port.link.mode == ReceiveMode::Delete;
            port.send_delivery(tag, settled, |bytes| bytes.extend_from_slice(&reply));
        }
    }
}
