//! The client says what fe2o3-amqp's own engine said, which Azure is known to take.
//!
//! `recorded-frames.txt` was taken from this conversation while that engine did the negotiating.
//! One thing has changed since, on purpose: a request's id is a string, and no longer a number.

use std::collections::BTreeSet;

use servicebus_amqp_connection::{DeliveryState, LinkKind, Node, SettleMode};
use servicebus_message::{Message, ReceivedMessage, Value, codec};
use uuid::Uuid;

use crate::peer::*;

async fn converse(node: &std::sync::Arc<Node>) {
    let (sender, _) = node.attach(LinkKind::Sender).await.unwrap();
    sender
        .send(vec![Message::new("body").encode().unwrap()].into(), 0x8001_3700, None)
        .await
        .unwrap();
    sender.close().await;

    let (receiver, mut events) = node.attach(RECEIVER).await.unwrap();
    receiver.grant(5);
    let changes = || Value::Map(vec![(Value::Symbol("name".into()), "value".into())]);
    for state in [
        DeliveryState::ACCEPTED,
        DeliveryState::RELEASED,
        DeliveryState::modified(false, true, changes()),
        DeliveryState::rejected("com.microsoft:dead-letter", changes()),
    ] {
        receiver.settle(transfer(&mut events).await.id, state, None).await.unwrap();
    }
    receiver.probe().await.unwrap();
    receiver.drain();
    drained(&mut events).await;
    node.request("peek-message", Some(receiver.name()), vec![("count", 1.into())]).await.unwrap();
    receiver.close().await;

    for session in [None, Some("named".to_owned())] {
        let kind = LinkKind::SessionReceiver(SettleMode::OnSend, session);
        node.attach(kind).await.unwrap().0.close().await;
    }
    node.namespace().close().await;
}

/// Grants whatever is asked, and gives the frames that it read.
async fn oblige(mut peer: Peer) -> Vec<Frame> {
    peer.echo_header().await;
    peer.send(SASL_MECHANISMS, fields![Value::Symbol("ANONYMOUS".into())]).await;
    let mut frames = vec![peer.expect(SASL_INIT).await];
    peer.send(SASL_OUTCOME, fields![0u8]).await;
    peer.echo_header().await;
    while frames.last().unwrap().code != CLOSE {
        let frame = peer.read().await.unwrap();
        peer.channel = frame.channel;
        match frame.code {
            OPEN => peer.send(OPEN, fields!["peer"]).await,
            BEGIN => peer.send(BEGIN, fields![frame.channel, 0u32, 1000u32, 1000u32]).await,
            ATTACH => {
                peer.answer_attach(frame.clone()).await;
                if !frame.flag(2) {
                    peer.flow(0, 100, false).await;
                }
            }
            FLOW if frame.flag(8) || frame.flag(9) => {
                let unused = if frame.flag(8) { 0 } else { frame.number(6) };
                peer.flow(frame.number(5).wrapping_add(frame.number(6) - unused), unused, false)
                    .await;
            }
            FLOW if frame.number(6) == 5 => {
                for id in 0..4 {
                    peer.deliver(id, b"").await;
                }
            }
            FLOW => {}
            TRANSFER => answer_transfer(&mut peer, &frame).await,
            DISPOSITION => peer.send(DISPOSITION, fields![false, frame.field(1), NULL, true]).await,
            code => peer.send(code, frame.fields.clone()).await,
        }
        frames.push(frame);
    }
    frames
}

async fn answer_transfer(peer: &mut Peer, transfer: &Frame) {
    let accepted = fields![true, transfer.field(1), NULL, true, composite(ACCEPTED, vec![])];
    peer.send(DISPOSITION, accepted).await;
    let request = ReceivedMessage::peeked(transfer.payload.clone().into()).unwrap();
    if request.reply_to().is_some() {
        let reply = Message::new("").with_correlation_id(request.raw_message_id());
        let reply = reply.with_property("statusCode", 200).encode().unwrap();
        let transfer = fields![1u32, transfer.field(1), vec![0], 0u32, true];
        peer.write(&peer.frame(TRANSFER, transfer, &reply)).await;
    }
}

/// A frame as text, less what differs from run to run and what is at its default.
fn shown(mut frame: Frame) -> String {
    if frame.code == FLOW {
        frame.fields[0] = "<transfer-id>".into();
        frame.fields[2] = "<transfer-id>".into();
    }
    frame.fields.iter_mut().filter(|field| **field == false.into()).for_each(|field| *field = NULL);
    let mut values = vec![composite(frame.code, frame.fields)];
    let mut sections = &frame.payload[..];
    while !sections.is_empty() {
        values.push(codec::decode(&mut sections).unwrap());
    }
    values.iter().map(text).collect::<Vec<_>>().join(" ")
}

fn text(value: &Value) -> String {
    let joined = |texts: Vec<String>| texts.join(", ");
    match value {
        Value::Described(code, value) => format!("{:#x}{}", code.as_i64().unwrap(), text(value)),
        Value::List(values) => {
            let used = values.iter().rposition(|value| *value != NULL).map_or(0, |last| last + 1);
            format!("[{}]", joined(values[..used].iter().map(text).collect()))
        }
        Value::Map(entries) => {
            let entries =
                entries.iter().map(|(key, value)| format!("{}: {}", text(key), text(value)));
            format!("{{{}}}", joined(entries.collect()))
        }
        Value::String(text) => match text.split_at_checked(36) {
            Some((id, rest)) if Uuid::parse_str(id).is_ok() => format!("\"<uuid>{rest}\""),
            _ if text.parse::<u64>().is_ok() => "\"<id>\"".into(),
            _ if text.starts_with("SharedAccessSignature sr=") => "\"<token>\"".into(),
            _ if text == std::env::consts::OS => "\"<os>\"".into(),
            _ if text == env!("CARGO_PKG_VERSION") => "\"<version>\"".into(),
            _ => format!("{text:?}"),
        },
        Value::Symbol(text) => format!(":{text}"),
        Value::Null => "_".into(),
        other => format!("{other:?}"),
    }
}

#[tokio::test]
async fn the_frames_agree_with_the_recorded_ones() {
    let stage = Stage::of_service_bus().await;
    let ((), frames) =
        tokio::join!(converse(&stage.node), async { oblige(stage.accept().await).await });
    let sent: BTreeSet<_> = frames.into_iter().map(shown).collect();
    assert_eq!(sent, include_str!("recorded-frames.txt").lines().map(str::to_owned).collect());
}
