//! Stopping and closing.

use serde_json::json;

use super::rig::*;

#[test]
fn a_stop_drains_then_hands_back_and_a_start_resumes_on_the_same_link() {
    plain(json!({"prefetch_count": 4})).play(&[
        ("start, #0 opened, #0 delivers a b", "open #0, grant #0 5, run a"),
        ("stop, #0 delivers c", "drain #0"),
        ("#0 drained, quiet?", "hand back b, hand back c, false"),
        ("released, released, quiet?", "true"),
        ("a completed, wait 600", ""),
        ("start", "grant #0 5"),
    ]);
}

#[test]
fn a_link_that_ignores_its_drain_still_hands_back_and_is_replaced_on_resuming() {
    plain(json!({"prefetch_count": 2})).play(&[
        ("start, #0 opened, #0 delivers a b", "open #0, grant #0 3, run a"),
        ("stop, wait 3", "drain #0, at 3s hand back b"),
        ("released, start, wait 1", "open #1"),
        ("a completed, #0 delivers c", "run c"),
        ("wait 60", "at 64s close #0"),
    ]);
}

#[test]
fn deleted_messages_that_arrive_after_a_stop_are_handled_and_join_the_last_batch() {
    let deleting = || json!({"receive_mode": "receive_and_delete"});
    plain(deleting()).play(&[
        ("start, #0 opened, stop", "open #0, grant #0 1, drain #0"),
        ("#0 delivers a", "run a"),
    ]);
    Rig::new(flow(deleting(), false, Some(5))).play(&[
        ("start, #0 opened, #0 delivers a, stop", "open #0, grant #0 5, drain #0"),
        ("wait 4, #0 delivers b", ""),
        ("#0 drained", "run a+b"),
    ]);
}

#[test]
fn a_batch_that_is_filling_is_handed_back_by_a_stop_and_handled_by_a_close() {
    for (command, then) in
        [("stop", "drain #0, hand back a, hand back b"), ("close", "run a+b, drain #0")]
    {
        Rig::new(flow(json!({}), false, Some(5))).play(&[
            ("start, #0 opened, #0 delivers a b", "open #0, grant #0 5"),
            (&format!("{command}, #0 drained"), then),
        ]);
    }
}

#[test]
fn a_close_starts_no_waiting_message_and_detaches_after_the_last_answer() {
    plain(json!({"max_concurrent_calls": 2, "prefetch_count": 2})).play(&[
        ("start, #0 opened, #0 delivers a b c d", "open #0, grant #0 4, run a, run b"),
        ("close, state?", "hand back c, hand back d, closing"),
        ("a completed, b succeeds, released, not released", ""),
        ("b unconfirmed, report?", "close #0, none"),
        ("#0 closed", "forget #0"),
        ("report?", "while closing: 2 finished, 1 released, 0 cut off, 0 lost, 2 unconfirmed"),
    ]);
}

#[test]
fn closing_ends_four_seconds_after_the_drain_timeout_though_nothing_is_answered() {
    plain(json!({"max_concurrent_calls": 2, "prefetch_count": 1})).play(&[
        ("start, #0 opened, #0 delivers a b c", "open #0, grant #0 3, run a, run b"),
        ("close, a succeeds", "hand back c"),
        ("wait 33.9, report?", "at 30s cut off, at 33s close #0, none"),
        (
            "wait 0.1, report?",
            "while closing: 1 finished, 0 released, 1 cut off, 0 lost, 2 unconfirmed",
        ),
    ]);
}

#[test]
fn dropping_the_processor_cuts_off_at_once_even_while_it_closes() {
    plain(json!({})).play(&[
        ("start, #0 opened, #0 delivers a", "open #0, grant #0 1, run a"),
        ("close, wait 5, drop", "cut off"),
    ]);
}

#[test]
fn deleted_messages_are_handled_while_there_is_time_and_the_rest_are_lost() {
    plain(json!({"receive_mode": "receive_and_delete", "prefetch_count": 3})).play(&[
        ("start, #0 opened, #0 delivers a b c d", "open #0, grant #0 4, run a"),
        ("close, a completed", "run b"),
        ("wait 30", "at 30s cut off, at 30s discard c, at 30s discard d"),
        ("wait 4", "at 33s close #0"),
        ("report?", "while closing: 1 finished, 0 released, 1 cut off, 3 lost, 0 unconfirmed"),
    ]);
}
