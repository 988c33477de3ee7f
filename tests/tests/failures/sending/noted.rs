//! What `context.send` promises in both modes.

use std::sync::{Arc, Mutex};

use super::*;

#[tokio::test(start_paused = true)]
async fn only_the_attempt_that_is_completed_sends() {
    for atomic in [false, true] {
        let chain = Chain::new(false, "a b").await;
        chain.handlers.fail("a");
        let policy = every(secs(10), RetryPolicy::parked());
        let _processor = start(chain.forwarding(atomic).retry(policy)).await;
        sleep(secs(15)).await;
        assert_eq!(chain.contents(), ["a", "b", "b"]);

        chain.handlers.fail("");
        sleep(secs(10)).await;
        assert_eq!(chain.calls(), "a b a#2 a#3");
        assert_eq!(chain.contents(), ["", "b a", "b a"]);
    }
}

#[tokio::test(start_paused = true)]
async fn of_a_handlers_own_settlements_only_a_completion_sends() {
    for (atomic, auto_complete) in [(false, false), (false, true), (true, false), (true, true)] {
        let chain = Chain::new(false, "complete defer dead abandon").await;
        let builder = chain.atomic_if(atomic).max_messages(4);
        let builder = if auto_complete { builder } else { builder.disable_auto_complete() };
        let _processor = start(builder.process_message(|context| async move {
            forward(&context)?;
            match text(&context) {
                "complete" => context.complete().await?,
                "defer" => context.defer().await?,
                "dead" => context.dead_letter("no").await?,
                _ => context.abandon().await?,
            }
            assert_eq!(forward(&context).unwrap_err().kind(), ErrorKind::AlreadySettled);
            Ok(())
        }))
        .await;
        assert_eq!(chain.contents(), ["defer abandon", "complete", "complete"]);
        assert_eq!(chain.reported(), []);
    }
}

#[tokio::test(start_paused = true)]
async fn a_refused_send_fails_the_attempt_even_if_the_handler_ignores_that() {
    for (atomic, by_hand) in [(false, false), (false, true), (true, false), (true, true)] {
        let chain = Chain::new(false, "a").await;
        let builder = chain.atomic_if(atomic).retry(RetryPolicy::in_place().max_attempts(2));
        let _processor = start(builder.process_message(move |context| async move {
            context.send("invoices", "invoice")?;
            context.send("nowhere", "invoice")?;
            if by_hand {
                context.complete().await.unwrap_err();
                context.complete().await.unwrap_err();
            }
            Ok(())
        }))
        .await;
        sleep(secs(60)).await;
        assert_eq!(chain.reported(), [(ErrorSource::Complete, ErrorKind::EntityNotFound); 2]);
        let dead = chain.queue.dead_letters();
        assert!(dead[0].dead_letter_reason().unwrap().starts_with("sending to \"nowhere\""));
        assert_eq!(bodies(&chain.invoices), "");
    }
}

#[tokio::test(start_paused = true)]
async fn the_completion_waits_for_the_sends_and_the_lock_is_kept_meanwhile() {
    let chain = Chain::new(false, "a").await;
    chain.inject(Fault::delay(Operation::Send, secs(55)).on("audit"));
    let _processor = start(chain.builder().process_message(|context| async move {
        sleep(secs(30)).await;
        Ok(forward(&context)?)
    }))
    .await;
    sleep(secs(80)).await;
    assert_eq!(chain.contents(), ["a", "a", ""]);
    sleep(secs(10)).await;
    assert_eq!((chain.contents(), chain.charged()), (["", "a", "a"].map(String::from), 0));
}

#[tokio::test(start_paused = true)]
async fn duplicate_detection_drops_a_repeat_and_keeps_inputs_that_share_an_id() {
    let chain = Chain::new(false, "a a").await;
    let once = chain.bus.broker().add_queue(Queue::new("once").duplicate_detection(HOUR)).unwrap();
    chain.inject(Fault::refuse(Operation::Settle, Condition::NotAllowed).times(1));
    let _processor = start(chain.builder().process_message(|context| async move {
        context.send("once", Message::from(context.message()))?;
        context.send("once", "second")?;
        Ok(context.send("audit", Message::new("own").with_message_id("mine"))?)
    }))
    .await;
    sleep(secs(120)).await;
    assert_eq!((bodies(&once).as_str(), once.ledger().duplicates), ("a second a second", 2));
    let ids: Vec<_> =
        chain.audit.messages().iter().map(|it| it.message_id().map(String::from)).collect();
    assert_eq!(ids, vec![Some("mine".to_owned()); 3]);
}

#[tokio::test(start_paused = true)]
async fn a_retry_copy_derives_the_first_inputs_ids_and_passes_on_no_history() {
    let chain = Chain::new(false, "a").await;
    chain.inject(Fault::refuse(Operation::Send, Condition::NotAllowed).on("audit").times(1));
    let builder = chain.builder().retry(RetryPolicy::rescheduled());
    let _processor = start(builder.process_message(|context| async move {
        context.send("invoices", Message::from(context.message()))?;
        Ok(context.send("audit", "seen")?)
    }))
    .await;
    sleep(secs(10)).await;
    let [first, again] = &chain.invoices.messages()[..] else { panic!("{:?}", chain.contents()) };
    assert_eq!(first.message_id(), again.message_id());
    assert!(!again.properties().iter().any(|(name, _)| name.starts_with("retry-")));
}

#[tokio::test(start_paused = true)]
async fn a_reply_goes_to_the_requesters_session_under_the_requests_id() {
    for atomic in [false, true] {
        let chain = Chain::new(false, "").await;
        let replies =
            chain.bus.broker().add_queue(Queue::new("replies").requires_session()).unwrap();
        let request = Message::new("ping").with_message_id("r-1").with_correlation_id("older");
        chain.queue.send(request.with_reply_to("replies").with_reply_to_session_id("me")).unwrap();
        chain.send("unaddressed");
        let builder = chain.atomic_if(atomic).max_messages(2);
        let _processor = start(builder.process_message(|context| async move {
            Ok(context.reply("replies", Message::from(context.message()).with_body("pong"))?)
        }))
        .await;
        let [reply] = &replies.messages()[..] else { panic!("not one reply") };
        assert_eq!((reply.correlation_id(), reply.session_id()), (Some("r-1"), Some("me")));
        assert_eq!(chain.reported(), [(ErrorSource::Handler, ErrorKind::InvalidArgument)]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_delayed_message_waits_for_its_time() {
    for atomic in [false, true] {
        let chain = Chain::new(false, "a").await;
        let _processor = start(chain.atomic_if(atomic).process_message(|context| async move {
            Ok(context.send("audit", Message::new("unpaid?").with_delay(HOUR))?)
        }))
        .await;
        assert_eq!((chain.audit.counts().scheduled, chain.queue.ledger().completed), (1, 1));
        sleep(HOUR).await;
        assert_eq!(chain.audit.counts().available, 1);
    }
}

#[tokio::test(start_paused = true)]
async fn what_cannot_be_sent_is_refused_as_it_is_noted() {
    let chain = Chain::new(false, "a").await;
    let _processor = start(chain.builder().process_message(|context| async move {
        let kind = |to: &str, message: Message| context.send(to, message).unwrap_err().kind();
        assert_eq!(kind("events/Subscriptions/eu", "x".into()), ErrorKind::NotAllowed);
        assert_eq!(kind("", "x".into()), ErrorKind::InvalidConfiguration);
        let long_id = Message::new("x").with_message_id("i".repeat(129));
        assert_eq!(kind("audit", long_id), ErrorKind::InvalidArgument);
        Ok(())
    }))
    .await;
    assert_eq!((chain.reported(), chain.queue.ledger().completed), (vec![], 1));

    let chain = Chain::new(false, "a").await;
    let _processor =
        start(chain.forwarding(false).receive_mode(ReceiveMode::ReceiveAndDelete)).await;
    assert_eq!(chain.reported(), [(ErrorSource::Handler, ErrorKind::NotAllowed)]);
}

#[tokio::test(start_paused = true)]
async fn the_context_of_a_failed_attempt_can_neither_send_nor_complete() {
    let chain = Chain::new(false, "a").await;
    let kept = Arc::new(Mutex::new(None));
    let builder = chain.builder().retry(RetryPolicy::in_place());
    let _processor = start(builder.process_message(|context| async move {
        context.send("audit", context.attempt().to_string())?;
        let earlier = kept.lock().unwrap().replace(context);
        let earlier = earlier.ok_or("the first attempt fails")?;
        assert_eq!(forward(&earlier).unwrap_err().kind(), ErrorKind::AlreadySettled);
        assert_eq!(earlier.complete().await.unwrap_err().kind(), ErrorKind::AlreadySettled);
        Ok(())
    }))
    .await;
    sleep(secs(5)).await;
    assert_eq!(chain.contents(), ["", "", "2"]);
}

#[tokio::test(start_paused = true)]
async fn each_message_of_a_plain_batch_sends_or_fails_alone() {
    for atomic in [false, true] {
        let chain = Chain::new(false, "a failed lost d").await;
        let builder = chain.atomic_if(atomic).retry(RetryPolicy::in_place().max_attempts(1));
        let _processor = start(builder.process_batch(4, secs(1), |batch| async move {
            for context in &batch {
                let to = if text(context) == "lost" { "nowhere" } else { "invoices" };
                context.send(to, text(context).to_owned())?;
            }
            batch[1].fail("bad");
            Ok(())
        }))
        .await;
        sleep(secs(10)).await;
        assert_eq!((bodies(&chain.invoices), chain.dead()), ("a d".into(), "failed lost".into()));
        assert_eq!(chain.bus.broker().traffic().commits, if atomic { 2 } else { 0 });
    }
}

#[tokio::test(start_paused = true)]
async fn senders_are_kept_for_each_destination_within_a_bound() {
    let chain = Chain::new(false, &numbered("q", 200)).await;
    let broker = chain.bus.broker();
    (1..=200).for_each(|number| drop(broker.add_queue(format!("q{number}").as_str()).unwrap()));
    let processor = start(chain.builder().process_message(|context| async move {
        context.send(text(&context), "x")?;
        Ok(context.send("audit", "x")?)
    }))
    .await;
    sleep(secs(1)).await;
    let traffic = broker.traffic();
    assert_eq!(chain.audit.counts().available, 200);
    assert!(traffic.attaches < 210 && traffic.open_links < 135, "{traffic:?}");

    processor.close().await;
    sleep(secs(1)).await;
    assert!(broker.traffic().open_links < 6, "{:?}", broker.traffic());
}

#[tokio::test(start_paused = true)]
async fn minutes_of_throttled_sends_cost_no_attempt_and_no_delivery() {
    for atomic in [false, true] {
        let chain = Chain::new(false, "a").await;
        let busy = Fault::refuse(Operation::Send, Condition::ServerBusy).on("audit");
        let busy = chain.bus.broker().inject(busy);
        let processor = start(chain.forwarding(atomic)).await;
        sleep(secs(60)).await;
        for _ in 0..1200 {
            sleep(secs(1) / 10).await;
            assert_eq!(processor.health().state, HealthState::Throttled);
        }
        busy.clear();
        chain.inject(Fault::refuse(Operation::Send, Condition::InternalError).on("audit").times(1));
        sleep(secs(30)).await;
        assert_eq!((chain.calls(), chain.charged()), ("a".into(), 0));
        assert_eq!(chain.contents(), ["", "a", "a"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_session_that_is_lost_under_its_sends_is_reported_as_that() {
    for atomic in [false, true] {
        let chain = Chain::new(true, "s1").await;
        chain.inject(Fault::ignore(Operation::Send).times(2));
        let _processor = start(chain.forwarding(atomic)).await;
        chain.bus.broker().cut_connections();
        sleep(secs(150)).await;
        let reported = chain.reported();
        assert!(reported.contains(&(ErrorSource::Complete, ErrorKind::SessionLockLost)));
        assert!(reported.iter().all(|(_, kind)| *kind == ErrorKind::SessionLockLost));
        assert_eq!(chain.contents(), ["", "s1", "s1"]);
    }
}
