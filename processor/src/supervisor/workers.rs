//! The tasks that jobs run on. One that has ended a job takes the next, since a new task would add
//! a tenth to the cost of a plain message.

use std::{
    future::poll_fn,
    mem,
    panic::AssertUnwindSafe,
    pin::pin,
    sync::Arc,
    task::{Context, Poll, Waker},
};

use futures::{
    FutureExt, StreamExt,
    stream::{self, BoxStream},
};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::spawn;
use crate::{
    delivery::Held,
    handler::UserCode,
    job,
    lifecycle::{Event, Fate, Job, JobEnd, JobKind},
};

pub(super) struct Workers {
    idle: Vec<Worker>,
    with_slots: Line,
    without_slots: Line,
}

/// Jobs of which only so many run at once.
struct Line {
    dispatched: mpsc::UnboundedSender<(Option<Worker>, Job<Held>)>,
    ended: BoxStream<'static, Option<Worker>>,
}

struct Worker {
    desk: Arc<Desk>,
    _task: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct Desk {
    job: Handover<Job<Held>>,
    done: Handover<()>,
}

/// A channel for one value at a time, which allocates nothing.
struct Handover<T>(Mutex<Slot<T>>);

struct Slot<T> {
    value: Option<T>,
    taker: Waker,
}

impl Workers {
    pub(super) fn new(user_code: Arc<UserCode>, max_jobs: usize) -> Self {
        let with_slots = Line::new(Arc::clone(&user_code), max_jobs);
        let without_slots = Line::new(user_code, usize::MAX);
        Self { idle: Vec::new(), with_slots, without_slots }
    }

    pub(super) fn run(&mut self, job: Job<Held>) {
        let line = match job.kind {
            JobKind::Expiring => &self.without_slots,
            _ => &self.with_slots,
        };
        let _ = line.dispatched.send((self.idle.pop(), job));
    }

    /// Starts the jobs that can start. Their ends go to the inbox, behind all else that they said.
    pub(super) fn poll(&mut self, task: &mut Context<'_>) {
        for line in [&mut self.with_slots, &mut self.without_slots] {
            while let Poll::Ready(Some(worker)) = line.ended.poll_next_unpin(task) {
                self.idle.extend(worker);
            }
        }
    }

    pub(super) fn dismiss_idle(&mut self) {
        self.idle.clear();
    }
}

impl Line {
    fn new(user_code: Arc<UserCode>, max_jobs: usize) -> Self {
        let (dispatched, mut jobs) = mpsc::unbounded_channel::<(Option<Worker>, _)>();
        let ended = stream::poll_fn(move |task| jobs.poll_recv(task))
            .map(move |(idle, job)| {
                // Spawned any earlier, a new task would start its job ahead of older ones.
                let worker = idle.unwrap_or_else(|| Worker::new(&user_code));
                worker.desk.job.give(job);
                worker.when_done()
            })
            .buffer_unordered(max_jobs);
        Self { dispatched, ended: ended.boxed() }
    }
}

impl Worker {
    fn new(user_code: &Arc<UserCode>) -> Self {
        let desk = Arc::new(Desk::default());
        Self { _task: spawn(work(Arc::clone(user_code), Arc::clone(&desk))), desk }
    }

    /// Written by hand, it is half the size and so cheaper to allocate.
    fn when_done(self) -> impl Future<Output = Option<Self>> {
        let mut worker = Some(self);
        poll_fn(move |task| {
            let done = worker.as_ref().map(|worker| worker.desk.done.poll_take(task));
            done.unwrap_or(Poll::Ready(())).map(|()| worker.take())
        })
    }
}

async fn work(user_code: Arc<UserCode>, desk: Arc<Desk>) {
    loop {
        let job = poll_fn(|task| desk.job.poll_take(task)).await;
        let (id, messages) = (job.id, job.messages.len());
        let running = pin!(job::run(&user_code, job));
        // Handlers' panics are caught. This is one in the user's `Drop` or `Display`.
        let end = AssertUnwindSafe(running).catch_unwind().await.unwrap_or_else(|_| JobEnd {
            fates: (0..messages).map(|_| Fate::Unconfirmed).collect(),
            ..JobEnd::default()
        });
        desk.done.give(());
        user_code.consumer.inbox.tell(Event::JobEnded(id, end));
    }
}

impl<T> Handover<T> {
    fn give(&self, value: T) {
        let mut slot = self.0.lock();
        slot.value = Some(value);
        let taker = mem::replace(&mut slot.taker, Waker::noop().clone());
        drop(slot);
        taker.wake();
    }

    fn poll_take(&self, task: &Context<'_>) -> Poll<T> {
        let mut slot = self.0.lock();
        if slot.value.is_none() {
            slot.taker.clone_from(task.waker());
        }
        slot.value.take().map_or(Poll::Pending, Poll::Ready)
    }
}

impl<T> Default for Handover<T> {
    fn default() -> Self {
        Self(Mutex::new(Slot { value: None, taker: Waker::noop().clone() }))
    }
}
