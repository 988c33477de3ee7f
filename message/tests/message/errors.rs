use servicebus_message::Error;
use servicebus_message::ErrorKind::*;

#[test]
fn a_condition_gives_its_kind_and_whether_to_try_again() {
    let cases = [
        ("com.microsoft:server-busy", Busy, true),
        ("com.microsoft:timeout", Timeout, true),
        ("amqp:internal-error", Broker, true),
        ("amqp:link:detach-forced", Connection, true),
        ("amqp:connection:forced", Connection, true),
        ("com.example:never-seen-before", Broker, true),
        ("amqp:not-found", EntityNotFound, false),
        ("amqp:unauthorized-access", Unauthorized, false),
        ("com.microsoft:message-lock-lost", LockLost, false),
        ("com.microsoft:session-lock-lost", SessionLockLost, false),
        ("com.microsoft:session-cannot-be-locked", SessionCannotBeLocked, false),
        ("com.microsoft:message-not-found", MessageNotFound, false),
        ("amqp:link:message-size-exceeded", MessageTooLarge, false),
        ("amqp:resource-limit-exceeded", QuotaExceeded, false),
        ("com.microsoft:entity-disabled", EntityDisabled, false),
        ("amqp:not-allowed", NotAllowed, false),
        ("com.microsoft:argument-error", InvalidArgument, false),
        ("amqp:not-implemented", Unsupported, false),
    ];
    for (condition, kind, transient) in cases {
        let error = Error::from_condition(condition, "");
        assert_eq!((error.kind(), error.is_transient()), (kind, transient), "{condition}");
        assert_eq!(error.to_string(), condition);
    }
}

#[test]
fn the_brokers_own_text_is_kept() {
    let error = Error::from_condition("amqp:not-found", "No such queue. TrackingId:42");
    assert_eq!(
        error.context("can't send").to_string(),
        "can't send: No such queue. TrackingId:42 (amqp:not-found)"
    );
}

#[test]
fn the_cause_keeps_its_type() {
    let error = servicebus_message::Body::from("{").json::<u8>().unwrap_err().context("can't bill");
    let cause = std::error::Error::source(&error).unwrap();
    assert_eq!(cause.downcast_ref::<serde_json::Error>().unwrap().line(), 1);
}

#[test]
fn a_clone_is_told_from_an_error_that_reads_the_same() {
    let [error, alike] = [(); 2].map(|()| Error::new(LockLost, "the lock is lost"));
    assert!(error.clone().is_clone_of(&error) && !alike.is_clone_of(&error));
}
