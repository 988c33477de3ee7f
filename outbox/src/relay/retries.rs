//! The loop for rows that are set aside. Each destination is tried in a task of its own, so that a
//! silent one holds up no other.

use std::{collections::HashMap, sync::Arc, time::Duration};

use servicebus_message::Error;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::{Shared, rounds, running::POLL, status::Job, table::LONGEST_PAUSE};
use crate::Driver;

/// How soon a session goes on, once someone has deleted the row that held it up.
const RELEASE_PAUSE: Duration = Duration::from_secs(10);
/// Each holds up to a round's rows in memory, and no connection.
const MAX_AT_ONCE: usize = 32;

struct Retries {
    running: JoinSet<(String, Result<bool, Error>)>,
    /// When each unanswered destination was last tried. Its other rows wait, but not for long.
    being_tried: HashMap<String, Instant>,
    next_release: Instant,
}

pub(super) async fn keep_retrying<DB: Driver>(shared: &Arc<Shared<DB>>) {
    let (running, being_tried) = Default::default();
    let mut retries = Retries { running, being_tried, next_release: Instant::now() };
    let mut has_freed_rows = false;
    while !shared.closing.is_cancelled() {
        if has_freed_rows || shared.status.lock().has_rows_set_aside() {
            let result = retries.step(shared, has_freed_rows).await;
            has_freed_rows = shared.status.lock().note(Job::Retry, result) == Some(true);
        }
        if !has_freed_rows {
            tokio::select! {
                Some(Ok((to, result))) = retries.running.join_next() => {
                    retries.being_tried.remove(&to);
                    has_freed_rows = shared.status.lock().note(Job::Retry, result) == Some(true);
                }
                _ = shared.closing.run_until_cancelled(sleep(POLL / 2)) => {}
            }
        }
        if has_freed_rows {
            shared.outbox.commits().send_replace(());
        }
    }
    while retries.running.join_next().await.is_some() {}
}

impl Retries {
    /// Releases sessions, and tells whether there were any. If not, it starts the retries that are due.
    async fn step<DB: Driver>(
        &mut self,
        shared: &Arc<Shared<DB>>,
        has_freed_rows: bool,
    ) -> Result<bool, Error> {
        let store = shared.outbox.store();
        if has_freed_rows || Instant::now() >= self.next_release {
            self.next_release = Instant::now() + RELEASE_PAUSE;
            if rounds::release(store).await? {
                return Ok(true);
            }
        }
        let room = MAX_AT_ONCE - self.running.len();
        if room == 0 {
            return Ok(false);
        }
        self.being_tried.retain(|_, since| since.elapsed() < LONGEST_PAUSE);
        let being_tried = Vec::from_iter(self.being_tried.keys().cloned());
        for (to, rows) in rounds::take_due(store, &being_tried, room).await? {
            self.being_tried.insert(to.clone(), Instant::now());
            let shared = shared.clone();
            self.running.spawn(async move { (to, rounds::retry(&shared, rows).await) });
        }
        Ok(false)
    }
}
