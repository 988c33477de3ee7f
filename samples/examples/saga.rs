//! A saga with a timeout: an order that is not paid in time is cancelled, and a late payment refunded.
//!
//! Each order is a session, so its events come one at a time. With `atomic()` a step's new state,
//! what it sends and its completion take effect together.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use servicebus_broker::Queue;
use servicebus_processor::{
    BoxError, Error, Failure, Message, MessageContext, ProcessorAsyncClient, ServiceBusClient,
};
use servicebus_samples::Namespace;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum Event {
    Placed,
    Paid,
    TimedOut,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum State {
    Unpaid,
    Shipped,
    Cancelled,
}

fn event(order: &str, event: Event) -> Result<Message, Error> {
    Ok(Message::json(&event)?.with_session_id(order))
}

async fn step(context: MessageContext, news: Event, timeout: Duration) -> Result<(), BoxError> {
    let order = context.session_id().unwrap_or_default();
    let command = |verb| context.send("commands", Message::new(format!("{verb} {order}")));
    let next = match (context.session_state_json().await?, news) {
        (None, Event::Placed) => {
            context.send("sagas", event(order, Event::TimedOut)?.with_delay(timeout))?;
            State::Unpaid
        }
        (Some(State::Unpaid), Event::Paid) => command("ship").map(|()| State::Shipped)?,
        (Some(State::Unpaid), Event::TimedOut) => command("cancel").map(|()| State::Cancelled)?,
        (Some(State::Cancelled), Event::Paid) => return Ok(command("refund")?),
        // A timeout is never called off. It comes all the same, and is the saga's last event.
        (Some(State::Shipped), Event::TimedOut) => {
            return Ok(context.clear_session_state().await?);
        }
        (state, _) => return Err(Failure::permanent(format!("{news:?} in {state:?}")).into()),
    };
    Ok(context.set_session_state_json(&next).await?)
}

fn saga(client: &ServiceBusClient, timeout: Duration) -> Result<ProcessorAsyncClient, Error> {
    let builder = client.session_processor("sagas").max_concurrent_sessions(8).atomic();
    builder.process_json(move |news, context| step(context, news, timeout)).build()
}

fn queues() -> [Queue; 2] {
    [Queue::new("sagas").requires_session(), Queue::new("commands")]
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let namespace = Namespace::open(queues()).await?;
    let (sagas, commands) =
        (namespace.client.sender("sagas"), namespace.client.receiver("commands"));
    for (order, news) in
        [("order-1", Event::Placed), ("order-1", Event::Paid), ("order-2", Event::Placed)]
    {
        sagas.send(event(order, news)?).await?;
    }
    let saga = saga(&namespace.client, Duration::from_secs(1))?;
    saga.run_until(saga.wait_for_health(|health| health.completed >= 5)).await?;

    for _ in 0..2 {
        for command in commands.receive(1, Duration::from_secs(30)).await? {
            println!("{}", command.text()?);
            commands.complete(&command).await?;
        }
    }
    Ok(())
}

#[cfg(test)]
#[tokio::test(start_paused = true)]
async fn a_payment_that_comes_after_the_timeout_is_refunded() -> Result<(), BoxError> {
    const HOUR: Duration = Duration::from_secs(3600);
    let broker = queues()
        .into_iter()
        .fold(servicebus_broker::Broker::builder(), |it, queue| it.queue(queue));
    let bus = servicebus_processor::testing::TestBus::start(broker).await?;
    let (saga, sagas) = (saga(&bus.client(), 24 * HOUR)?, bus.broker().entity("sagas")?);
    for (order, paid_after) in [("early", 23), ("late", 25)] {
        sagas.send(event(order, Event::Placed)?)?;
        sagas.send(event(order, Event::Paid)?.with_delay(paid_after * HOUR))?;
    }
    saga.run_until(tokio::time::sleep(26 * HOUR)).await?;

    let commands = bus.broker().entity("commands")?.messages();
    let texts: Result<Vec<_>, _> = commands.iter().map(|command| command.text()).collect();
    assert_eq!(texts?, ["ship early", "cancel late", "refund late"]);
    assert_eq!(sagas.session_state("early"), None);
    Ok(())
}
