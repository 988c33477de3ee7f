//! A competing consumer that the tests on other brokers start and kill. It prints each body that it
//! handles.
//!
//! Arguments: the broker's URL and the queue.

use std::time::Duration;

use servicebus_processor::{BoxError, ServiceBusClient};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), BoxError> {
    let argument = |index| std::env::args().nth(index).ok_or("usage: URL QUEUE");
    let processor = ServiceBusClient::from_connection_string(&argument(1)?)?
        .processor(argument(2)?)
        .max_concurrent_calls(16)
        .monitor_interval(Duration::from_secs(1))
        .process_message(|context| async move {
            tokio::time::sleep(Duration::from_millis(5)).await;
            println!("{}", context.message().text()?);
            Ok(())
        })
        .build()?;
    processor.run_until(std::future::pending::<()>()).await?;
    Ok(())
}
