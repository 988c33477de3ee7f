//! Sending in order and in batches, while knowing exactly how far it got.

use servicebus_processor::{Error, ErrorKind, Message, Sender};

use crate::target::explained;

/// Why sending ended early.
pub struct Stopped {
    /// How many messages the broker confirmed, counted from the first.
    pub sent: usize,
    error: Error,
}

impl Stopped {
    pub fn cause(&self) -> String {
        let doubt = match leaves_doubt(&self.error) {
            true => " (it and some after it may have arrived all the same)",
            false => "",
        };
        format!("{}{doubt}", explained(&self.error))
    }

    /// Whether the next message may well fare better.
    pub fn blames_the_message(&self) -> bool {
        use ErrorKind::{InvalidArgument, MessageTooLarge, NotAllowed};
        matches!(self.error.kind(), MessageTooLarge | InvalidArgument | NotAllowed)
    }
}

/// A broker that failed within may have stored the message first.
fn leaves_doubt(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::OutcomeUnknown | ErrorKind::Broker)
}

/// Attaches the link, so that a fault of the connection is not blamed on the first message.
pub async fn open(sender: &Sender) -> Result<(), String> {
    let refusal = |error| format!("cannot send to {}: {}", sender.entity(), explained(&error));
    sender.create_batch().await.map(drop).map_err(refusal)
}

pub async fn send_in_order(sender: &Sender, messages: &[Message]) -> Result<(), Stopped> {
    let mut sent = 0;
    let sending = async {
        while let rest @ [_, ..] = &messages[sent..] {
            let mut batch = sender.create_batch().await?;
            let fits = |message: &&Message| batch.try_add(message).unwrap_or(false);
            let count = rest.iter().take_while(fits).count();
            if count > 1 {
                match sender.send_batch(batch).await {
                    Ok(()) => {
                        sent += count;
                        continue;
                    }
                    Err(error) if error.is_transient() || leaves_doubt(&error) => {
                        return Err(error);
                    }
                    Err(_) => {}
                }
            }
            // A refused batch leaves nothing behind. One by one, its messages show which is at
            // fault, or all pass where the entity only minded their being together.
            for message in &rest[..count.max(1)] {
                sender.send(message.clone()).await?;
                sent += 1;
            }
        }
        Ok(())
    };
    sending.await.map_err(|error| Stopped { sent, error })
}
