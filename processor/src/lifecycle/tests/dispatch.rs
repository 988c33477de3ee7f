//! Slots and credit.

use serde_json::json;

use super::rig::*;

#[test]
fn every_slot_fills_and_credit_leaves_with_a_settlement_whose_slot_waits_for_the_answer() {
    plain(json!({"max_concurrent_calls": 3, "prefetch_count": 1})).play(&[
        ("start", "open #0"),
        ("#0 opened", "grant #0 4"),
        ("#0 delivers a b c d", "run a, run b, run c"),
        ("b succeeds", "grant #0 1"),
        ("b removed", "run d"),
    ]);
}

#[test]
fn concurrency_is_lowered_without_cancelling_and_raised_again() {
    plain(json!({"max_concurrent_calls": 3})).play(&[
        ("start, #0 opened, #0 delivers a b", "open #0, grant #0 3, run a, run b"),
        ("concurrency 1", "drain #0"),
        ("#0 drained, a completed", ""),
        ("b completed", "grant #0 1"),
        ("concurrency 3", "grant #0 2"),
    ]);
}

#[test]
fn a_limit_on_messages_bounds_the_credit_and_waits_for_the_last_handler() {
    plain(json!({"max_concurrent_calls": 2, "prefetch_count": 5, "max_messages": 3})).play(&[
        ("start, #0 opened", "open #0, grant #0 3"),
        ("#0 delivers a b c", "run a, run b"),
        ("a completed", "run c"),
        ("b completed", ""),
        ("c completed", "exhausted"),
    ]);
}

#[test]
fn a_message_that_waits_out_the_renewal_cap_is_handed_back() {
    plain(json!({"prefetch_count": 1, "max_auto_lock_renew_duration": "120s"})).play(&[
        ("start, #0 opened, #0 delivers a b", "open #0, grant #0 2, run a"),
        ("wait 120", "at 120s hand back b, at 120s grant #0 1"),
    ]);
}

#[test]
fn a_batch_goes_out_when_it_is_full_or_its_first_message_has_waited() {
    Rig::new(flow(json!({"max_concurrent_calls": 2}), false, Some(3))).play(&[
        ("start, #0 opened", "open #0, grant #0 6"),
        ("#0 delivers a b c d", "run a+b+c"),
        ("wait 9, #0 delivers e", ""),
        ("wait 1", "at 10s run d+e"),
    ]);
}

#[test]
fn a_busy_broker_gets_no_credit_for_three_seconds() {
    plain(json!({})).play(&[
        ("start, #0 opened, #0 delivers a", "open #0, grant #0 1, run a"),
        ("busy, a completed, state?", "throttled"),
        ("wait 3, state?", "at 3s grant #0 1, running"),
    ]);
}

#[test]
fn a_dependencys_pause_starts_no_handler_and_its_message_goes_first_afterwards() {
    plain(json!({"prefetch_count": 1})).play(&[
        ("start, #0 opened, #0 delivers a b", "open #0, grant #0 2, run a"),
        ("pause 5, a parked 5, state?", "throttled"),
        ("wait 5", "at 5s resume a alone"),
        ("a completed", "grant #0 1, run b"),
    ]);
}
