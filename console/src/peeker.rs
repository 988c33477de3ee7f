//! Peeking in turns. A page may hold a message of 100 MB, so screens don't fetch theirs at once.

use std::sync::Arc;

use servicebus_operations::Share;
use servicebus_operations::peek::Pages;
use servicebus_processor::{Entity, Error, ReceivedMessage, ServiceBusClient};
use tokio::sync::Mutex;

pub struct Peeker {
    client: ServiceBusClient,
    turn: Arc<Mutex<()>>,
    /// One for all screens, since a search is many short peeks and several may run at once.
    share: Arc<Share>,
}

pub struct Peek {
    pages: Pages,
    turn: Arc<Mutex<()>>,
    share: Arc<Share>,
}

impl Peeker {
    pub fn new(client: ServiceBusClient) -> Self {
        Self { share: Arc::new(Share::new(&client)), client, turn: Arc::default() }
    }

    pub fn open(&self, entity: &Entity, from: i64) -> Peek {
        let pages = Pages::new(&self.client.receiver(entity), from);
        Peek { pages, turn: Arc::clone(&self.turn), share: Arc::clone(&self.share) }
    }
}

impl Peek {
    pub fn with_malformed(self) -> Self {
        Self { pages: self.pages.with_malformed(), ..self }
    }

    pub fn is_malformed(&self, message: &ReceivedMessage) -> bool {
        self.pages.is_malformed(message)
    }

    pub async fn next(&mut self, at_most: usize) -> Result<Option<Vec<ReceivedMessage>>, Error> {
        let _turn = self.turn.lock().await;
        let page = self.pages.next(at_most).await?;
        self.share.spend(page.as_ref().map_or(1, Vec::len)).await;
        Ok(page)
    }
}
