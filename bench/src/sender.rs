//! Our sender, shared by many tasks that each wait for their confirmations.

use std::iter::repeat_n;
use std::time::Instant;

use futures::FutureExt;
use servicebus_processor::{Body, BoxError, Error, Message, Sender, ServiceBusClient};
use tokio::task::JoinSet;

use crate::{BODY_SIZE, SINK, connection_string};

pub async fn run(tasks: usize, size: usize) -> Result<(), BoxError> {
    let sender = ServiceBusClient::from_connection_string(&connection_string()?)?.sender(SINK);
    let mut tasks: JoinSet<_> = (0..tasks).map(|_| send(sender.clone(), size)).collect();
    Ok(tasks.join_next().await.ok_or("no task was started")???)
}

pub async fn cancel(count: usize) -> Result<(), BoxError> {
    let sender = ServiceBusClient::from_connection_string(&connection_string()?)?.sender(SINK);
    sender.send("connect").await?;
    let mut sends = Vec::from_iter((0..count).map(|_| Box::pin(sender.send("queued"))));
    sends.retain_mut(|send| tokio::task::unconstrained(send).now_or_never().is_none());
    let started = Instant::now();
    // The newest first, which a search from the front of the queue would find last.
    sends.into_iter().rev().for_each(drop);
    println!("{}", started.elapsed().as_secs_f64() * 1000.0);
    Ok(())
}

async fn send(sender: Sender, size: usize) -> Result<(), Error> {
    let body = Body::from(vec![0; BODY_SIZE]);
    loop {
        match size {
            1 => sender.send(Message::new(body.clone())).await?,
            _ => sender.send_all(repeat_n(body.clone(), size).map(Message::new)).await?,
        }
    }
}
