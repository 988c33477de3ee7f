//! The tasks that jobs run on. One that has ended a job takes the next, since a new task would add
//! a tenth to the cost of a plain message.

use std::{
    future::poll_fn,
    panic::AssertUnwindSafe,
    pin::pin,
    sync::Arc,
    task::{Context, Poll},
};

use futures::{
    FutureExt, StreamExt,
    stream::{self, BoxStream},
    task::AtomicWaker,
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
    user_code: Arc<UserCode>,
    idle: Vec<Worker>,
    with_slots: Line,
    without_slots: Line,
}

/// Jobs of which only so many run at once.
struct Line {
    dispatched: mpsc::UnboundedSender<(Worker, Job<Held>)>,
    ended: BoxStream<'static, Worker>,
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
struct Handover<T> {
    value: Mutex<Option<T>>,
    taker: AtomicWaker,
}

impl Workers {
    pub(super) fn new(user_code: Arc<UserCode>, max_jobs: usize) -> Self {
        let (with_slots, without_slots) = (Line::new(max_jobs), Line::new(usize::MAX));
        Self { user_code, idle: Vec::new(), with_slots, without_slots }
    }

    pub(super) fn run(&mut self, job: Job<Held>) {
        let worker = self.idle.pop().unwrap_or_else(|| Worker::new(&self.user_code));
        let line = match job.kind {
            JobKind::Expiring => &self.without_slots,
            _ => &self.with_slots,
        };
        let _ = line.dispatched.send((worker, job));
    }

    /// Starts the jobs that can start. Their ends go to the inbox, behind all else that they said.
    pub(super) fn poll(&mut self, task: &mut Context<'_>) {
        for line in [&mut self.with_slots, &mut self.without_slots] {
            while let Poll::Ready(Some(worker)) = line.ended.poll_next_unpin(task) {
                self.idle.push(worker);
            }
        }
    }

    pub(super) fn dismiss_idle(&mut self) {
        self.idle.clear();
    }
}

impl Line {
    fn new(max_jobs: usize) -> Self {
        let (dispatched, mut jobs) = mpsc::unbounded_channel::<(Worker, _)>();
        let ended = stream::poll_fn(move |task| jobs.poll_recv(task))
            .map(|(worker, job)| {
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

    async fn when_done(self) -> Self {
        self.desk.done.take().await;
        self
    }
}

async fn work(user_code: Arc<UserCode>, desk: Arc<Desk>) {
    loop {
        let job = desk.job.take().await;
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
        *self.value.lock() = Some(value);
        self.taker.wake();
    }

    fn take(&self) -> impl Future<Output = T> {
        let taken = || self.value.lock().take();
        poll_fn(move |task| {
            let after_registering = || {
                self.taker.register(task.waker());
                taken()
            };
            taken().or_else(after_registering).map_or(Poll::Pending, Poll::Ready)
        })
    }
}

impl<T> Default for Handover<T> {
    fn default() -> Self {
        Self { value: Mutex::new(None), taker: AtomicWaker::new() }
    }
}
