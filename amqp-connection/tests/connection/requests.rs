//! Requests and their replies.

use servicebus_message::{Body, Error, ErrorKind, Message, ReceivedMessage, Value};
use tokio::task::JoinHandle;

use crate::peer::*;

fn request(stage: &Stage, operation: &'static str) -> JoinHandle<Result<Value, Error>> {
    let node = stage.node.clone();
    tokio::spawn(async move { node.request(operation, Some("link"), Vec::new()).await })
}

async fn attach_both_links(peer: &mut Peer) {
    peer.begin().await;
    peer.grant_attach().await;
    peer.flow(0, 100, false).await;
    peer.grant_attach().await;
}

async fn take_request(peer: &mut Peer) -> ReceivedMessage {
    loop {
        if let Some(frame) = peer.read().await.filter(|frame| frame.code == TRANSFER) {
            let accepted = fields![true, frame.field(1), NULL, true, composite(ACCEPTED, vec![])];
            peer.send(DISPOSITION, accepted).await;
            return ReceivedMessage::peeked(frame.payload.into()).unwrap();
        }
    }
}

/// The reply's body is the name of the operation.
async fn reply(peer: &mut Peer, request: &ReceivedMessage, properties: &[(&str, Value)]) {
    let mut reply = Message::new(Body::Value(request.property("operation").cloned().into()))
        .with_correlation_id(request.raw_message_id());
    *reply.properties_mut() = properties.iter().cloned().collect();
    let transfer = fields![1u32, 0u32, vec![0], 0u32, true];
    peer.write(&peer.frame(TRANSFER, transfer, &reply.encode().unwrap())).await;
}

#[tokio::test]
async fn each_reply_finds_its_request_in_any_order_and_after_another_was_given_up() {
    let stage = Stage::new().await;
    let mut peer = stage.connect().await;
    let [given_up, first, second] = ["given-up", "first", "second"].map(|it| request(&stage, it));
    attach_both_links(&mut peer).await;
    let mut requests = Vec::new();
    for _ in 0..3 {
        requests.push(take_request(&mut peer).await);
    }
    given_up.abort();
    assert!(given_up.await.unwrap_err().is_cancelled());

    for index in [0, 2, 1] {
        reply(&mut peer, &requests[index], &[("statusCode", 200.into())]).await;
    }
    assert_eq!(soon(first).await.unwrap().unwrap(), "com.microsoft:first".into());
    assert_eq!(soon(second).await.unwrap().unwrap(), "com.microsoft:second".into());
}

#[tokio::test]
async fn a_request_has_a_string_id_and_gives_its_link_and_a_deadline_shorter_than_ours() {
    let stage = Stage::new().await;
    let mut peer = stage.connect().await;
    let _waiting = request(&stage, "renew-lock");
    attach_both_links(&mut peer).await;
    let request = take_request(&mut peer).await;
    assert!(
        matches!(request.raw_message_id(), Some(Value::String(_))),
        "AMQPNetLite takes no other id"
    );
    assert_eq!(request.property("associated-link-name"), Some(&"link".into()));
    assert_eq!(request.property("com.microsoft:server-timeout"), Some(&Value::U32(55_000)));
}

#[tokio::test]
async fn a_refusal_is_read_by_its_condition_or_else_its_status_in_either_spelling() {
    let lost = || Value::Symbol("com.microsoft:session-lock-lost".into());
    let cases = [
        (vec![("statusCode", 410.into()), ("errorCondition", lost())], ErrorKind::SessionLockLost),
        (
            vec![("status-code", 410.into()), ("error-condition", lost())],
            ErrorKind::SessionLockLost,
        ),
        (vec![("status-code", 404.into())], ErrorKind::EntityNotFound),
        (vec![("statusCode", 503u64.into())], ErrorKind::Busy),
        (vec![], ErrorKind::InvalidEncoding),
    ];
    for (properties, kind) in cases {
        let stage = Stage::new().await;
        let mut peer = stage.connect().await;
        let waiting = request(&stage, "renew-lock");
        attach_both_links(&mut peer).await;
        let request = take_request(&mut peer).await;
        reply(&mut peer, &request, &properties).await;
        assert_eq!(soon(waiting).await.unwrap().unwrap_err().kind(), kind);
    }
}

#[tokio::test]
async fn not_found_may_pass_unless_the_broker_says_that_the_entity_is_missing() {
    let missing = "The messaging entity 'sb://contoso/orders' could not be found.";
    for (words, is_transient) in [(missing, false), ("The service is moving", true)] {
        let stage = Stage::new().await;
        let mut peer = stage.connect().await;
        let waiting = request(&stage, "peek-message");
        attach_both_links(&mut peer).await;
        let request = take_request(&mut peer).await;
        let condition = ("errorCondition", Value::Symbol("amqp:not-found".into()));
        reply(&mut peer, &request, &[condition, ("statusDescription", words.into())]).await;
        let error = soon(waiting).await.unwrap().unwrap_err();
        assert_eq!((error.kind(), error.is_transient()), (ErrorKind::EntityNotFound, is_transient));
    }
}

#[tokio::test]
async fn a_connection_that_takes_no_more_tokens_is_replaced() {
    let stage = Stage::of_service_bus().await;
    let refusing = async {
        let mut peer = stage.open().await;
        peer.begin().await;
        peer.refuse_attach(error("amqp:not-allowed")).await;
        while peer.read().await.unwrap().code != CLOSE {}
    };
    assert!(tokio::join!(stage.node.connect(), refusing).0.unwrap_err().is_transient());

    let agreeing = async {
        let mut peer = stage.open().await;
        attach_both_links(&mut peer).await;
        let request = take_request(&mut peer).await;
        reply(&mut peer, &request, &[("status-code", 202.into())]).await;
        peer
    };
    tokio::join!(stage.node.connect(), agreeing).0.unwrap();
}

#[tokio::test]
async fn a_request_whose_connection_is_lost_has_an_unknown_outcome() {
    let stage = Stage::new().await;
    let mut peer = stage.connect().await;
    let waiting = request(&stage, "update-disposition");
    attach_both_links(&mut peer).await;
    take_request(&mut peer).await;
    drop(peer);
    assert_eq!(soon(waiting).await.unwrap().unwrap_err().kind(), ErrorKind::OutcomeUnknown);
}
