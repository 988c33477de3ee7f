//! Requests to `$cbs` and `$management`, any number at a time.
//!
//! fe2o3's management client ignores correlation ids, so after one timeout each call would get the
//! reply to the call before it.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use servicebus_message::codec::{Item, Section, Sections};
use servicebus_message::{Body, Error, ErrorKind, Message, Value};
use tokio::sync::oneshot;
use tokio::time::timeout;

use crate::link::{unanswered, unknown_if_late};
use crate::{Event, Events, Link, Live, Plan, Settling};

/// Each request adds one credit. This is on top, so that no reply waits for a flow.
const SPARE_CREDIT: u32 = 50;
const CORRELATION_ID_FIELD: usize = 5;

type Waiting = Mutex<HashMap<u64, oneshot::Sender<Result<Value, Error>>>>;

pub(crate) struct RequestLink {
    link: Link,
    waiting: Arc<Waiting>,
    next_id: AtomicU64,
    deadline: Duration,
}

impl RequestLink {
    pub(crate) fn plan(address: String, patience: Duration) -> Plan {
        Plan { address, sends: true, receives: Some(Settling::OnSend), session: None, patience }
    }

    pub(crate) fn new((link, events): (Link, Events), deadline: Duration) -> Self {
        let waiting = Arc::default();
        tokio::spawn(hand_out_replies(events, Arc::clone(&waiting)));
        link.grant(SPARE_CREDIT);
        Self { link, waiting, next_id: AtomicU64::new(1), deadline }
    }

    /// Gives the reply's body. It fails with `OutcomeUnknown` if the request left and no reply came.
    pub(crate) async fn call(
        &self,
        properties: Vec<(&str, Value)>,
        body: Value,
    ) -> Result<Value, Error> {
        let id = self.next_id.fetch_add(1, Ordering::Relaxed);
        let mut request =
            Message::new(Body::Value(body)).with_message_id(id).with_reply_to(self.link.name());
        *request.properties_mut() = properties.into_iter().collect();
        let request = request.encode()?;

        let (reply, answer) = oneshot::channel();
        self.waiting.lock().insert(id, reply);
        let _stop_waiting = StopWaiting(&self.waiting, id);
        self.link.grant(1);
        let exchange = async {
            self.link.send(request, 0).await?;
            answer.await.unwrap_or_else(|_| Err(unanswered("the link is gone")))
        };
        let answer = timeout(self.deadline, exchange).await;
        answer.unwrap_or_else(|_| Err(unanswered(self.link.give_up("answer the request"))))
    }
}

impl Live for RequestLink {
    fn is_live(&self) -> bool {
        self.link.is_live()
    }
}

struct StopWaiting<'a>(&'a Waiting, u64);

impl Drop for StopWaiting<'_> {
    fn drop(&mut self) {
        self.0.lock().remove(&self.1);
    }
}

async fn hand_out_replies(mut events: Events, waiting: Arc<Waiting>) {
    while let Some(event) = events.recv().await {
        match event {
            Event::Transfer(transfer) => match parse_reply(transfer.payload) {
                Some((id, result)) => {
                    _ = waiting.lock().remove(&id).map(|reply| reply.send(result))
                }
                None => tracing::warn!("ignoring a reply that is malformed or names no request"),
            },
            Event::Drained => {}
            Event::Ended(cause) => {
                for (_, reply) in waiting.lock().drain() {
                    let _ = reply.send(Err(unanswered(&cause)));
                }
            }
        }
    }
}

/// `$management` spells its properties in camel case, and `$cbs` with hyphens.
pub(crate) fn parse_reply(payload: Bytes) -> Option<(u64, Result<Value, Error>)> {
    let sections = Sections::split(payload).ok()?;
    let id = sections.get(Section::Properties)?.elements().nth(CORRELATION_ID_FIELD)?.as_u64()?;
    let properties = sections.get(Section::ApplicationProperties);
    let property = |names: [&str; 2]| names.into_iter().find_map(|name| properties?.get(name));
    let text = |names| property(names).as_ref().and_then(Item::as_str);
    let status = property(["statusCode", "status-code"]).and_then(|code| code.as_i64());
    let description = text(["statusDescription", "status-description"]).unwrap_or_default();
    let result = match (status, text(["errorCondition", "error-condition"])) {
        (Some(200..300), _) => Ok(sections.get(Section::Value).map(|body| body.to_value()).into()),
        (_, Some(condition)) => Err(Error::from_condition(condition, description)),
        (Some(status), None) => {
            Err(Error::new(kind_of_status(status), format!("{description} (status {status})")))
        }
        (None, None) => {
            Err(Error::new(ErrorKind::InvalidEncoding, "the broker's reply has no status"))
        }
    };
    Some((id, result.map_err(unknown_if_late)))
}

fn kind_of_status(status: i64) -> ErrorKind {
    match status {
        400 => ErrorKind::InvalidArgument,
        401 | 403 => ErrorKind::Unauthorized,
        404 => ErrorKind::EntityNotFound,
        408 => ErrorKind::Timeout,
        410 => ErrorKind::LockLost,
        501 => ErrorKind::Unsupported,
        429 | 503 => ErrorKind::Busy,
        _ => ErrorKind::Broker,
    }
}
