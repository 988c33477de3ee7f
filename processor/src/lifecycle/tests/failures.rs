//! The evidence on failed messages, the parking and the circuit.

use serde_json::json;

use super::rig::*;

#[test]
fn a_message_is_to_blame_if_another_has_succeeded_between_its_failures() {
    plain(json!({})).play(&[
        ("start, #0 opened, #0 delivers a", "open #0, grant #0 1, run a"),
        ("a fails, a parked 1", "a is spared, grant #0 1"),
        ("#0 delivers b, b completed, #0 delivers c", "run b, grant #0 1, run c"),
        ("wait 1, c completed", "grant #0 1, resume a spared"),
        ("a fails", "a is to blame"),
    ]);
}

#[test]
fn a_success_that_began_before_the_failure_shows_nothing() {
    plain(json!({"max_concurrent_calls": 2})).play(&[
        ("start, #0 opened, #0 delivers a b", "open #0, grant #0 2, run a, run b"),
        ("a fails, a parked 0", "a is spared, resume a spared, grant #0 1"),
        ("b completed, a fails", "grant #0 1, a is spared"),
    ]);
}

#[test]
fn a_message_fails_alone_only_once_a_drain_has_found_no_untried_one() {
    plain(json!({})).play(&[
        ("start, #0 opened, #0 delivers a", "open #0, grant #0 1, run a"),
        ("a fails, a parked 1", "a is spared, grant #0 1"),
        ("wait 1", "at 250ms drain #0, at 1s resume a spared"),
        ("#0 drained, a fails", "grant #0 1, a is alone"),
    ]);
}

#[test]
fn a_failed_message_keeps_its_slot_while_the_parked_ones_fill_their_memory() {
    plain(json!({})).play(&[
        ("start, #0 opened, #0 delivers A", "open #0, grant #0 1, run A"),
        ("A fails, A parked 60, #0 delivers B", "A is spared, grant #0 1, run B"),
        ("B fails, B parked 60, #0 delivers C", "B is spared, grant #0 1, run C"),
        ("C fails, C parked 60", "C is spared"),
    ]);
}

/// Five messages have failed, and all are parked.
fn in_an_outage() -> Rig {
    let mut rig = plain(json!({"max_concurrent_calls": 5}));
    rig.take("start, #0 opened, #0 delivers a b c d e, a fails, b fails, c fails");
    rig.play(&[
        ("a fails, d fails", "a is spared, d is spared"),
        ("e fails, state?", "e is in an outage, circuit opens, circuit open"),
        ("a parked 0, b parked 0, c parked 0, d parked 0, e parked 0", ""),
    ]);
    rig
}

#[test]
fn five_different_messages_open_the_circuit_and_each_round_takes_twice_as_many_untried_ones() {
    in_an_outage().play(&[
        ("wait 0.1", "at 100ms grant #0 1"),
        ("#0 delivers f, f fails, f parked 0", "run f, f is in an outage"),
        ("wait 0.2", "at 300ms grant #0 2"),
        ("#0 delivers g h, g fails, g parked 0", "run g, run h, g is in an outage"),
    ]);
}

#[test]
fn a_parked_message_probes_when_no_untried_one_came_and_its_success_closes_the_circuit() {
    let mut rig = in_an_outage();
    rig.play(&[("wait 0.3", "at 100ms grant #0 1, at 300ms resume a in an outage")]);
    assert!(rig.take("a succeeds").contains("circuit closes"));
    rig.play(&[("state?", "running")]);
}

#[test]
fn a_success_between_failures_keeps_the_circuit_closed_unless_the_breaker_has_a_window() {
    for (options, state) in [
        (json!({"max_concurrent_calls": 6}), "running"),
        (json!({"max_concurrent_calls": 6, "circuit_breaker": {}}), "circuit open"),
    ] {
        let mut rig = plain(options);
        rig.take("start, #0 opened, #0 delivers a b c d e f, a fails, b fails, c completed");
        rig.take("d fails, e fails, f fails");
        rig.play(&[("state?", state)]);
    }
}

#[test]
fn a_late_result_from_before_the_outage_leaves_the_circuit_as_it_is() {
    let breaker = json!({"failures": 1, "calls": 1});
    plain(json!({"max_concurrent_calls": 3, "circuit_breaker": breaker})).play(&[
        ("start, #0 opened, #0 delivers a b c", "open #0, grant #0 3, run a, run b, run c"),
        ("c fails, c parked 0", "c is in an outage, circuit opens"),
        ("a completed, state?", "circuit open"),
        ("wait 10, #0 delivers d", "at 10s grant #0 1, run d"),
        ("b fails, b parked 60", "b is in an outage"),
        ("d succeeds", "circuit closes, resume c spared, grant #0 3"),
    ]);
}

#[test]
fn a_broken_link_shows_before_an_open_circuit() {
    in_an_outage().play(&[
        ("#0 fails connection, state?", "close #0, routine, open #1, recovering"),
        ("#1 opened, state?", "recovered, circuit open"),
    ]);
}

#[test]
fn at_the_limit_on_messages_a_parked_one_ends_at_once() {
    plain(json!({"max_messages": 1})).play(&[
        ("start, #0 opened, #0 delivers a", "open #0, grant #0 1, run a"),
        ("a fails, a parked 60", "a is spared, end a"),
        ("a returned", "exhausted"),
    ]);
}
