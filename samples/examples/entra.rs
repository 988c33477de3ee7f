//! Processes a queue as whoever is signed in to the Azure CLI, with no key.
//!
//! ```text
//! cargo run --example entra --features entra -- contoso.servicebus.windows.net orders
//! ```
//!
//! That identity needs the role "Azure Service Bus Data Receiver". A deployed service would take
//! `ManagedIdentityCredential` or `WorkloadIdentityCredential`, with `azure_identity`'s default
//! features, in place of `DeveloperToolsCredential`.

use azure_identity::DeveloperToolsCredential;
use servicebus_processor::{BoxError, ServiceBusClient};

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let argument = |index| std::env::args().nth(index).ok_or("usage: entra NAMESPACE QUEUE");
    let client = ServiceBusClient::builder()
        .namespace(&argument(1)?)
        .token_credential(DeveloperToolsCredential::new(None)?)
        .build()?;
    let processor = client
        .processor(argument(2)?)
        .process_message(|context| async move {
            println!("{}", context.message().text()?);
            Ok(())
        })
        .process_error(|error| async move {
            eprintln!("{error}");
            Ok(())
        })
        .build()?;
    processor.run_until(tokio::signal::ctrl_c()).await?;
    Ok(())
}
