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
const MAX_RETRIES: usize = 32;

struct Retries {
    running: JoinSet<(String, Result<bool, Error>)>,
    /// When each unanswered destination was last tried. Its other rows wait, but not for long.
    busy: HashMap<String, Instant>,
    next_release: Instant,
}

pub(super) async fn keep_retrying<DB: Driver>(shared: &Arc<Shared<DB>>) {
    let (running, busy) = Default::default();
    let mut retries = Retries { running, busy, next_release: Instant::now() };
    let mut has_moved = false;
    while !shared.closing.is_cancelled() {
        if has_moved || shared.status.lock().has_rows_set_aside() {
            let result = retries.step(shared, has_moved).await;
            has_moved = shared.status.lock().note(Job::Retry, result) == Some(true);
        }
        if !has_moved {
            tokio::select! {
                Some(Ok((to, result))) = retries.running.join_next() => {
                    retries.busy.remove(&to);
                    has_moved = shared.status.lock().note(Job::Retry, result) == Some(true);
                }
                _ = shared.closing.run_until_cancelled(sleep(POLL / 2)) => {}
            }
        }
        if has_moved {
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
        has_moved: bool,
    ) -> Result<bool, Error> {
        let store = shared.outbox.store();
        if has_moved || Instant::now() >= self.next_release {
            self.next_release = Instant::now() + RELEASE_PAUSE;
            if rounds::release(store).await? {
                return Ok(true);
            }
        }
        let room = MAX_RETRIES - self.running.len();
        if room == 0 {
            return Ok(false);
        }
        self.busy.retain(|_, since| since.elapsed() < LONGEST_PAUSE);
        let busy = Vec::from_iter(self.busy.keys().cloned());
        for (to, rows) in rounds::take_due(store, &busy, room).await? {
            self.busy.insert(to.clone(), Instant::now());
            let shared = shared.clone();
            self.running.spawn(async move { (to, rounds::retry(&shared, rows).await) });
        }
        Ok(false)
    }
}
