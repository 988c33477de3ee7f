use std::net::Ipv4Addr;

use servicebus_broker::*;
use servicebus_processor::{BoxError, ErrorKind as ClientErrorKind, ServiceBusClient};

use crate::{HOUR, MOMENT, PATIENCE, soon, start};

#[tokio::test]
async fn entities_are_described_and_inspected() -> Result<(), BoxError> {
    let refunds = CorrelationFilter::new().subject("refund").property("total", 5);
    let large = Rule::sql("large", "total > 1000").action("SET priority = 'high'");
    let chosen = Subscription::new("chosen").rule(large).rule(Rule::correlation("small", refunds));
    let orders = Queue::new("orders")
        .lock_duration(PATIENCE)
        .max_delivery_count(3)
        .time_to_live(HOUR)
        .dead_letter_on_expiration()
        .duplicate_detection(HOUR)
        .max_size(1 << 20);
    let builder: BrokerBuilder = Broker::builder()
        .bind(Ipv4Addr::LOCALHOST)
        .port(0)
        .shared_access_key("sender", "secret", Rights::Send)
        .max_message_size(1 << 16)
        .idle_link_timeout(HOUR)
        .idle_connection_timeout(HOUR)
        .heartbeat_timeout(HOUR)
        .authorization_timeout(HOUR)
        .event_capacity(100);
    let broker = builder.queue(orders).topic(Topic::new("events").subscription(chosen));
    let broker = broker.start().await?;
    broker.add_subscription("events", Subscription::new("all").forward_to("orders"))?;
    let events: EntityHandle = broker.entity("events")?;
    for (id, total) in [("a", 5), ("b", 6), ("c", 2000), ("c", 7)] {
        let message = Message::new(id).with_message_id(id).with_subject("refund");
        events.send(message.with_property("total", total))?;
    }

    let chosen = broker.entity(Entity::subscription("events", "chosen"))?.messages();
    let priorities: Vec<_> = chosen.iter().map(|each| each.property("priority")).collect();
    assert_eq!(priorities, [None, Some(&Value::from("high"))]);
    let orders = broker.entity("orders")?;
    let ledger: Ledger = orders.ledger();
    assert_eq!((ledger.enqueued, ledger.duplicates), (3, 1));
    broker.fast_forward(2 * HOUR);
    let counts: Counts = orders.counts();
    assert_eq!((counts.available, counts.dead_lettered, orders.dead_letters().len()), (0, 3, 3));
    orders.delete()?;
    assert_eq!(broker.entity("orders").unwrap_err().kind(), ErrorKind::NotFound);
    Ok(())
}

#[tokio::test]
async fn a_processor_outlasts_injected_faults() -> Result<(), BoxError> {
    let (broker, client) = start().await;
    let orders = broker.entity("orders")?;
    broker.set_latency(MOMENT);
    let refusal = Fault::refuse(Operation::Attach, Condition::InternalError).on("orders").times(1);
    let refusal: FaultHandle = broker.inject(refusal);
    broker.inject(Fault::delay_reply(Operation::Settle, MOMENT).after(1).lasting(HOUR));
    let processor = client.processor("orders").process_message(|_| async { Ok(()) }).build()?;
    processor.start().await?;
    orders.send("before")?;
    soon(processor.wait_for_health(|health| health.completed == 1)).await;
    broker.cut_connections();
    soon(broker.wait_until(|| broker.traffic().connections == 2)).await;
    orders.send("after")?;
    soon(processor.run_until(orders.drained())).await?;

    assert_eq!((refusal.hits(), orders.ledger().completed), (1, 2));
    let events: Vec<Event> = orders.events();
    assert_eq!(events.iter().filter(|event| event.kind() == EventKind::Completed).count(), 2);
    orders.set_status(Status::Disabled)?;
    let client = ServiceBusClient::from_connection_string(broker.connection_string())?;
    let refused = client.sender("orders").send("late").await.unwrap_err();
    assert_eq!(refused.kind(), ClientErrorKind::EntityDisabled);
    Ok(())
}
