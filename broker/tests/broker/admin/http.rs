//! HTTP itself: health, limits, faults and the network's conditions.

use std::time::Duration;

use servicebus_broker::{Condition, Fault, Operation};

use super::*;
use crate::peer::Peer;
use crate::start;

#[test]
fn health_needs_no_token_and_shares_the_port_with_amqp() {
    let broker = start(Broker::builder().queue("q"));
    let mut peer = Peer::connect(&broker);
    let health = Admin::with_token(&broker, "").get("health").is(200);
    assert_eq!(health.body, r#"{"status":"healthy","message":"Service is healthy."}"#);
    assert_eq!(health.header("Content-Type"), "application/json");
    peer.sender("q");
}

#[test]
fn a_request_may_arrive_a_byte_at_a_time() {
    let (broker, mut admin) = empty();
    for letter in "GET /$servicebus/webs HTTP/1.1\r\n\r\n".chars() {
        admin.write(&letter.to_string());
        broker.sleep(Duration::from_millis(1));
    }
    admin.read().unwrap().fails(401, "claim is empty");
}

#[test]
fn an_error_has_azures_form_and_the_brokers_time() {
    let (broker, mut admin) = empty();
    broker.set_clock_ahead(HOUR);
    let reply = admin.send("POST /q/messages", "", "a message");
    assert_eq!(reply.header("Content-Type"), "application/xml; charset=utf-8");
    assert_eq!(reply.header("Date"), "Fri, 15 Jan 2027 09:00:00 GMT");
    assert_eq!(reply.header("Allow"), "GET, HEAD, PUT, DELETE");
    reply.fails(405, "Timestamp:2027-01-15T09:00:00");
    admin.create("Queue", "%3Cb%3E%00", "").fails(400, "&lt;b&gt;");
}

#[test]
fn what_is_too_large_is_refused_before_it_has_arrived() {
    let broker = Paused::start(Broker::builder());
    let answer = |text: &str| {
        let mut admin = Admin::connect(&broker);
        admin.write(text);
        admin.read().unwrap()
    };
    let put = "PUT /q HTTP/1.1\r\n";
    answer(&format!("{put}Content-Length: 262145\r\n\r\n")).fails(413, "262144 bytes");
    let chunk = format!("10000\r\n{}\r\n", "x".repeat(0x10000));
    answer(&format!("{put}Transfer-Encoding: chunked\r\n\r\n{}", chunk.repeat(5)))
        .fails(413, "262144 bytes");
    answer(&format!("{put}Long: {}", "x".repeat(65_536))).is(431);
    answer(&format!("{put}{}\r\n", "Many: x\r\n".repeat(101))).is(431);
    answer("GET nonsense\r\n\r\n").is(400);
}

#[test]
fn xml_may_not_declare_entities_or_nest_without_end() {
    let (broker, mut admin) = empty();
    let entities = format!(
        "<!DOCTYPE entry [<!ENTITY e 'x'>]>{}",
        entry("Queue", "<UserMetadata>&e;</UserMetadata>")
    );
    let deep = entry("Queue", &("<a>".repeat(10_000) + &"</a>".repeat(10_000)));
    for body in [&*entities, &deep, "", "{}"] {
        admin.send("PUT /q", "", body).fails(400, "the XML is invalid");
    }
    assert!(broker.entity_paths().is_empty());
}

#[test]
fn a_silent_client_has_a_minute_for_each_head_and_body() {
    let (broker, mut admin) = empty();
    for _ in 0..10 {
        admin.get("$namespaceinfo").is(200);
        broker.sleep(Duration::from_secs(59));
    }
    assert_eq!(broker.time(|| assert!(admin.read().is_none())) / 1000, 1);

    let mut admin = Admin::connect(&broker);
    admin.write("PUT /q HTTP/1.1\r\nContent-Length: 2\r\n\r\n<");
    assert_eq!(broker.time(|| admin.read().unwrap().fails(408, "did not arrive")) / 1000, 60);
    broker.sleep(Duration::from_secs(6));
    assert_eq!(broker.traffic().open_connections, 0);
}

#[test]
fn faults_strike_requests_as_they_do_amqp() {
    let (broker, mut admin) = empty();
    let refuse =
        |condition| broker.inject(Fault::refuse(Operation::Administer, condition).on("q").times(1));
    refuse(Condition::ServerBusy);
    admin.create("Queue", "other", "").is(201);
    admin.create("Queue", "q", "").fails(503, "50009");
    refuse(Condition::EntityAlreadyExists);
    admin.create("Queue", "q", "").fails(409, "40901");

    broker.inject(Fault::lose_reply(Operation::Administer).times(1));
    admin.start("PUT /q", "", &entry("Queue", ""));
    assert!(admin.read().is_none());
    assert_eq!(broker.entity_paths(), ["other", "q"]);
    drop(admin);
    broker.sleep(Duration::from_millis(1));
    assert_eq!(broker.traffic().open_connections, 0);
}

#[test]
fn latency_black_holes_and_cuts_hold_for_http_too() {
    let (broker, mut admin) = empty();
    broker.set_latency(Duration::from_secs(2));
    assert_eq!(broker.time(|| admin.get("q").is(200)), 2000);
    broker.set_latency(Duration::ZERO);

    broker.black_hole_connections();
    admin.start("PUT /q", "", &entry("Queue", ""));
    assert_eq!(broker.time(|| assert!(admin.read().is_none())), HOUR.as_millis());
    assert!(broker.entity_paths().is_empty());

    let ends: [fn(&Broker); 2] =
        [Broker::cut_connections, |broker| broker.close_connections(Condition::ConnectionForced)];
    for end in ends {
        let mut admin = Admin::connect(&broker);
        admin.get("q").is(200);
        end(&broker);
        assert_eq!(broker.time(|| assert!(admin.read().is_none())), 0);
    }
}
