use servicebus_message::{Message, Value};
use servicebus_tracing_glue::TraceContext;

fn with(header: &str) -> TraceContext {
    TraceContext::current().with_baggage(header)
}

#[test]
fn members_are_decoded_and_written_back_in_order() {
    let context = with(" user = Am%C3%A9lie%2C%201+1 ;ttl=3 , plan=gold=,empty=");
    assert_eq!(context.baggage_value("user"), Some("Amélie, 1+1"));
    let header = "empty=,plan=gold=,user=Am%C3%A9lie%2C%201%2B1;ttl=3";
    assert_eq!(context.baggage().as_deref(), Some(header));
    assert_eq!(context.with_baggage("plan=free").baggage_value("plan"), Some("free"));
}

#[test]
fn invalid_members_are_left_out_and_nothing_can_break_a_header() {
    for (given, expected) in [
        ("", None),
        ("two suitcases", None),
        ("=1,a b=2,é=3,kept=4,,", Some("kept=4")),
        ("a=1\r\nX: y;b\r\nc", Some("a=1%0D%0AX:%20y")),
        ("a=%ff%", Some("a=%EF%BF%BD%25")),
    ] {
        assert_eq!(with(given).baggage().as_deref(), expected, "{given:?}");
    }
}

#[test]
fn baggage_is_limited_to_64_members_and_8192_bytes() {
    let many = Vec::from_iter((0..100).map(|number| format!("k{number}=v"))).join(",");
    assert_eq!(with(&many).baggage().unwrap().split(',').count(), 64);

    let longest = format!("a={}", "x".repeat(8190));
    assert_eq!(with(&format!("{longest},b=1")).baggage(), Some(longest.clone()));
    assert_eq!(with(&format!("{longest}x")).baggage(), None);
    let grows_when_encoded = format!("a={},b=1", "é".repeat(2000));
    assert_eq!(with(&grows_when_encoded).baggage().as_deref(), Some("b=1"));
}

#[test]
fn what_a_message_has_under_that_name_is_kept() {
    for (own, expected) in [
        (Value::from("tenant=b"), Value::from("tenant=b,plan=gold")),
        (Value::from("two suitcases"), Value::from("two suitcases")),
        (Value::from(2), Value::from(2)),
    ] {
        let mut message = Message::new("x").with_property("baggage", own);
        with("tenant=a,plan=gold").inject(&mut message);
        assert_eq!(message.property("baggage"), Some(&expected));
    }
}
