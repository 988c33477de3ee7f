//! The values that an entity's settings may have: on this broker, and on each of Azure's tiers.

use std::time::Duration;

use super::address::{key_of, path_of};
use super::namespace::Kind;
use crate::description::{Setting, Settings, Status, Tier};

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);
const DAY: Duration = Duration::from_secs(24 * 3600);
const MIB: u64 = 1 << 20;
const MAX_MESSAGE_SIZE: u64 = 100 * MIB;
/// In MiB. Only Premium has those beyond the first five.
const SIZES: [u64; 9] = [1024, 2048, 3072, 4096, 5120, 10_240, 20_480, 40_960, 81_920];
const MAX_KEYS: usize = 12;
/// That of 32 bytes in base64. Azure checks nothing else of a secret.
const SECRET_LENGTH: usize = 44;
const MAX_METADATA: usize = 1024;

/// A setting that the broker could act on and Azure refuses, with a text that names it.
pub(super) type Objection = (Setting, String);

/// The first of some conditions that holds gives its text as the error.
fn refuse_any<const N: usize>(cases: [(bool, &str); N]) -> Result<(), String> {
    cases.iter().find(|(holds, _)| *holds).map_or(Ok(()), |(_, text)| Err((*text).to_owned()))
}

/// Refuses what the broker could not act on, whoever asks for it.
pub(super) fn check(kind: &Kind, settings: &Settings, tier: Tier) -> Result<(), String> {
    let is_zero = |limit: Option<Duration>| limit.is_some_and(|limit| limit.is_zero());
    let keys = &settings.keys;
    let is_repeated = |at: usize| keys[..at].iter().any(|other| other.name == keys[at].name);
    refuse_any([
        (settings.lock_duration.is_zero(), "the lock duration has to be more than zero"),
        (settings.max_delivery_count == 0, "the maximum delivery count has to be at least 1"),
        (is_zero(settings.time_to_live), "the time to live has to be more than zero"),
        (
            settings.duplicate_window.is_zero(),
            "the duplicate detection window has to be more than zero",
        ),
        (
            is_zero(settings.auto_delete_on_idle),
            "the idle time before deletion has to be more than zero",
        ),
        (
            settings.max_message_size.is_some_and(|size| !(1..=MAX_MESSAGE_SIZE).contains(&size)),
            "the largest message has to be from 1 byte to 100 MiB",
        ),
        (
            keys.iter().any(|key| key.name.is_empty() || key.primary.is_empty()),
            "each key needs a name and a primary secret",
        ),
        ((0..keys.len()).any(is_repeated), "two keys have the same name"),
    ])?;
    if tier != Tier::Basic {
        return Ok(());
    }
    let forwards = settings.forward_to.is_some() || settings.forward_dead_letters_to.is_some();
    let lacking = refuse_any([
        (matches!(kind, Kind::Topic { .. }), "topics"),
        (settings.requires_session, Setting::RequiresSession.as_str()),
        (settings.detects_duplicates, Setting::RequiresDuplicateDetection.as_str()),
        (settings.auto_delete_on_idle.is_some(), Setting::AutoDeleteOnIdle.as_str()),
        (forwards, "forwarding"),
    ]);
    lacking.map_err(|feature| format!("the Basic tier does not have {feature}"))
}

/// Refuses forwarding that could never deliver a message.
pub(super) fn check_forwarding(path: &str, settings: &Settings) -> Result<(), String> {
    let mut targets = settings.forward_to.iter().chain(&settings.forward_dead_letters_to);
    refuse_any([
        (
            settings.requires_session && settings.forward_to.is_some(),
            "an entity that requires sessions cannot forward its messages",
        ),
        (
            targets.any(|target| key_of(&path_of(target)) == key_of(path)),
            "an entity cannot forward to itself",
        ),
    ])
}

/// Azure never deletes an entity that forwards, and shows that in its settings. It ignores a target
/// whose element is out of order.
pub(super) fn keep_if_forwarding(settings: &mut Settings) {
    if settings.forward_to.is_some() && !settings.is_misplaced(Setting::ForwardTo) {
        settings.auto_delete_on_idle = None;
    }
}

/// All that Azure would refuse in settings that have passed [`check`].
pub(super) fn objections(kind: &Kind, settings: &Settings, tier: Tier) -> Vec<Objection> {
    let mut found = unavailable(kind, settings, tier);
    found.extend(out_of_range(settings, tier));
    let sizes = if tier == Tier::Premium { &SIZES[..] } else { &SIZES[..5] };
    if !matches!(kind, Kind::Subscription { .. })
        && !sizes.iter().any(|size| size * MIB == settings.max_size)
    {
        let text = format!(
            "The specified value {} is invalid. The property MaxSizeInMegabytes, must be one of \
             the following values: {sizes:?}",
            settings.max_size as f64 / MIB as f64
        );
        found.push((Setting::MaxSizeInMegabytes, text));
    }
    found
}

fn unavailable(kind: &Kind, settings: &Settings, tier: Tier) -> Vec<Objection> {
    let is_premium = tier == Tier::Premium;
    let lacking = [
        (Setting::EnableExpress, is_premium && settings.express),
        (Setting::MaxMessageSizeInKilobytes, !is_premium && settings.max_message_size.is_some()),
    ];
    let lacking = (lacking.into_iter().filter(|&(_, holds)| holds))
        .map(|(setting, _)| (setting, format!("the {tier:?} tier does not have {setting}")));
    let mut secrets = settings.keys.iter().flat_map(|key| [&key.primary, &key.secondary]);
    let invalid = [
        (
            Setting::EnableExpress,
            settings.express && settings.detects_duplicates,
            "EnableExpress and RequiresDuplicateDetection cannot both be on",
        ),
        (
            Setting::Status,
            !settings.status.can_be_set(),
            "a Status is Active, Disabled, SendDisabled or ReceiveDisabled",
        ),
        (
            Setting::Status,
            matches!((kind, settings.status), (Kind::Topic { .. }, Status::ReceiveDisabled)),
            "a topic's Status cannot be ReceiveDisabled",
        ),
        (
            Setting::Status,
            matches!((kind, settings.status), (Kind::Subscription { .. }, Status::SendDisabled)),
            "a subscription's Status cannot be SendDisabled",
        ),
        (
            Setting::AuthorizationRules,
            secrets.any(|secret| ![0, SECRET_LENGTH].contains(&secret.chars().count())),
            "each secret in AuthorizationRules has to be 44 characters long",
        ),
    ];
    let invalid = invalid.into_iter().filter(|&(_, holds, _)| holds);
    lacking.chain(invalid.map(|(setting, _, text)| (setting, text.to_owned()))).collect()
}

/// The texts begin as Azure's do, since callers match on them.
fn out_of_range(settings: &Settings, tier: Tier) -> impl Iterator<Item = Objection> {
    let long_lock = (settings.lock_duration > 5 * MINUTE).then(|| {
        let text = "The supplied lock time exceeds the allowed maximum of '5' minutes.";
        (Setting::LockDuration, text.to_owned())
    });
    let longest_life = if tier == Tier::Basic { 14 * DAY } else { Duration::MAX };
    let lifetime = settings.time_to_live.unwrap_or(SECOND);
    let metadata = settings.user_metadata.as_deref().unwrap_or_default();
    let ranges = [
        (Setting::LockDuration, settings.lock_duration >= 5 * SECOND, "5 seconds and 5 minutes"),
        (
            Setting::MaxDeliveryCount,
            i32::try_from(settings.max_delivery_count).is_ok(),
            "1 and 2147483647",
        ),
        (
            Setting::DefaultMessageTimeToLive,
            (SECOND..=longest_life).contains(&lifetime),
            if tier == Tier::Basic { "1 second and 14 days" } else { "1 second and never" },
        ),
        // Azure documents 20 seconds as the least, and was seen to take less.
        (
            Setting::DuplicateDetectionHistoryTimeWindow,
            settings.duplicate_window <= 7 * DAY,
            "20 seconds and 7 days",
        ),
        (
            Setting::AutoDeleteOnIdle,
            settings.auto_delete_on_idle.is_none_or(|idle| idle >= 5 * MINUTE),
            "5 minutes and never",
        ),
        (
            Setting::MaxMessageSizeInKilobytes,
            settings.max_message_size.is_none_or(|size| size >= MIB),
            "1024 and 102400",
        ),
        (Setting::UserMetadata, metadata.chars().count() <= MAX_METADATA, "0 and 1024 characters"),
        (Setting::AuthorizationRules, settings.keys.len() <= MAX_KEYS, "0 and 12 keys"),
    ];
    let outside = ranges.into_iter().filter(|&(_, is_within, _)| !is_within);
    let outside = outside.map(|(setting, _, range)| {
        (setting, format!("The value supplied must be between {range}."))
    });
    (long_lock.into_iter().chain(outside))
        .map(|(setting, text)| (setting, format!("{text} Parameter name: {setting}")))
}
