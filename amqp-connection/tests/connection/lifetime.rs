//! How connections and links begin and end, and what the end of one leaves alone.

use std::time::Duration;

use servicebus_amqp_connection::{Events, LinkHandle};
use servicebus_message::{ErrorKind, Value};

use crate::peer::*;

/// A first link, by which a test sees that the connection has survived.
struct Bystander {
    link: LinkHandle,
    events: Events,
    channel: u16,
}

impl Bystander {
    async fn new(stage: &Stage) -> (Peer, Self) {
        let (peer, link, events) = stage.receiver().await;
        let channel = peer.channel;
        (peer, Self { link, events, channel })
    }

    /// Frames are taken in order, so the second attach shows that those before did no harm.
    async fn still_works(mut self, stage: &Stage, peer: &mut Peer) {
        let _another = stage.attach(peer, RECEIVER).await;
        peer.channel = self.channel;
        self.link.grant(1);
        peer.expect(FLOW).await;
        peer.deliver(0, b"alive").await;
        assert_eq!(transfer(&mut self.events).await.payload, "alive");
    }
}

/// Answers the session's End, after a Detach if the client sends one.
async fn end_session(peer: &mut Peer) {
    let first = peer.read().await.unwrap();
    if first.code == DETACH {
        assert!(first.flag(1), "the detach closes the link");
        peer.expect(END).await;
    } else {
        assert_eq!(first.code, END, "{first:?}");
    }
    peer.send(END, Vec::new()).await;
}

#[tokio::test]
async fn a_refused_attach_gives_the_brokers_reason() {
    let stage = Stage::new().await;
    let (mut peer, bystander) = Bystander::new(&stage).await;
    let refusing = async {
        peer.begin().await;
        peer.refuse_attach(error("amqp:not-found")).await;
        end_session(&mut peer).await;
    };
    let (attached, ()) = tokio::join!(stage.node.attach(RECEIVER), refusing);
    let refusal = attached.err().unwrap();
    assert_eq!(refusal.kind(), ErrorKind::EntityNotFound);
    assert!(refusal.to_string().contains("the broker's words"));
    bystander.still_works(&stage, &mut peer).await;
}

#[tokio::test]
async fn an_attach_that_is_given_up_is_withdrawn_and_a_late_answer_does_no_harm() {
    for is_refused in [false, true] {
        let stage = Stage::new().await;
        let (mut peer, bystander) = Bystander::new(&stage).await;
        let attach = tokio::select! {
            _ = stage.node.attach(RECEIVER) => unreachable!(),
            attach = async { peer.begin().await; peer.expect(ATTACH).await } => attach,
        };
        peer.expect(END).await;
        peer.answer_attach(attach).await;
        if is_refused {
            peer.send(DETACH, fields![0u32, true, error("com.microsoft:timeout")]).await;
        }
        peer.send(END, Vec::new()).await;
        bystander.still_works(&stage, &mut peer).await;
    }
}

#[tokio::test]
async fn a_begin_that_is_given_up_is_finished_and_ended() {
    let stage = Stage::new().await;
    let (mut peer, bystander) = Bystander::new(&stage).await;
    let begin = tokio::select! {
        _ = stage.node.attach(RECEIVER) => unreachable!(),
        begin = peer.expect(BEGIN) => begin,
    };
    peer.channel = 100;
    peer.send(BEGIN, fields![begin.channel, 0u32, 9u32, 9u32]).await;
    peer.expect(ATTACH).await;
    peer.expect(END).await;
    peer.send(END, Vec::new()).await;
    bystander.still_works(&stage, &mut peer).await;
}

#[tokio::test]
async fn dropping_a_link_with_transfers_in_flight_does_no_harm() {
    let stage = Stage::new().await;
    let (mut peer, bystander) = Bystander::new(&stage).await;
    let (link, events) = stage.attach(&mut peer, RECEIVER).await;
    link.grant(5);
    peer.expect(FLOW).await;
    drop((link, events));
    assert!(peer.expect(DETACH).await.flag(1));
    peer.deliver(0, b"").await;
    peer.send(DETACH, fields![0u32, true]).await;
    end_session(&mut peer).await;
    bystander.still_works(&stage, &mut peer).await;
}

#[tokio::test]
async fn a_detach_that_does_not_close_is_not_answered_by_attaching_again() {
    let stage = Stage::new().await;
    let (mut peer, bystander) = Bystander::new(&stage).await;
    let (_link, mut events) = stage.attach(&mut peer, RECEIVER).await;
    peer.send(DETACH, fields![0u32, false]).await;
    assert_eq!(ended(&mut events).await.kind(), ErrorKind::Connection);
    end_session(&mut peer).await;
    bystander.still_works(&stage, &mut peer).await;
}

#[tokio::test]
async fn a_malformed_frame_fails_the_connection_and_the_next_one_works() {
    let header = |length: u32| [&length.to_be_bytes()[..], &[2, 0, 0, 7]].concat();
    let frames = [
        header(5),
        header(u32::MAX),
        vec![0, 0, 0, 8, 200, 0, 0, 7],
        [header(60_008), vec![0; 60_000]].concat(),
        [header(9), vec![0x40]].concat(),
        [header(12), vec![0, 0x53, DISPOSITION, 0x45]].concat(),
        [header(12), vec![0, 0x53, BEGIN, 0x45]].concat(),
    ];
    let stage = Stage::new().await;
    for frame in frames {
        let (mut peer, _link, mut events) = stage.receiver().await;
        peer.write(&frame).await;
        let cause = ended(&mut events).await;
        assert!(cause.is_transient() && cause.to_string().contains("broke the AMQP"), "{cause}");
    }
}

#[tokio::test]
async fn the_brokers_close_is_answered_and_its_reason_reaches_each_link() {
    let stage = Stage::new().await;
    let (mut peer, _link, mut events) = stage.receiver().await;
    peer.send(CLOSE, fields![error("amqp:connection:forced")]).await;
    assert_eq!(ended(&mut events).await.condition(), Some("amqp:connection:forced"));
    while peer.read().await.unwrap().code != CLOSE {}
}

#[tokio::test]
async fn closing_ends_in_time_though_the_broker_is_silent() {
    let stage = Stage::new().await;
    let (mut peer, _link, mut events) = stage.receiver().await;
    soon(stage.node.namespace().close()).await;
    peer.expect(CLOSE).await;
    assert_eq!(ended(&mut events).await.kind(), ErrorKind::Closed);
    assert_eq!(stage.node.connect().await.unwrap_err().kind(), ErrorKind::Closed);
}

#[tokio::test]
async fn a_lost_socket_is_the_source_of_the_error() {
    let stage = Stage::new().await;
    let (peer, _link, mut events) = stage.receiver().await;
    drop(peer);
    let error = ended(&mut events).await;
    assert!(std::error::Error::source(&error).is_some_and(|it| it.is::<std::io::Error>()));
}

#[tokio::test]
async fn an_idle_connection_sends_heartbeats() {
    let mut stage = Stage::new().await;
    stage.heartbeat_limit = Some(50);
    let mut peer = stage.connect().await;
    for _ in 0..3 {
        assert!(peer.read().await.is_none());
    }
}

#[tokio::test]
async fn a_broker_that_stops_reading_is_noticed_though_it_sends_heartbeats() {
    let stage = Stage::with(|options| options.idle_timeout = Duration::from_secs(2)).await;
    let (mut peer, link) = stage.sender().await;
    peer.flow(0, 1, false).await;
    let heartbeats = async {
        while peer.socket.try_write(&[0, 0, 0, 8, 2, 0, 0, 0]).is_ok() {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };
    let sending = link.send(vec![vec![0; 64 << 20].into()].into(), 0, None);
    let (sent, ()) = soon(async { tokio::join!(sending, heartbeats) }).await;
    assert!(sent.unwrap_err().to_string().contains("read nothing for 2s"));
}

#[tokio::test]
async fn open_announces_the_idle_timeout_of_microsofts_sdks_and_a_refusal_of_it_is_passed_on() {
    let stage = Stage::new().await;
    let refusing = async {
        let mut peer = stage.accept().await;
        peer.authenticate(0).await;
        peer.echo_header().await;
        assert_eq!(peer.expect(OPEN).await.field(4), Value::U32(60_000));
        peer.send(OPEN, fields!["peer"]).await;
        peer.send(CLOSE, fields![error("amqp:not-allowed")]).await;
        peer
    };
    let (attached, _peer) = tokio::join!(stage.node.attach(RECEIVER), refusing);
    let refusal = attached.err().unwrap();
    assert_eq!(refusal.kind(), ErrorKind::NotAllowed);
    assert!(refusal.to_string().contains("the broker's words"));
}

#[tokio::test]
async fn a_refused_password_is_lasting() {
    let stage = Stage::new().await;
    let refusing = async { stage.accept().await.authenticate(1).await };
    let refusal = tokio::join!(stage.node.connect(), refusing).0.unwrap_err();
    assert_eq!(refusal.kind(), ErrorKind::Unauthorized);
}

#[tokio::test]
async fn a_port_that_speaks_another_protocol_or_none_is_named() {
    let stage = Stage::with(|options| options.try_timeout = Duration::from_secs(2)).await;
    let answers: [(&[u8], _); 3] = [
        (b"HTTP/1.1 400 Bad Request\r\n\r\n", "not an AMQP frame"),
        (b"AMQP\0\0\x09\x01", "does not offer AMQP 1.0"),
        (b"", "did not answer within 2s"),
    ];
    for (answer, fault) in answers {
        let answering = async {
            let mut peer = stage.accept().await;
            peer.write(answer).await;
            peer
        };
        let text = tokio::join!(stage.node.connect(), answering).0.unwrap_err().to_string();
        assert!(text.starts_with("can't connect to 127.0.0.1:") && text.contains(fault), "{text}");
    }
}
