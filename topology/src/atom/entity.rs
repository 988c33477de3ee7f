//! The elements of a queue's, topic's or subscription's description.

use std::time::{Duration, SystemTime};

use super::reader::Element;
use super::text::{NEARLY_NEVER, NEVER, Text, no_time};
use super::writer::Writer;
use super::{CONNECT, invalid, rule};
use crate::Setting::{self, *};
use crate::settings::UnknownElement;
use crate::{AccessKey, Counts, Rights, Rule, Runtime, SettingValue, Settings};
use LayoutItem::{Is, Out};
use servicebus_message::Error;

pub(super) const FIRST_RULE: &str = "DefaultRuleDescription";
const COUNTS: &str = "http://schemas.microsoft.com/netservices/2011/06/servicebus";
const KIB: u64 = 1024;
const MIB: u64 = 1024 * KIB;

/// A kind of entity.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the names say it")]
pub enum Kind {
    Queue,
    Topic,
    Subscription,
}

#[derive(Clone, Copy, PartialEq)]
enum LayoutItem {
    Is(Setting),
    /// An element that only the service writes.
    Out(&'static str),
    FirstRule,
}

#[rustfmt::skip]
const QUEUE: &[LayoutItem] = &[
    Is(LockDuration), Is(MaxSizeInMegabytes), Is(RequiresDuplicateDetection), Is(RequiresSession),
    Is(DefaultMessageTimeToLive), Is(DeadLetteringOnMessageExpiration),
    Is(DuplicateDetectionHistoryTimeWindow), Is(MaxDeliveryCount), Is(EnableBatchedOperations),
    Out("SizeInBytes"), Out("MessageCount"), Is(IsAnonymousAccessible), Is(AuthorizationRules),
    Is(Status), Is(ForwardTo), Is(UserMetadata), Out("CreatedAt"), Out("UpdatedAt"),
    Out("AccessedAt"), Is(SupportOrdering), Out("CountDetails"), Is(AutoDeleteOnIdle),
    Is(EnablePartitioning), Out("EntityAvailabilityStatus"), Is(ForwardDeadLetteredMessagesTo),
    Is(EnableExpress), Is(MaxMessageSizeInKilobytes),
];

#[rustfmt::skip]
const TOPIC: &[LayoutItem] = &[
    Is(DefaultMessageTimeToLive), Is(MaxSizeInMegabytes), Is(RequiresDuplicateDetection),
    Is(DuplicateDetectionHistoryTimeWindow), Is(EnableBatchedOperations), Out("SizeInBytes"),
    Is(FilteringMessagesBeforePublishing), Is(IsAnonymousAccessible), Is(AuthorizationRules),
    Is(Status), Is(UserMetadata), Out("CreatedAt"), Out("UpdatedAt"), Out("AccessedAt"),
    Is(SupportOrdering), Out("CountDetails"), Out("SubscriptionCount"), Is(AutoDeleteOnIdle),
    Is(EnablePartitioning), Out("EntityAvailabilityStatus"), Is(EnableSubscriptionPartitioning),
    Is(EnableExpress), Is(MaxMessageSizeInKilobytes), Out("SqlFilterCount"),
    Out("CorrelationFilterCount"),
];

#[rustfmt::skip]
const SUBSCRIPTION: &[LayoutItem] = &[
    Is(LockDuration), Is(RequiresSession), Is(DefaultMessageTimeToLive),
    Is(DeadLetteringOnMessageExpiration), Is(DeadLetteringOnFilterEvaluationExceptions),
    LayoutItem::FirstRule, Out("MessageCount"), Is(MaxDeliveryCount), Is(EnableBatchedOperations),
    Is(Status), Is(ForwardTo), Out("CreatedAt"), Out("UpdatedAt"), Out("AccessedAt"),
    Out("CountDetails"), Is(UserMetadata), Is(ForwardDeadLetteredMessagesTo), Is(AutoDeleteOnIdle),
    Out("EntityAvailabilityStatus"), Is(IsClientAffine),
];

impl Kind {
    fn parts(self) -> &'static [LayoutItem] {
        match self {
            Self::Queue => QUEUE,
            Self::Topic => TOPIC,
            Self::Subscription => SUBSCRIPTION,
        }
    }

    /// Whether entities of this kind have `setting`.
    pub fn has(self, setting: Setting) -> bool {
        self.parts().contains(&Is(setting))
    }
}

impl LayoutItem {
    fn name(self) -> &'static str {
        match self {
            Is(setting) => setting.as_str(),
            Out(name) => name,
            Self::FirstRule => FIRST_RULE,
        }
    }
}

fn details(counts: &mut Counts) -> [(&'static str, &mut u64); 5] {
    [
        ("ActiveMessageCount", &mut counts.active),
        ("DeadLetterMessageCount", &mut counts.dead_letters),
        ("ScheduledMessageCount", &mut counts.scheduled),
        ("TransferMessageCount", &mut counts.transfers),
        ("TransferDeadLetterMessageCount", &mut counts.transfer_dead_letters),
    ]
}

pub(super) fn read(kind: Kind, described: &Element) -> Result<(Settings, Option<Runtime>), Error> {
    let mut settings = Settings::of_azure();
    let (mut after, mut furthest) = (None, None);
    for element in &described.children {
        let position = kind.parts().iter().position(|part| element.is(CONNECT, part.name()));
        let part = position.map(|position| &kind.parts()[position]);
        furthest = furthest.max(position);
        after = part.map(|part| part.name()).or(after);
        match part {
            Some(&Is(setting)) if !element.is_nil() => {
                settings.set(setting, read_setting(settings.get(setting), element)?);
                settings.misplaced.extend((position < furthest).then_some(setting));
            }
            Some(_) => {}
            None => settings.unknown.push(UnknownElement { after, xml: Writer::copy(element) }),
        }
    }
    Ok((settings, read_runtime(described)))
}

/// `default` says what kind of value is wanted.
fn read_setting(default: SettingValue, element: &Element) -> Result<SettingValue, Error> {
    let bytes = |unit: u64| element.value().map(|count: u64| count.saturating_mul(unit));
    Ok(match default {
        SettingValue::Flag(_) => SettingValue::Flag(element.value()?),
        SettingValue::Count(_) => SettingValue::Count(element.value()?),
        SettingValue::Size(_) => SettingValue::Size(bytes(MIB)?),
        SettingValue::SizeIfSet(_) => SettingValue::SizeIfSet(Some(bytes(KIB)?)),
        SettingValue::Span(_) => SettingValue::Span(element.value()?),
        SettingValue::Limit(_) => as_written(SettingValue::Limit(Some(element.value()?))),
        SettingValue::Text(_) => as_written(SettingValue::Text(Some(element.value()?))),
        SettingValue::Status(_) => SettingValue::Status(element.value()?),
        SettingValue::Keys(_) => SettingValue::Keys(
            element.all("AuthorizationRule").map(read_key).collect::<Result<_, _>>()?,
        ),
    })
}

/// The value that is read back once `value` has been written, since XML has coarser units.
pub fn as_written(value: SettingValue) -> SettingValue {
    let ticks = |span: Duration| Duration::read(&span.write()).unwrap_or(span);
    let whole = |bytes: u64, unit: u64| bytes.div_ceil(unit).saturating_mul(unit);
    match value {
        SettingValue::Size(bytes) => SettingValue::Size(whole(bytes, MIB)),
        SettingValue::SizeIfSet(bytes) => SettingValue::SizeIfSet(bytes.map(|n| whole(n, KIB))),
        SettingValue::Span(span) => SettingValue::Span(ticks(span)),
        SettingValue::Limit(limit) => {
            SettingValue::Limit(limit.filter(|&limit| limit < NEARLY_NEVER).map(ticks))
        }
        SettingValue::Text(text) => SettingValue::Text(text.filter(|text| !text.is_empty())),
        other => other,
    }
}

/// SDKs send these elements back in updates, in forms of their own, so a bad one is passed over.
fn read_runtime(described: &Element) -> Option<Runtime> {
    let number = |name| described.text_of(name).and_then(u64::read).unwrap_or_default();
    let time = |name| described.text_of(name).and_then(SystemTime::read);
    let mut counts = Counts {
        bytes: number("SizeInBytes"),
        subscriptions: number("SubscriptionCount"),
        sql_filters: number("SqlFilterCount"),
        correlation_filters: number("CorrelationFilterCount"),
        ..Counts::default()
    };
    let written = described.child("CountDetails").map_or(&[][..], |details| &details.children);
    for (name, count) in details(&mut counts) {
        let element = written.iter().find(|element| element.is(COUNTS, name));
        *count = element.and_then(|element| u64::read(&element.text)).unwrap_or_default();
    }
    let runtime = Runtime {
        counts,
        created_at: time("CreatedAt"),
        updated_at: time("UpdatedAt"),
        accessed_at: time("AccessedAt").filter(|&time| time > no_time()),
    };
    (!written.is_empty() || runtime != Runtime::default()).then_some(runtime)
}

fn read_key(key: &Element) -> Result<AccessKey, Error> {
    let text = |name| key.text_of(name).unwrap_or_default();
    let time = |name| key.text_of(name).and_then(SystemTime::read);
    let given = key.child("Rights").into_iter().flat_map(|rights| rights.all("AccessRights"));
    let mut given: Vec<&str> = given.map(|right| right.text.trim()).collect();
    given.sort_unstable();
    given.dedup();
    let rights = match given[..] {
        ["Listen", "Manage", "Send"] => Rights::Manage,
        ["Listen", "Send"] => Rights::SendAndListen,
        ["Listen"] => Rights::Listen,
        ["Send"] => Rights::Send,
        _ => return Err(invalid("<Rights> is not Send, Listen, both, or both with Manage")),
    };
    let mut key = AccessKey::new(text("KeyName"), rights, text("PrimaryKey"), text("SecondaryKey"));
    (key.created_at, key.updated_at) = (time("CreatedTime"), time("ModifiedTime"));
    Ok(key)
}

pub(super) fn write_request(
    xml: &mut Writer,
    kind: Kind,
    settings: &Settings,
    first_rule: Option<&Rule>,
) {
    let write_unknown = |xml: &mut Writer, after: Option<&str>| {
        let here = settings.unknown.iter().filter(|unknown| unknown.after == after);
        here.for_each(|unknown| xml.raw(&unknown.xml));
    };
    write_unknown(xml, None);
    for &part in kind.parts() {
        match (part, first_rule) {
            (Is(setting), _) if settings.is_named(setting) => write_setting(xml, setting, settings),
            (LayoutItem::FirstRule, Some(first)) => {
                xml.element(FIRST_RULE, &[], |xml| rule::write(xml, first, false));
            }
            _ => {}
        }
        write_unknown(xml, Some(part.name()));
    }
}

/// Some SDKs fail on an answer that lacks an element, so this writes all that have a value.
pub(super) fn write_answer(xml: &mut Writer, kind: Kind, settings: &Settings, runtime: &Runtime) {
    let mut counts = runtime.counts;
    let time = |time: Option<SystemTime>| time.unwrap_or_else(no_time);
    for &part in kind.parts() {
        let name = part.name();
        match part {
            Is(setting) => write_setting(xml, setting, settings),
            Out("SizeInBytes") => xml.value(name, &counts.bytes),
            Out("MessageCount") => {
                xml.value(name, &details(&mut counts).iter().map(|(_, n)| **n).sum::<u64>());
            }
            Out("SubscriptionCount") => xml.value(name, &counts.subscriptions),
            Out("SqlFilterCount") => xml.value(name, &counts.sql_filters),
            Out("CorrelationFilterCount") => xml.value(name, &counts.correlation_filters),
            Out("CreatedAt") => xml.value(name, &time(runtime.created_at)),
            Out("UpdatedAt") => xml.value(name, &time(runtime.updated_at)),
            Out("AccessedAt") => xml.value(name, &time(runtime.accessed_at)),
            Out("EntityAvailabilityStatus") => xml.leaf(name, "Available"),
            // Microsoft's JavaScript SDK finds the counts only under a prefix that is declared here.
            Out("CountDetails") => xml.element(name, &[("xmlns:d2p1", COUNTS)], |xml| {
                for (name, count) in details(&mut counts) {
                    xml.value(&format!("d2p1:{name}"), count);
                }
            }),
            Out(_) | LayoutItem::FirstRule => {}
        }
    }
}

fn write_setting(xml: &mut Writer, setting: Setting, settings: &Settings) {
    let name = setting.as_str();
    match settings.get(setting) {
        SettingValue::Flag(flag) => xml.value(name, &flag),
        SettingValue::Count(count) => xml.value(name, &count),
        SettingValue::Size(bytes) => xml.value(name, &bytes.div_ceil(MIB)),
        SettingValue::SizeIfSet(bytes) => xml.optional(name, bytes.map(|n| n.div_ceil(KIB))),
        SettingValue::Span(span) => xml.value(name, &span),
        SettingValue::Limit(limit) => xml.value(name, &limit.unwrap_or(NEVER)),
        SettingValue::Text(text) => xml.optional(name, text),
        SettingValue::Status(status) => xml.value(name, &status),
        SettingValue::Keys(keys) => {
            xml.element(name, &[], |xml| keys.iter().for_each(|key| write_key(xml, key)));
        }
    }
}

fn write_key(xml: &mut Writer, key: &AccessKey) {
    xml.element("AuthorizationRule", &[("i:type", "SharedAccessAuthorizationRule")], |xml| {
        xml.leaf("ClaimType", "SharedAccessKey");
        xml.leaf("ClaimValue", "None");
        xml.element("Rights", &[], |xml| {
            let all =
                [(Rights::Manage, "Manage"), (Rights::Send, "Send"), (Rights::Listen, "Listen")];
            for (_, name) in all.into_iter().filter(|&(right, _)| key.rights.allows(right)) {
                xml.leaf("AccessRights", name);
            }
        });
        xml.optional("CreatedTime", key.created_at);
        xml.optional("ModifiedTime", key.updated_at);
        xml.leaf("KeyName", &key.name);
        xml.leaf("PrimaryKey", &key.primary);
        xml.leaf("SecondaryKey", &key.secondary);
    });
}
