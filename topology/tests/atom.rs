//! Tests of the XML of the administration API.

use std::time::{Duration, UNIX_EPOCH};

use proptest::prelude::*;
use servicebus_message::{ErrorKind, Value};
use servicebus_topology::atom::{self, Author, Content, Document, Entry};
use servicebus_topology::{
    AccessKey, CorrelationFilter, Filter, Queue, Rights, Rule, Runtime, Setting, Status,
    Subscription, Topic,
};

const AUTHOR: Author = Author { namespace: "contoso", now: UNIX_EPOCH };

fn entry(root: &str, elements: &str) -> String {
    format!(
        "<entry xmlns='http://www.w3.org/2005/Atom'><title>orders</title><content>\
         <{root} xmlns='http://schemas.microsoft.com/netservices/2010/10/servicebus/connect' \
         xmlns:i='http://www.w3.org/2001/XMLSchema-instance'>{elements}</{root}></content></entry>"
    )
}

fn read(xml: &str) -> Content {
    atom::read_entry(xml.as_bytes()).unwrap()
}

fn queue(elements: &str) -> Queue {
    read(&entry("QueueDescription", elements)).into_queue().unwrap()
}

fn problem(xml: &str) -> String {
    let error = atom::read(xml.as_bytes()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidEncoding);
    error.to_string()
}

/// The children of a request's description.
fn request(content: Content) -> String {
    let xml = atom::write_request(&content).unwrap();
    let (_, rest) = xml.split_once("XMLSchema-instance\">").unwrap();
    rest.rsplitn(4, "</").last().unwrap().to_owned()
}

fn answer(content: Content) -> String {
    atom::write_entry(&Entry { url: "https://contoso/orders?a&b".into(), content }, AUTHOR)
}

#[test]
fn a_request_holds_only_the_named_settings_in_azures_order() {
    let orders = Queue::new("orders")
        .forward_dead_letters_to("sb://contoso/dead")
        .auto_delete_on_idle(Duration::from_secs(2 * 86_400 + 1))
        .max_delivery_count(10)
        .reset(Setting::DefaultMessageTimeToLive)
        .max_size(2 << 30)
        .lock_duration(Duration::from_millis(90_500));
    assert_eq!(
        request(Content::Queue(orders)),
        "<LockDuration>PT1M30.5S</LockDuration><MaxSizeInMegabytes>2048</MaxSizeInMegabytes>\
         <DefaultMessageTimeToLive>P10675199DT2H48M5.4775807S</DefaultMessageTimeToLive>\
         <MaxDeliveryCount>10</MaxDeliveryCount><AutoDeleteOnIdle>P2DT1S</AutoDeleteOnIdle>\
         <ForwardDeadLetteredMessagesTo>sb://contoso/dead</ForwardDeadLetteredMessagesTo>"
    );
    assert_eq!(request(Content::Topic(Topic::new("events"))), "");
}

#[test]
fn unknown_elements_go_back_where_they_were_and_counts_do_not() {
    let read = queue(
        "<First>1</First><LockDuration>PT5S</LockDuration><SizeInBytes>9</SizeInBytes>\
         <Novel i:type='x:int' xmlns:x='urn:x' a='&lt;'><x:Part i:nil='true'/></Novel>\
         <Status>Active</Status>",
    );
    assert_eq!(
        request(Content::Queue(read.max_delivery_count(2).express())),
        "<First>1</First><LockDuration>PT5S</LockDuration><MaxDeliveryCount>2</MaxDeliveryCount>\
         <Novel i:type=\"t:int\" xmlns:t=\"urn:x\" a=\"&lt;\">\
         <Part xmlns=\"urn:x\" i:nil=\"true\"></Part></Novel>\
         <Status>Active</Status><EnableExpress>true</EnableExpress>"
    );
}

#[test]
fn elements_are_read_by_namespace_in_any_order() {
    let xml = "\u{feff}<?xml version='1.0' encoding='utf-8'?>\r\n\
        <a:entry xmlns:a='http://www.w3.org/2005/Atom' \
          xmlns:b='http://schemas.microsoft.com/netservices/2010/10/servicebus/connect'>\
        <a:content> <b:QueueDescription> <b:RequiresSession> True </b:RequiresSession>\
        <b:LockDuration>PT2M</b:LockDuration><a:MaxDeliveryCount>1</a:MaxDeliveryCount>\
        <b:UserMetadata><![CDATA[<a>]]> &amp;&#x21;</b:UserMetadata></b:QueueDescription>\
        </a:content></a:entry>";
    let settings = read(xml).into_queue().unwrap().settings;
    let named: Vec<_> = settings.named().collect();
    assert_eq!(named, [Setting::LockDuration, Setting::RequiresSession, Setting::UserMetadata]);
    assert_eq!((settings.requires_session, settings.max_size), (true, 1 << 30));
    assert_eq!(settings.user_metadata.as_deref(), Some("<a> &!"));
    let misplaced = settings.named().filter(|setting| settings.is_misplaced(*setting));
    assert_eq!(Vec::from_iter(misplaced), [Setting::LockDuration]);
}

#[test]
fn durations_are_read_as_the_sdks_write_them() {
    let lifetime = |text: &str| {
        queue(&format!("<DefaultMessageTimeToLive>{text}</DefaultMessageTimeToLive>"))
            .settings
            .time_to_live
    };
    for never in ["P10675199DT2H48M5.477539S", "PT256204778H48M5.477S", "P10675199D"] {
        assert_eq!(lifetime(never), None, "{never}");
    }
    assert_eq!(lifetime("P1Y1M1DT0H1M"), Some(Duration::from_secs(396 * 86_400 + 60)));
    for bad in ["P", "-PT1S", "PT-1S", "P1", "1:00", "P99999999999999999999D", ""] {
        let xml = entry("QueueDescription", &format!("<LockDuration>{bad}</LockDuration>"));
        assert!(problem(&xml).contains("<LockDuration> is not a duration"), "{bad}");
    }
}

#[test]
fn an_answer_gives_back_every_setting_and_count() {
    let key = AccessKey::new("app", Rights::SendAndListen, "first-secret", "second-secret");
    let mut topic = Topic::new("a/b").key(key).status(Status::SendDisabled).partitioned();
    let mut runtime = Runtime::default();
    (runtime.counts.scheduled, runtime.counts.bytes, runtime.counts.sql_filters) = (2, 3, 4);
    runtime.created_at = Some(UNIX_EPOCH + Duration::from_millis(1_900_000_000_120));
    runtime.updated_at = runtime.created_at;
    topic.runtime = Some(runtime);
    let xml = answer(Content::Topic(topic.clone()));
    assert!(xml.contains("<d2p1:ScheduledMessageCount>2<"), "{xml}");
    assert!(xml.contains("<AccessedAt>0001-01-01T00:00:00Z<"), "{xml}");

    let back = read(&xml).into_topic().unwrap();
    assert_eq!((back.name(), back.runtime()), ("a/b", Some(&runtime)));
    assert_eq!(back.settings.named().count(), 14);
    for setting in back.settings.named() {
        assert_eq!(back.settings.get(setting), topic.settings.get(setting), "{setting}");
    }
    assert!(!format!("{back:?}").contains("secret"));
}

#[test]
fn a_rule_keeps_the_types_of_its_values() {
    let filter = CorrelationFilter::new()
        .subject("a<b")
        .property("int", 1)
        .property("long", 1_i64)
        .property("double", 0.5)
        .property("flag", true)
        .property("id", uuid::Uuid::from_u128(7))
        .property("end", Value::Timestamp(253_402_300_799_999))
        .property("early", Value::TimeSpan(-15))
        .property("nothing", Value::Null);
    let rule = Rule::correlation("r", filter).action("SET a = @a").parameter("a", " x\r\n");
    let first = Content::Subscription(Subscription::new("s").rule(rule.clone()));
    let back = read(&atom::write_request(&first).unwrap()).into_subscription().unwrap().rules;
    assert_eq!((&*back[0].name, &back[0].filter), ("r", &rule.filter));
    assert_eq!(back[0].action, rule.action);
    assert_eq!(rule.action.unwrap().parameters[0].name, "@a");
}

#[test]
fn a_time_without_a_zone_goes_back_without_one() {
    let filter = "<Filter i:type='SqlFilter'><SqlExpression>t = @t</SqlExpression><Parameters>\
        <KeyValueOfstringanyType><Key>@t</Key><Value i:type='s:dateTime'>1970-01-01T00:00:02</Value>\
        </KeyValueOfstringanyType></Parameters></Filter>";
    let rule = read(&entry("RuleDescription", filter)).into_rule().unwrap();
    let Filter::Sql(sql) = &rule.filter else { panic!("{rule:?}") };
    assert_eq!(sql.parameters[0].value, Value::Timestamp(2000));
    assert!(answer(Content::Rule(rule)).contains(">1970-01-01T00:00:02</Value>"));
}

#[test]
fn a_request_refuses_what_xml_cannot_carry() {
    let binary = Rule::sql("r", "a = @a").parameter("@a", vec![1_u8]);
    let control = Queue::new("q").user_metadata("a\0");
    for (content, cause) in [(Content::Rule(binary), "\"@a\""), (Content::Queue(control), "'\\0'")]
    {
        let error = atom::write_request(&content).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn feeds_and_errors_are_told_apart() {
    let entries = [Entry { url: "u".into(), content: Content::Rule(Rule::all("$Default")) }];
    let page = atom::write_feed("Rules", "u", Some("next"), &entries, AUTHOR);
    let page = atom::read(page.as_bytes()).unwrap();
    assert!(matches!(page, Document::Feed { entries, has_next: true } if entries.len() == 1));
    let missing = atom::read(atom::write_not_found(UNIX_EPOCH).as_bytes());
    assert!(matches!(missing, Ok(Document::NotFound)));
    let error = atom::write_error(409, "'<a>' exists");
    assert_eq!(atom::read_error(error.as_bytes()).as_deref(), Some("'<a>' exists"));
    assert!(problem(&error).contains("<Error> is not an Atom entry"));
}

#[test]
fn entities_are_never_expanded_and_limits_hold() {
    let valid = entry("QueueDescription", "");
    let within = |elements: &str| entry("QueueDescription", elements);
    for (xml, cause) in [
        (format!("<!DOCTYPE entry [<!ENTITY a 'b'>]>{valid}"), "document type"),
        (within("<UserMetadata>&a;</UserMetadata>"), "refers to an entity"),
        (within(&"<a>".repeat(100_000)), "nested more than 32"),
        (within(&"<a/>".repeat(atom::MAX_ELEMENTS)), "more than 200000 elements"),
        (" ".repeat(atom::MAX_SIZE + 1), "larger than"),
        (valid.replace("</entry>", ""), "ends early"),
        (format!("{valid}{valid}"), "second root"),
    ] {
        assert!(problem(&xml).contains(cause), "{cause}: {}", problem(&xml));
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        ..ProptestConfig::with_cases(64)
    })]

    #[test]
    fn any_text_and_duration_come_back(text in "[<>&\"' \t\r\n\\]a-cé]{1,20}", ticks in 0..1_u64 << 56) {
        let lock = Duration::from_nanos(ticks * 100);
        let sent = Content::Queue(Queue::new("q").user_metadata(&text).lock_duration(lock));
        let back = read(&atom::write_request(&sent).unwrap()).into_queue().unwrap().settings;
        prop_assert_eq!((back.user_metadata, back.lock_duration), (Some(text), lock));
    }
}
