//! Accepting sessions, keeping their order, and giving them up.

use serde_json::json;

use super::rig::*;

#[test]
fn credit_goes_with_a_removal_and_waits_for_the_answer_to_any_other_settlement() {
    sessions(json!({"max_concurrent_calls": 4})).play(&[
        ("start, #0 holds a, #0 delivers a1", "open #0, grant #0 1, run a1"),
        ("a1 succeeds, #0 delivers a2", "grant #0 1"),
        ("a1 removed", "run a2"),
        ("a2 settling", ""),
        ("a2 returned", "grant #0 1"),
    ]);
}

#[test]
fn a_session_is_given_up_if_a_later_message_could_pass_one_that_returns() {
    sessions(json!({"prefetch_count": 2})).play(&[
        ("start, #0 holds a, #0 delivers a1 a2 a3", "open #0, grant #0 3, run a1"),
        ("a1 settling, a1 returned", "discard a2, discard a3, close #0"),
        ("#0 closed", "forget #0, open #1"),
    ]);
}

#[test]
fn a_named_session_that_is_given_up_for_its_order_has_the_rest_of_its_turn() {
    let options =
        json!({"prefetch_count": 1, "session_ids": ["a", "b"], "max_messages_per_session_turn": 2});
    sessions(options).play(&[
        ("start, #0 holds a, #0 delivers a1 a2", "open #0 for a, grant #0 2, run a1"),
        ("a1 settling, a1 returned", "discard a2, close #0"),
        ("#0 closed", "forget #0, open #1 for a"),
        ("#1 holds a, #1 delivers a1", "grant #1 2, run a1"),
        ("a1 settling, a1 returned, #1 closed", "close #1, forget #1, open #2 for b"),
    ]);
}

#[test]
fn after_an_unconfirmed_settlement_the_next_accept_waits_a_second() {
    sessions(json!({})).play(&[
        ("start, #0 holds a, #0 delivers a1", "open #0, grant #0 1, run a1"),
        ("a1 settling, a1 unconfirmed", "close #0"),
        ("#0 closed, wait 1", "forget #0, at 1s open #1"),
    ]);
}

#[test]
fn messages_of_all_sessions_take_the_slots_in_the_order_of_arrival() {
    let mut rig = sessions(json!({"max_concurrent_sessions": 3, "max_concurrent_calls": 1}));
    rig.take("start, #0 holds a, #1 holds b, #2 holds c");
    rig.play(&[
        ("#1 delivers b1, #2 delivers c1, #0 delivers a1", "run b1"),
        ("b1 succeeds, #1 delivers b2, b1 removed", "grant #1 1, run c1"),
        ("c1 completed", "grant #2 1, run a1"),
        ("a1 completed", "grant #0 1, run b2"),
    ]);
}

#[test]
fn an_idle_session_is_given_up_counting_from_its_last_settlement_unless_the_drain_brings_more() {
    sessions(json!({"session_idle_timeout": "5s"})).play(&[
        ("start, #0 holds a, #0 delivers a1", "open #0, grant #0 1, run a1"),
        ("wait 20, a1 completed, wait 5", "grant #0 1, at 25s drain #0"),
        ("#0 delivers a2, #0 drained, a2 completed", "run a2, grant #0 1"),
        ("wait 5, #0 drained", "at 30s drain #0, close #0"),
    ]);
}

#[test]
fn a_used_up_turn_makes_way_only_while_all_session_slots_are_taken() {
    for (slots, then) in [(1, "close #0"), (2, "grant #0 1")] {
        let options = json!({"max_concurrent_sessions": slots, "max_messages_per_session_turn": 2});
        let mut rig = sessions(options);
        rig.take("start, #0 holds a, #0 delivers a1, a1 completed, #0 delivers a2");
        rig.play(&[("a2 completed", then)]);
    }
}

#[test]
fn a_release_or_a_stop_gives_the_session_up_only_after_its_work() {
    // While the processor runs, a2 stays in case that a1 fails and it has to make way.
    let cases = [
        ("#0 let go", "", "discard a2, close #0, false"),
        ("stop", "discard a2", "close #0, false"),
    ];
    for (step, at_once, at_the_end) in cases {
        sessions(json!({"prefetch_count": 1})).play(&[
            ("start, #0 holds a, #0 delivers a1 a2", "open #0, grant #0 2, run a1"),
            (step, at_once),
            ("a1 completed, quiet?", at_the_end),
        ]);
    }
}

#[test]
fn a_session_that_is_granted_again_waits_for_its_old_job() {
    sessions(json!({"max_concurrent_sessions": 2})).play(&[
        ("start, #0 holds a, #0 delivers a1", "open #0, grant #0 1, open #1, run a1"),
        ("#0 fails session_lock_lost, #0 closed, state?", "close #0, running"),
        ("#1 holds a, wait 100", ""),
        ("a1 unconfirmed", "forget #0, grant #1 1, open #2"),
    ]);
}

#[test]
fn one_outage_of_many_sessions_counts_once_and_is_probed_by_one_accept() {
    let mut rig = sessions(json!({"max_concurrent_sessions": 3}));
    rig.take("start, #0 holds a, #1 holds b, #2 holds c");
    rig.play(&[
        ("#0 fails connection", "close #0, routine"),
        ("#1 fails connection, #2 fails connection", "close #1, close #2"),
        ("#0 closed, #1 closed, #2 closed", "forget #0, open #3, forget #1, forget #2"),
        ("#3 refused unauthorized, wait 10", "report unauthorized, at 10s open #4"),
    ]);
}

#[test]
fn an_accept_from_before_a_fault_neither_holds_up_recovery_nor_hides_it() {
    sessions(json!({"max_concurrent_sessions": 2})).play(&[
        ("start, #0 holds a", "open #0, grant #0 1, open #1"),
        ("#0 fails connection, #0 closed", "close #0, routine, forget #0, open #2"),
        ("#1 holds b, state?", "grant #1 1, recovering"),
        ("#2 holds a, state?", "recovered, grant #2 1, running"),
    ]);
}

#[test]
fn accepts_are_bounded_in_number_and_in_rate() {
    let mut rig = sessions(json!({"max_concurrent_sessions": 1000}));
    rig.play(&[("start", "open #0")]);
    assert_eq!(rig.take("#0 waits").matches("open").count(), 15);
    (0..16).for_each(|link| assert_eq!(rig.take(&format!("#{link} finds none")), ""));
    rig.play(&[
        ("wait 0.5, state?", "at 500ms open #16, running"),
        ("#16 finds none, wait 0.5", "at 1s open #17"),
    ]);
}

#[test]
fn named_sessions_take_turns_and_one_that_is_held_elsewhere_is_quietly_asked_for_again() {
    sessions(json!({"session_ids": ["b", "c", "c"]})).play(&[
        ("start", "open #0 for b"),
        ("#0 refused session_cannot_be_locked", "open #1 for c"),
        ("#1 refused session_cannot_be_locked, wait 1, state?", "at 1s open #2 for b, running"),
        ("#2 holds b, #2 let go, #2 closed", "grant #2 1, close #2, forget #2, open #3 for c"),
    ]);
}

#[test]
fn a_session_that_gets_its_credit_late_does_not_count_as_idle_meanwhile() {
    sessions(json!({})).play(&[
        ("start, #0 holds a, #0 delivers a1", "open #0, grant #0 1, run a1"),
        ("busy, a1 completed, wait 4", "at 3s grant #0 1, at 4s drain #0"),
    ]);
}

#[test]
fn a_sessions_deleted_messages_are_all_handled_in_order_before_it_is_given_up() {
    sessions(json!({"receive_mode": "receive_and_delete", "prefetch_count": 3})).play(&[
        ("start, #0 holds a, #0 delivers a1", "open #0, grant #0 4, run a1"),
        ("close, a1 completed, wait 5", "drain #0"),
        ("#0 delivers a2 a3, #0 drained", "run a2"),
        ("a2 completed, a3 completed", "run a3, close #0"),
    ]);
}

#[test]
fn closing_counts_a_sessions_waiting_messages_as_released_and_detaches_under_a_hung_job() {
    sessions(json!({"prefetch_count": 2})).play(&[
        ("start, #0 holds a, #0 delivers a1 a2 a3", "open #0, grant #0 3, run a1"),
        ("close, wait 34", "discard a2, discard a3, at 30s cut off, at 33s close #0"),
        ("report?", "while closing: 0 finished, 2 released, 1 cut off, 0 lost, 0 unconfirmed"),
    ]);
}
