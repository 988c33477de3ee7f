use super::*;
use crate::LOCK;

#[test]
fn each_of_the_four_settlements_takes_effect_with_the_commit() {
    let broker = namespace();
    let queue = broker.entity("a").unwrap();
    queue.send_all(["completed", "abandoned", "deferred", "dead"]).unwrap();
    let (mut peer, coordinator) = ordinary(&broker);
    let mut link = peer.receiver("a");
    let deliveries = peer.drain(&mut link, 4);
    let defer = composite![MODIFIED, false, true];
    let outcomes = [composite![ACCEPTED], composite![MODIFIED], defer, composite![REJECTED]];
    peer.begin(&coordinator);
    for (delivery, outcome) in deliveries.iter().zip(outcomes) {
        assert_eq!(peer.settle(delivery, outcome.clone()).unwrap().code(), outcome.code());
    }
    assert_eq!(queue.counts().locked, 4);
    peer.commit(&coordinator).unwrap();
    let counts = queue.counts();
    assert_eq!(
        [counts.locked, counts.available, counts.deferred, counts.dead_lettered],
        [0, 1, 1, 1]
    );
    assert_eq!(peer.receive(&mut link).label(), "abandoned#2");
}

#[test]
fn a_settlement_is_answered_unsettled_and_settled_before_the_commit_is_answered() {
    let broker = namespace();
    seed(&broker, "a", "m");
    let (mut peer, coordinator) = ordinary(&broker);
    let (_, delivery) = peer.take_from("a");
    for fail in [true, false] {
        let id = peer.begin(&coordinator);
        let state = composite![TRANSACTIONAL_STATE, id.clone(), composite![ACCEPTED]];
        peer.start_settlement(&delivery, composite![ACCEPTED]);
        let answer = peer.wire.expect(DISPOSITION);
        assert_eq!([answer.field(3), answer.field(4)], [&false.into(), &state]);

        peer.unread.clear();
        peer.discharge(&coordinator, id, fail).unwrap();
        let before_answer =
            peer.unread.iter().map(|frame| [3, 4].map(|n| frame.body.field(n).clone()));
        let expected = if fail { vec![] } else { vec![[true.into(), state]] };
        assert_eq!(before_answer.collect::<Vec<_>>(), expected);
    }
}

#[test]
fn a_completion_and_a_send_happen_together_or_not_at_all() {
    for (source, destination) in [("a", "a"), ("t/Subscriptions/x", "t")] {
        let broker = namespace();
        seed(&broker, destination, "old");
        let (mut peer, coordinator) = ordinary(&broker);
        let ((_, delivery), sender) = (peer.take_from(source), peer.sender(destination));
        for (fail, left) in [(true, "old"), (false, "new")] {
            let id = peer.begin(&coordinator);
            peer.complete(&delivery).unwrap();
            peer.send(&sender, "new").unwrap();
            peer.discharge(&coordinator, id, fail).unwrap();
            assert_eq!(bodies(&broker, source), [left]);
        }
        assert_eq!(peer.settle_by_token(source, delivery.token(), "completed"), refused(LOCK_LOST));
    }
}

#[test]
fn a_rollback_leaves_the_message_locked_and_uncharged() {
    let broker = namespace();
    seed(&broker, "a", "m");
    let (mut peer, coordinator) = ordinary(&broker);
    let (mut link, delivery) = peer.take_from("a");
    peer.begin(&coordinator);
    peer.complete(&delivery).unwrap();
    peer.roll_back(&coordinator);
    let time = broker.time(|| assert_eq!(peer.receive(&mut link).label(), "m#2"));
    assert_eq!(time, LOCK.as_millis());
}

#[test]
fn the_lock_token_of_a_deferred_message_survives_a_rollback() {
    for path in ["a", "s"] {
        let broker = namespace();
        seed(&broker, path, "m");
        let (mut peer, coordinator) = ordinary(&broker);
        let (_, delivery) = peer.take_from(path);
        peer.settle(&delivery, composite![MODIFIED, false, true]).unwrap();
        let body = map!["sequence-numbers" => array([1_i64]), "receiver-settle-mode" => 1_u32, "session-id" => "1"];
        let reply = peer.manage(path, "receive-by-sequence-number", body).unwrap();
        let token =
            reply.get("messages").unwrap().as_slice().unwrap()[0].get("lock-token").unwrap();
        let body = map!["lock-tokens" => array([token.clone()]), "disposition-status" => "completed", "session-id" => "1"];
        for fail in [true, false] {
            let id = peer.begin(&coordinator);
            peer.manage(path, "update-disposition", body.clone()).unwrap();
            assert_eq!(bodies(&broker, path), ["m"]);
            peer.discharge(&coordinator, id, fail).unwrap();
        }
        assert_eq!(peer.manage(path, "update-disposition", body), refused(LOCK_LOST));
    }
}

#[test]
fn a_session_message_can_be_completed_again_only_after_a_rollback() {
    let broker = namespace();
    seed(&broker, "s", "m");
    let (mut peer, coordinator) = ordinary(&broker);
    let (_, delivery) = peer.take_from("s");
    for (fail, state) in [(true, None), (false, Some(b"paid".to_vec().into()))] {
        let id = peer.begin(&coordinator);
        peer.complete(&delivery).unwrap();
        peer.set_state(b"paid").unwrap();
        assert_eq!(broker.entity("s").unwrap().session_state("1"), None);
        peer.discharge(&coordinator, id, fail).unwrap();
        assert_eq!(broker.entity("s").unwrap().session_state("1"), state);
    }
    peer.unread.clear();
    assert_eq!(peer.complete(&delivery), refused(SESSION_LOST));
    assert_eq!(peer.settle(&delivery, composite![RELEASED]), Ok(composite![RELEASED]));
    assert!(bodies(&broker, "s").is_empty());
}

#[test]
fn other_requests_that_name_a_transaction_are_carried_out_at_once() {
    let broker = namespace();
    seed(&broker, "a", "m");
    let (mut peer, coordinator) = ordinary(&broker);
    let (_, delivery) = peer.take_from("a");
    peer.begin(&coordinator);
    peer.complete(&delivery).unwrap();
    peer.renew("a", &delivery).unwrap();
    assert_eq!(peer.renew("b", &delivery), refused(LOCK_LOST));
    assert_eq!(broker.entity("a").unwrap().ledger().renewals, 1);
    assert_eq!(peer.commit(&coordinator), Ok(()));
}

#[test]
fn a_second_settlement_waits_for_the_end_of_the_transaction() {
    for (fail, answer, left) in [(true, Ok(()), 1), (false, refused(LOCK_LOST), 0)] {
        let broker = namespace();
        seed(&broker, "a", "m");
        let (mut peer, coordinator) = ordinary(&broker);
        let (_, delivery) = peer.take_from("a");
        peer.begin(&coordinator);
        peer.complete(&delivery).unwrap();
        let id = peer.transaction.take().unwrap();
        peer.start_settlement(&delivery, composite![MODIFIED]);
        assert!(!peer.has(DISPOSITION));
        peer.discharge(&coordinator, id, fail).unwrap();
        assert_eq!(peer.finish_settlement(&delivery).map(drop), answer);
        assert_eq!(broker.entity("a").unwrap().counts().available, left);
    }
}

#[test]
fn a_lock_that_was_lost_before_the_settlement_keeps_the_sends_from_committing() {
    let broker = namespace();
    seed(&broker, "a", "old");
    let (mut peer, coordinator) = ordinary(&broker);
    let ((_, delivery), sender) = (peer.take_from("a"), peer.sender("a"));
    broker.sleep(LOCK);
    peer.begin(&coordinator);
    peer.send(&sender, "new").unwrap();
    assert_eq!(peer.complete(&delivery), refused(LOCK_LOST));
    assert_eq!(peer.commit(&coordinator), refused(ROLLED_BACK));
    assert_eq!(bodies(&broker, "a"), ["old"]);
}

#[test]
fn a_lock_that_runs_out_after_the_settlement_is_lost_only_by_a_rollback() {
    for (path, fail) in [("a", true), ("a", false), ("s", true), ("s", false)] {
        let broker = namespace();
        let queue = broker.entity(path).unwrap();
        seed(&broker, path, "m");
        let (mut peer, coordinator) = ordinary(&broker);
        let (_, delivery) = peer.take_from(path);
        let id = peer.begin(&coordinator);
        peer.complete(&delivery).unwrap();
        broker.sleep(LOCK + LOCK / 2);
        assert_eq!(queue.counts().locked, 1);
        peer.discharge(&coordinator, id, fail).unwrap();
        let (counts, lost) = (queue.counts(), queue.ledger().locks_lost);
        assert_eq!((counts.locked, counts.available, lost), (0, fail.into(), fail.into()));
    }
}

#[test]
fn a_session_with_undecided_work_has_no_next_holder() {
    for (fail, expected) in [(true, vec!["first#1", "second#1"]), (false, vec!["second#1"])] {
        let broker = namespace();
        seed(&broker, "s", "first");
        seed(&broker, "s", "second");
        let (mut peer, coordinator) = ordinary(&broker);
        let (link, delivery) = peer.take_from("s");
        let id = peer.begin(&coordinator);
        peer.complete(&delivery).unwrap();
        peer.detach(link);

        let mut next = Peer::connect(&broker);
        let named = next.attach(Attach::session("s", "1"));
        assert_eq!(named.unwrap_err(), "com.microsoft:session-cannot-be-locked");
        let waiting = next.start_attach(Attach::session("s", NULL));
        assert!(!next.has(ATTACH));
        peer.discharge(&coordinator, id, fail).unwrap();
        let mut link = next.finish_attach(waiting).unwrap();
        assert_eq!(labels(&next.drain(&mut link, 2)), expected);
    }
}
