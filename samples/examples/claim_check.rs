//! A payload that is too large for a message goes into a store, and the message carries its key.
//! A folder stands in for blob storage, whose calls a real service would await.

use std::{fs, io, path::PathBuf};

use servicebus_processor::{
    BoxError, Bytes, Failure, Message, MessageContext, Sender, Uuid, Value,
};
use servicebus_samples::Namespace;

/// The Standard tier takes 256 KiB, properties included.
const INLINE_LIMIT: usize = 192 * 1024;
const CLAIM: &str = "claim-check";

#[derive(Clone)]
struct Store(PathBuf);

impl Store {
    /// Only a UUID is a key, so a sender can't name some other file.
    fn path(&self, key: Uuid) -> PathBuf {
        self.0.join(key.to_string())
    }
}

/// The payload is stored first. A failed send then leaves a stray blob, and never an empty claim.
async fn send(sender: &Sender, store: &Store, payload: Bytes) -> Result<(), BoxError> {
    if payload.len() <= INLINE_LIMIT {
        return Ok(sender.send(Message::new(payload)).await?);
    }
    let key = Uuid::new_v4();
    fs::write(store.path(key), payload)?;
    Ok(sender.send(Message::new("").with_property(CLAIM, key)).await?)
}

async fn handle(store: Store, context: MessageContext) -> Result<(), BoxError> {
    let blob = match context.message().property(CLAIM) {
        None => None,
        Some(Value::Uuid(key)) => Some(store.path(*key)),
        Some(_) => return Err(Failure::permanent("the claim is not a UUID").into()),
    };
    let payload = match &blob {
        None => context.message().bytes()?,
        Some(path) => match fs::read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Err(Failure::permanent(error).with_reason("PayloadGone").into());
            }
            read => read?.into(),
        },
    };
    println!("Got {} bytes in a message of {}", payload.len(), context.message().bytes()?.len());

    // Until the completion is confirmed the message may come again, and needs its payload.
    context.complete().await?;
    if let Some(path) = blob {
        fs::remove_file(path)?;
    }
    Ok(())
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let (namespace, folder) = (Namespace::open(["scans"]).await?, tempfile::tempdir()?);
    let (sender, store) = (namespace.client.sender("scans"), Store(folder.path().to_owned()));
    for size in [1_000, 5_000_000] {
        send(&sender, &store, vec![0; size].into()).await?;
    }

    let builder = namespace.client.processor("scans").max_messages(2);
    let processor = builder.process_message(|context| handle(store, context)).build()?;
    processor.run_until(std::future::pending::<()>()).await?;
    println!("{} blobs are left", folder.path().read_dir()?.count());
    Ok(())
}
