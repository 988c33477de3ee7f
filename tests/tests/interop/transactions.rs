//! The two SDKs that have transactions. Each completes a message and sends "after" it, first in a
//! transaction that it rolls back, and then in one that it commits.

use servicebus_broker::{Broker, Message};

use crate::driver::{Sdk, broker};

async fn run(sdk: Sdk, scenario: &str) -> Broker {
    let broker = broker().await;
    let orders = ["rolled-back", "committed"].map(|name| Message::new(name).with_message_id(name));
    broker.entity("orders").unwrap().send_all(orders).unwrap();
    sdk.run(scenario, &broker).await;
    assert_eq!(broker.traffic().commits, 1);
    broker
}

fn bodies(broker: &Broker, entity: &str) -> Vec<String> {
    let messages = broker.entity(entity).unwrap().messages();
    messages.iter().map(|message| message.text().unwrap().to_owned()).collect()
}

/// A third transaction reaches for a second queue, and the driver sees it refused.
pub async fn commits_and_rolls_back_within_one_entity(sdk: Sdk) {
    let broker = run(sdk, "transactions").await;
    assert_eq!(bodies(&broker, "orders"), ["rolled-back", "after committed"]);
    assert_eq!(bodies(&broker, "from-sdk"), [""; 0]);
}

pub async fn commits_and_rolls_back_across_entities(sdk: Sdk) {
    let broker = run(sdk, "crossEntityTransactions").await;
    assert_eq!(bodies(&broker, "orders"), ["rolled-back"]);
    for destination in ["from-sdk", "events/Subscriptions/all"] {
        assert_eq!(bodies(&broker, destination), ["after committed"], "{destination}");
    }
}

pub async fn commits_a_session_state_with_its_step(sdk: Sdk) {
    let broker = broker().await;
    let workflows = broker.entity("workflows").unwrap();
    workflows.send(Message::new("step").with_message_id("step").with_session_id("a")).unwrap();
    sdk.run("sessionTransactions", &broker).await;

    assert_eq!((broker.traffic().rollbacks, broker.traffic().commits), (1, 1));
    assert_eq!((workflows.ledger().delivered, workflows.ledger().completed), (1, 1));
    assert_eq!(workflows.session_state("a").as_deref(), Some(&b"committed"[..]));
}
