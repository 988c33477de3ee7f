use servicebus_message::{Entity, Message};
use servicebus_tracing_glue::{Telemetry, TraceContext, in_current_trace};

const PARENT: &str = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01";
const OTHER: &str = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-00";

fn rewritten(traceparent: &str) -> Option<String> {
    TraceContext::parse(traceparent, None)?.traceparent()
}

fn headers(message: &Message) -> [Option<&str>; 3] {
    ["traceparent", "Diagnostic-Id", "tracestate"].map(|name| message.property(name)?.as_str())
}

fn stamped_in(context: &TraceContext, mut message: Message) -> Message {
    let orders = Telemetry::new("localhost", 5672, Vec::new(), 1).entity(&Entity::queue("orders"));
    context.in_scope(|| orders.stamp(&mut message));
    message
}

#[test]
fn a_valid_traceparent_is_written_back_in_version_zero() {
    let ids = &PARENT[2..53];
    for (given, expected) in [
        (PARENT.to_owned(), PARENT.to_owned()),
        (OTHER.to_owned(), OTHER.to_owned()),
        (format!(" {PARENT}\t"), PARENT.to_owned()),
        (format!("cc{ids}01"), PARENT.to_owned()),
        (format!("cc{ids}01-from-the-future"), PARENT.to_owned()),
        (format!("00{ids}ff"), format!("00{ids}03")),
    ] {
        assert_eq!(rewritten(&given), Some(expected), "{given}");
    }
}

#[test]
fn an_invalid_traceparent_is_refused() {
    for given in [
        String::new(),
        "|4bf92f35-77b34da6.1.".to_owned(),
        PARENT[..54].to_owned(),
        PARENT.to_uppercase(),
        format!("{PARENT}-more"),
        format!("cc{}x", &PARENT[2..]),
        format!("ff{}", &PARENT[2..]),
        PARENT.replace('-', "_"),
        PARENT.replace("4b", "+b"),
        PARENT.replace("4b", "é"),
        PARENT.replace(&PARENT[3..35], &"0".repeat(32)),
        PARENT.replace(&PARENT[36..52], &"0".repeat(16)),
    ] {
        assert_eq!(rewritten(&given), None, "{given}");
    }
}

#[test]
fn a_bad_tracestate_is_left_out_and_the_parent_kept() {
    let state = |given| TraceContext::parse(PARENT, Some(given)).unwrap().tracestate();
    assert_eq!(state("rojo=1, congo=t6").as_deref(), Some("rojo=1,congo=t6"));
    for given in ["", "no pair", "UPPER=1", "rojo=a\r\nb", "rojo=a\0b"] {
        assert_eq!(state(given), None, "{given:?}");
    }
}

#[test]
fn stamping_writes_all_three_headers_of_the_current_trace() {
    let context = TraceContext::parse(PARENT, Some("rojo=1")).unwrap();
    let message = stamped_in(&context, Message::new("x"));
    assert_eq!(headers(&message), [Some(PARENT), Some(PARENT), Some("rojo=1")]);
}

#[test]
fn stamping_outside_a_trace_writes_nothing() {
    let message = stamped_in(&TraceContext::current(), Message::new("x"));
    assert_eq!(headers(&message), [None; 3]);
}

#[test]
fn stamping_replaces_an_invalid_context_and_keeps_a_valid_one() {
    let context = TraceContext::parse(PARENT, None).unwrap();
    let mut message = Message::new("x");
    message.properties_mut().insert("traceparent", "nonsense");
    message.properties_mut().insert("tracestate", "rojo=1");
    let replaced = stamped_in(&context, message.clone());
    assert_eq!(headers(&replaced), [Some(PARENT), Some(PARENT), None]);

    message.properties_mut().insert("Diagnostic-Id", OTHER);
    let kept = stamped_in(&context, message);
    assert_eq!(headers(&kept), [Some("nonsense"), Some(OTHER), Some("rojo=1")]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_spawned_task_has_the_context_only_if_it_is_carried() {
    let current = || async { TraceContext::current().traceparent() };
    let handler = async {
        tokio::task::yield_now().await;
        let carried = tokio::spawn(in_current_trace(current()));
        (carried.await.unwrap(), tokio::spawn(current()).await.unwrap())
    };
    let seen = TraceContext::parse(PARENT, None).unwrap().scope(handler).await;
    assert_eq!(seen, (Some(PARENT.to_owned()), None));
    assert_eq!(current().await, None);
}
