//! The relay's loops: they decide when to look, and when to send.

use std::{pin::pin, sync::Arc, time::Duration};

use futures::{Stream, StreamExt, stream};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::{Shared, retries, rounds, schedule::Schedule, status::Job, sweep, table};
use crate::Driver;

pub(super) const POLL: Duration = Duration::from_secs(1);
/// The least time between two looks at the table, however many commits ask for one.
const SURVEY_GAP: Duration = Duration::from_millis(2);
const SWEEP_PAUSE: Duration = Duration::from_secs(60);
/// Each round holds a connection while the broker answers, so they take a third of the pool at most.
const MAX_ROUNDS: u32 = 4;

pub(super) async fn run<DB: Driver>(shared: Arc<Shared<DB>>) {
    let _gauge = oldest_row_gauge(&shared);
    let sweeping = shared.closing.run_until_cancelled(keep_sweeping(&shared));
    tokio::join!(keep_sending(&shared), retries::keep_retrying(&shared), sweeping);
}

fn oldest_row_gauge<DB: Driver>(shared: &Arc<Shared<DB>>) -> impl Send + use<DB> {
    let (meter, shared) = (shared.senders.client.meter(), Arc::downgrade(shared));
    meter
        .f64_observable_gauge("servicebus.outbox.oldest_row.age")
        .with_unit("s")
        .with_description("How long the oldest message in the outbox has waited to be sent")
        .with_callback(move |gauge| {
            if let Some(shared) = shared.upgrade().filter(|it| !it.closing.is_cancelled()) {
                let age = shared.status.lock().health().oldest_row;
                gauge.observe(age.unwrap_or_default().as_secs_f64(), &[]);
            }
        })
        .build()
}

async fn keep_sending<DB: Driver>(shared: &Arc<Shared<DB>>) {
    let connections = shared.outbox.store().pool().options().get_max_connections();
    let mut schedule = Schedule::new((connections / 3).clamp(1, MAX_ROUNDS) as usize);
    let (mut surveys, mut rounds) = (pin!(surveys(shared).fuse()), JoinSet::new());
    loop {
        while let Some(lane) = schedule.start_next() {
            let shared = shared.clone();
            rounds.spawn(async move { (lane, rounds::send_lane(&shared, lane).await) });
        }
        tokio::select! {
            Some(lanes) = surveys.next() => lanes.into_iter().for_each(|lane| schedule.want(lane)),
            Some(Ok((lane, result))) = rounds.join_next() => {
                schedule.ended(lane);
                // Another instance that found the lane locked counts on this one to look again.
                let had_rows = shared.status.lock().note(Job::Round, result) == Some(true);
                if had_rows && !shared.closing.is_cancelled() {
                    schedule.want(lane);
                }
            }
            else => return,
        }
    }
}

/// The lanes that have rows: now, after each commit or second, and a last time at the close.
fn surveys<DB: Driver>(shared: &Shared<DB>) -> impl Stream<Item = Vec<i16>> {
    let mut commits = shared.outbox.commits().subscribe();
    commits.mark_changed();
    stream::unfold(Some((commits, Instant::now())), move |state| async move {
        let (mut commits, not_before) = state?;
        shared.closing.run_until_cancelled(timeout(POLL, commits.changed())).await;
        if Instant::now() < not_before {
            tokio::time::sleep_until(not_before).await;
        }
        commits.mark_unchanged();
        let is_last = shared.closing.is_cancelled();
        let result = table::survey(shared.outbox.store()).await;
        let mut status = shared.status.lock();
        let survey = status.note(Job::Survey, result);
        let lanes = survey.as_ref().map(|survey| survey.lanes.clone()).unwrap_or_default();
        survey.into_iter().for_each(|survey| status.surveyed(survey));
        Some((lanes, (!is_last).then(|| (commits, Instant::now() + SURVEY_GAP))))
    })
}

async fn keep_sweeping<DB: Driver>(shared: &Shared<DB>) {
    loop {
        let result = sweep::sweep(shared.outbox.store()).await;
        let held_outputs = shared.status.lock().note(Job::Sweep, result);
        if let Some(count) = held_outputs {
            shared.status.lock().held_outputs = count;
        }
        sleep(if held_outputs.is_some() { SWEEP_PAUSE } else { POLL }).await;
    }
}
