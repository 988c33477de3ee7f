//! What follows each way that a message's turn can end.

use std::{error::Error, time::Duration};

use servicebus_message::{BoxError, ErrorKind};
use servicebus_settlement::*;

const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

fn rules(retry: Retry) -> Rules {
    Rules { holder: Holder::MessageLock, auto_complete: true, in_dead_letter_queue: false, retry }
}

/// Three attempts, 5 s apart.
fn policy(policy: RetryPolicy) -> Rules {
    rules(Retry::Policies(vec![policy.max_attempts(3).initial_delay(secs(5)).max_delay(secs(5))]))
}

/// The failure of a message's first delivery.
fn first<'a>(error: &'a (dyn Error + 'static)) -> Failed<'a> {
    let evidence = Evidence { failures: 1, ..Evidence::default() };
    Failed { error, attempt: 1, delivery_count: 1, time_left: None, evidence }
}

fn words(decision: Decision) -> String {
    match decision {
        Decision::Settle(Outcome::Complete) => "complete".into(),
        Decision::Settle(Outcome::Abandon(_)) => "abandon".into(),
        Decision::Settle(Outcome::Release) => "release".into(),
        Decision::Settle(Outcome::DeadLetter(options)) => {
            format!("dead: {}", options.properties.get("failure-kind").unwrap())
        }
        Decision::Leave => "leave".into(),
        Decision::Wait(Wait { delay, keeps_slot: true, next }) => {
            format!("{next:?} in {delay:?}, in place")
        }
        Decision::Wait(Wait { delay, next, .. }) => format!("{next:?} in {delay:?}"),
        Decision::Reschedule(delay) => format!("copy in {delay:?}"),
        other => panic!("{other:?}"),
    }
}

fn after(rules: &Rules, failed: Failed<'_>) -> String {
    words(rules.decide(Ending::Failed(failed)))
}

fn down() -> BoxError {
    "down".into()
}

#[test]
fn each_ending_is_settled_as_far_as_the_mode_allows() {
    let (down, never) = (down(), Failure::permanent("never"));
    let malformed = servicebus_message::Error::new(ErrorKind::InvalidEncoding, "cut short");
    let endings = [
        Ending::Succeeded,
        Ending::Failed(first(&*down)),
        Ending::Failed(first(&never)),
        Ending::Malformed(&malformed),
        Ending::Interrupted,
        Ending::CutOff,
    ];
    let usual = || rules(Retry::BackOff);
    let by_hand = |holder| Rules { auto_complete: false, holder, ..usual() };
    let (never, malformed) = ("dead: Permanent", "dead: Malformed");
    for (rules, expected) in [
        (usual(), ["complete", "abandon", never, malformed, "release", "abandon"]),
        (by_hand(Holder::MessageLock), ["leave", "leave", never, malformed, "release", "abandon"]),
        (
            by_hand(Holder::SessionLock),
            ["abandon", "abandon", never, malformed, "release", "abandon"],
        ),
        (by_hand(Holder::Link), ["abandon", "abandon", never, malformed, "release", "abandon"]),
        (
            Rules { in_dead_letter_queue: true, ..usual() },
            ["complete", "abandon", "leave", "leave", "release", "abandon"],
        ),
        (Rules { holder: Holder::Deleted, ..usual() }, ["leave"; 6]),
    ] {
        assert_eq!(endings.map(|ending| words(rules.decide(ending))), expected, "{rules:?}");
    }
}

#[test]
fn by_default_a_message_backs_off_by_its_deliveries_or_its_failures_here() {
    let error = down();
    for (delivery_count, failures, others_succeeded, expected) in [
        (1, 1, false, "abandon"),
        (2, 2, true, "Abandon in 1s"),
        (3, 3, true, "Abandon in 2s"),
        (7, 7, true, "Abandon in 32s"),
        (8, 8, true, "Abandon in 60s"),
        (u32::MAX, 2, true, "Abandon in 60s"),
        // A dead-letter queue counts no deliveries.
        (1, 5, true, "Abandon in 4s"),
        (2, 2, false, "AbandonIfAlone in 1s"),
        (2, 5, false, "AbandonIfAlone in 8s"),
        // It has failed in another processor.
        (4, 1, false, "AbandonIfAlone in 4s"),
    ] {
        let own_failures = if others_succeeded { failures - 1 } else { 0 };
        let evidence = Evidence { others_succeeded, failures, own_failures, ..Evidence::default() };
        let failed = Failed { delivery_count, evidence, ..first(&*error) };
        assert_eq!(after(&rules(Retry::BackOff), failed), expected, "{failed:?}");
        assert_eq!(after(&rules(Retry::AtOnce), failed), "abandon");
    }
}

#[test]
fn what_is_not_the_messages_fault_costs_no_attempt_however_it_is_retried() {
    let (down, throttled) = (down(), Failure::throttled("429", secs(7)));
    let busy = Advice::BrokersFault.attach(servicebus_message::Error::new(ErrorKind::Busy, "busy"));
    let last = |error| Failed { attempt: 3, ..first(error) };
    let outage = Evidence { is_circuit_open: true, ..Evidence::default() };
    for rules in [rules(Retry::BackOff), rules(Retry::AtOnce), policy(RetryPolicy::rescheduled())] {
        assert_eq!(after(&rules, last(&throttled)), "Repeat in 7s, in place");
        assert_eq!(after(&rules, last(&busy)), "Repeat in 1s");
        assert_eq!(after(&rules, Failed { evidence: outage, ..last(&*down) }), "Repeat in 0ns");
    }
}

#[test]
fn a_policy_waits_in_its_own_way_for_its_delay_or_the_handlers_and_then_gives_up() {
    let (down, later) = (down(), Failure::retry_after("later", secs(500)));
    for (rules, expected) in [
        (policy(RetryPolicy::in_place()), ["Attempt in 5s, in place", "Attempt in 500s, in place"]),
        (policy(RetryPolicy::parked()), ["Attempt in 5s", "Attempt in 500s"]),
        (policy(RetryPolicy::rescheduled()), ["copy in 5s", "copy in 500s"]),
        (rules(Retry::BackOff), ["abandon", "Abandon in 500s"]),
        (rules(Retry::AtOnce), ["abandon", "Abandon in 500s"]),
    ] {
        assert_eq!([first(&*down), first(&later)].map(|failed| after(&rules, failed)), expected);
        let last = after(&rules, Failed { attempt: 3, ..first(&later) });
        assert_eq!(last == "dead: RetriesExhausted", rules.retry.has_policy());
    }
}

#[test]
fn a_policys_delays_double_with_jitter_up_to_the_longest() {
    let (rules, error) = (rules(Retry::Policies(vec![RetryPolicy::in_place()])), down());
    for (attempt, least) in (1..).zip([1, 2, 4, 8, 16, 30, 30, 30, 30].map(secs)) {
        let decision = rules.decide(Ending::Failed(Failed { attempt, ..first(&*error) }));
        let is_right = |wait: &Wait| (least..=2 * least).contains(&wait.delay);
        assert!(matches!(&decision, Decision::Wait(wait) if is_right(wait)), "{decision:?}");
    }
    assert_eq!(after(&rules, Failed { attempt: 10, ..first(&*error) }), "dead: RetriesExhausted");
}

#[test]
fn no_message_is_sent_back_into_its_expiry() {
    let error = down();
    for (rules, time_left, expected) in [
        (rules(Retry::BackOff), 0, "dead: Expired"),
        (rules(Retry::AtOnce), 0, "dead: Expired"),
        (rules(Retry::BackOff), 1, "abandon"),
        (policy(RetryPolicy::rescheduled()), 4, "dead: Expired"),
        (policy(RetryPolicy::rescheduled()), 6, "copy in 5s"),
    ] {
        let failed = Failed { time_left: Some(secs(time_left)), ..first(&*error) };
        assert_eq!(after(&rules, failed), expected, "{rules:?} with {time_left} s");
    }
}

#[test]
fn after_its_wait_a_message_is_charged_only_if_nothing_speaks_for_it() {
    let error = down();
    let alone = first(&*error);
    let spared =
        Failed { evidence: Evidence { more_is_at_stake: true, ..alone.evidence }, ..alone };
    let outage = Failed { evidence: Evidence { is_circuit_open: true, ..alone.evidence }, ..alone };
    let nexts = [Next::Attempt, Next::Repeat, Next::Abandon, Next::AbandonIfAlone];
    for (failed, is_ending, expected) in [
        (alone, false, ["call", "call", "abandon", "abandon"]),
        (spared, false, ["call", "call", "abandon", "call"]),
        (spared, true, ["release", "release", "abandon", "abandon"]),
        (outage, false, ["call"; 4]),
        (outage, true, ["release"; 4]),
    ] {
        let decided = nexts.map(|next| rules(Retry::BackOff).after_wait(&failed, next, is_ending));
        assert_eq!(decided.map(|it| it.map_or("call".into(), words)), expected, "{failed:?}");
    }
}

#[test]
fn a_dead_letter_tells_the_whole_chain_of_causes_wherever_the_advice_stands_in_it() {
    #[derive(Debug, thiserror::Error)]
    enum Wrapper {
        #[error("billing failed")]
        Billing(#[source] BoxError),
        #[error(transparent)]
        Transparent(Failure),
    }

    let permanent = |error: BoxError| Failure::permanent(error);
    let cases: [(BoxError, &str, &str); 4] = [
        (down(), "down", "Attempt 3 was the last: down"),
        (
            Wrapper::Billing(permanent(down()).into()).into(),
            "billing failed: down",
            "The failure is permanent: billing failed: down",
        ),
        (
            Wrapper::Transparent(permanent(Wrapper::Billing(down()).into())).into(),
            "billing failed: down",
            "The failure is permanent: billing failed: down",
        ),
        (permanent(down()).with_reason("Named").into(), "Named", "The failure is permanent: down"),
    ];
    let dead_letter = |error: &BoxError| {
        let ending = Ending::Failed(Failed { attempt: 3, ..first(&**error) });
        match policy(RetryPolicy::parked()).decide(ending) {
            Decision::Settle(Outcome::DeadLetter(options)) => options,
            other => panic!("{other:?}"),
        }
    };
    for (error, reason, description) in cases {
        let dead = dead_letter(&error);
        assert_eq!(
            (dead.reason.unwrap(), dead.description.unwrap()),
            (reason.into(), description.into())
        );
    }
    let long = dead_letter(&permanent("😀".repeat(3000).into()).into());
    assert_eq!(long.reason, Some("😀".repeat(2048)));
}

#[test]
fn a_failure_reads_as_its_error_and_its_source_tells_the_advice() {
    let told = |failure: Failure| format!("{failure}: {}", failure.source().unwrap());
    assert_eq!(told(Failure::permanent("no stock")), "no stock: not to be retried");
    assert_eq!(told(Failure::retry_after("busy", secs(5))), "busy: to be retried after 5s");
}
