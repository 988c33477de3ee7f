//! Messages that are made of received ones: what they keep, and that none vanishes.

use std::time::Duration;

use servicebus_broker::Queue;
use servicebus_processor::{Entity, Message, ReceivedMessage, RetryPolicy};

use crate::setting::{Setting, next, soon, texts};

const HOUR: Duration = Duration::from_secs(3600);

async fn remembering_ids() -> Setting {
    Setting::on_bus(Queue::new("orders").duplicate_detection(HOUR)).await
}

async fn dead_letter(it: &Setting, message: Message) -> ReceivedMessage {
    it.sender.send(message.with_message_id("first")).await.unwrap();
    it.receiver.dead_letter(&next(&it.receiver).await, "declined").await.unwrap();
    next(&it.client.receiver(Entity::queue("orders").dead_letter_queue())).await
}

#[tokio::test(start_paused = true)]
async fn a_dead_letter_that_is_sent_back_arrives_once_as_a_replays_copy() {
    let it = remembering_ids().await;
    let dead = dead_letter(&it, Message::new("order").with_property("retry-count", 3)).await;
    it.sender.send(Message::from(&dead)).await.unwrap();
    it.sender.send_all([Message::from(&dead)]).await.unwrap();

    let [copy] = &it.orders.messages()[..] else { panic!("{:?}", it.orders.messages()) };
    assert_eq!((copy.original_message_id(), copy.dead_letter_reason()), (Some("first"), None));
    assert_eq!(copy.property("retry-count"), Some(&3.into()));
}

#[tokio::test(start_paused = true)]
async fn each_part_that_is_sent_back_arrives_whichever_way_it_is_sent() {
    let it = remembering_ids().await;
    let dead = dead_letter(&it, Message::new("order")).await;
    let part = |body: &str| Message::from(&dead).with_body(body);
    it.sender.send(part("sent")).await.unwrap();
    let mut batch = it.sender.create_batch().await.unwrap();
    assert!(batch.try_add(&part("in a batch")).unwrap());
    it.sender.send_batch(batch).await.unwrap();
    it.sender.schedule(part("scheduled"), dead.enqueued_time().unwrap()).await.unwrap();
    it.sender.send(part("a repeat on purpose").with_message_id("first")).await.unwrap();

    let parts = it.orders.messages();
    assert_eq!(texts(&parts), ["sent", "in a batch", "scheduled"]);
    assert!(parts.iter().all(|part| part.original_message_id() == Some("first")));
}

#[tokio::test]
async fn sent_to_another_queue_or_namespace_it_keeps_its_id() {
    let (it, elsewhere) = (Setting::new().await, Setting::new().await);
    let archive = it.broker.add_queue("archive").unwrap();
    let dead = dead_letter(&it, Message::new("order")).await;
    it.client.sender("archive").send(Message::from(&dead)).await.unwrap();
    elsewhere.sender.send(Message::from(&dead)).await.unwrap();
    for copy in [&archive.messages()[0], &elsewhere.orders.messages()[0]] {
        assert_eq!(
            (copy.message_id(), copy.dead_letter_reason()),
            (Some("first"), Some("declined"))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_handlers_send_loses_only_the_marks_that_it_inherited() {
    let it = Setting::on_bus("orders").await;
    let outputs = it.broker.add_queue("outputs").unwrap();
    let names = ["retry-count", "replay-me", "failure-rate", "retry-attempt", "failure-kind"];
    it.orders
        .send(names.into_iter().fold(Message::new(""), |it, name| it.with_property(name, 1)))
        .unwrap();
    let processor = it.client.processor("orders").process_message(|context| async move {
        context
            .send("outputs", Message::from(context.message()).with_property("failure-kind", 2))?;
        Ok(context.send("outputs", Message::new("").with_property("retry-attempt", 1))?)
    });
    soon(processor.build().unwrap().run_until(it.orders.drained())).await.unwrap();

    let kept = |output: &ReceivedMessage| names.map(|name| output.property(name).is_some());
    assert_eq!(
        Vec::from_iter(outputs.messages().iter().map(kept)),
        [[true, true, true, false, true], [false, false, false, true, false]]
    );
}

#[tokio::test(start_paused = true)]
async fn the_parts_of_a_retry_copy_derive_ids_of_their_own_at_the_next_stage() {
    let it = Setting::on_bus("orders").await;
    let parts = it.broker.add_queue("parts").unwrap();
    let outputs = it.broker.add_queue(Queue::new("outputs").duplicate_detection(HOUR)).unwrap();
    it.orders.send(Message::new("").with_message_id("first")).unwrap();
    let sender = it.client.sender("parts");
    let splitter = it.client.processor("orders").retry(RetryPolicy::rescheduled());
    let splitter = splitter.process_message(|context| async move {
        if context.attempt() == 1 {
            return Err("not yet".into());
        }
        Ok(sender.send_all(vec![Message::from(context.message()); 3]).await?)
    });
    let split = parts.wait_until(|parts| parts.counts().available == 3);
    soon(splitter.build().unwrap().run_until(split)).await.unwrap();

    let next_stage = it.client.processor("parts");
    let next_stage =
        next_stage.process_message(|context| async move { Ok(context.send("outputs", "done")?) });
    soon(next_stage.build().unwrap().run_until(parts.drained())).await.unwrap();
    assert_eq!(outputs.messages().len(), 3);
}

#[tokio::test(start_paused = true)]
async fn a_rescheduled_retry_keeps_its_deadline_and_a_replay_has_the_whole_time_again() {
    let (it, life) = (Setting::on_bus("orders").await, Duration::from_secs(100));
    it.orders.send(Message::new("").with_time_to_live(life)).unwrap();
    let deadline = it.orders.messages()[0].expires_at().unwrap();
    let policy = RetryPolicy::rescheduled().initial_delay(life * 2 / 5).max_delay(life * 2 / 5);
    let processor = it.client.processor("orders").retry(policy);
    let processor = processor.process_message(|_| async { Err("declined".into()) });
    let dies = it.orders.wait_until(|orders| orders.counts().dead_lettered == 1);
    soon(processor.build().unwrap().run_until(dies)).await.unwrap();

    let dead = next(&it.client.receiver(Entity::queue("orders").dead_letter_queue())).await;
    assert_eq!(dead.property("failure-kind"), Some(&"Expired".into()));
    assert_eq!(dead.property("failure-attempts"), Some(&3_i64.into()));
    let off =
        dead.expires_at().unwrap().duration_since(deadline).unwrap_or_else(|it| it.duration());
    assert!(off < Duration::from_secs(2), "{off:?}");
    it.sender.send(Message::from(dead)).await.unwrap();
    assert_eq!(it.orders.messages()[0].time_to_live(), Some(life));
}

#[tokio::test(start_paused = true)]
async fn a_dead_retry_copy_that_a_handler_changes_and_sends_back_has_its_whole_time_again() {
    let it = Setting::on_bus("orders").await;
    it.sender.send(Message::new("order").with_time_to_live(HOUR)).await.unwrap();
    let policy = RetryPolicy::rescheduled().max_attempts(2).initial_delay(HOUR / 60);
    let failing = it.client.processor("orders").retry(policy).max_messages(2);
    let reviving = it.client.processor(Entity::queue("orders").dead_letter_queue()).max_messages(1);
    for builder in [
        failing.process_message(|_| async { Err("declined".into()) }),
        reviving.process_message(|context| async move {
            Ok(context.send("orders", Message::from(context.message()).with_subject("again"))?)
        }),
    ] {
        builder.build().unwrap().run_until(std::future::pending::<()>()).await.unwrap();
    }
    assert_eq!(it.orders.messages()[0].time_to_live(), Some(HOUR));
}
