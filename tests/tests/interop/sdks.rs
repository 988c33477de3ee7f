//! What every SDK does. Its driver checks what it sees, and the broker's ledger is checked here.

use servicebus_broker::{Counts, Message};

use crate::driver::{Sdk, broker};

pub async fn sends_peeks_and_settles_in_all_four_ways(sdk: Sdk) {
    let broker = broker().await;
    sdk.run("settle", &broker).await;

    let orders = broker.entity("orders").unwrap();
    let ledger = orders.ledger();
    assert_eq!((ledger.enqueued, ledger.completed), (4, 3));
    assert_eq!((ledger.abandoned, ledger.deferred, ledger.dead_lettered), (1, 1, 1));
    assert_eq!((ledger.settlements_refused, ledger.locks_lost), (0, 0));
    assert_eq!(orders.counts(), Counts::default());
}

pub async fn renews_a_lock_and_learns_of_a_lost_one(sdk: Sdk) {
    let broker = broker().await;
    let [orders, brief] = ["orders", "brief-locks"].map(|name| broker.entity(name).unwrap());
    orders.send(Message::new("renew").with_message_id("renew")).unwrap();
    brief.send(Message::new("expire").with_message_id("expire")).unwrap();
    sdk.run("locks", &broker).await;

    assert_eq!((orders.ledger().renewals, orders.ledger().completed), (1, 1));
    let ledger = brief.ledger();
    assert_eq!((ledger.delivered, ledger.locks_lost, ledger.completed), (2, 1, 0));
    assert!(ledger.renewals_refused > 0);
}

pub async fn schedules_and_cancels(sdk: Sdk) {
    let broker = broker().await;
    sdk.run("schedule", &broker).await;

    let orders = broker.entity("orders").unwrap();
    assert_eq!((orders.ledger().enqueued, orders.ledger().completed), (1, 1));
    assert_eq!(orders.counts(), Counts::default());
}

pub async fn receives_what_subscriptions_select(sdk: Sdk) {
    let broker = broker().await;
    sdk.run("subscriptions", &broker).await;

    for (name, count) in [("all", 2), ("red", 1)] {
        let ledger = broker.entity(format!("events/Subscriptions/{name}")).unwrap().ledger();
        assert_eq!((ledger.enqueued, ledger.completed), (count, count), "{name}");
    }
}

pub async fn works_through_sessions(sdk: Sdk) {
    let broker = broker().await;
    sdk.run("sessions", &broker).await;

    let workflows = broker.entity("workflows").unwrap();
    let ledger = workflows.ledger();
    assert_eq!((ledger.sessions_accepted, ledger.delivered, ledger.completed), (2, 3, 3));
    assert!(ledger.session_renewals > 0);
    assert_eq!(workflows.session_state("a").as_deref(), Some(&b"paid"[..]));
}
