//! The tasks that jobs run on. One that has ended a job takes the next, since a new task would add
//! a tenth to the cost of a plain message.

use std::{
    collections::VecDeque,
    future::poll_fn,
    mem,
    panic::AssertUnwindSafe,
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll, Waker, ready},
};

use futures::{FutureExt, Stream, StreamExt, stream::BufferUnordered};
use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

use super::spawn;
use crate::{
    delivery::Held,
    handler::UserCode,
    job,
    lifecycle::{Event, Fate, Job, JobEnd, JobKind, Messages},
};

pub(super) struct Workers {
    idle: Vec<Worker>,
    with_slots: BufferUnordered<Line>,
    without_slots: BufferUnordered<Line>,
}

/// The jobs that are dispatched and have not started, each with an idle worker if there was one.
struct Line {
    user_code: Arc<UserCode>,
    jobs: VecDeque<(Option<Worker>, Job<Held>)>,
}

/// Gives its worker back when the job has ended.
struct Busy {
    worker: Option<Worker>,
    /// They are freed here, where they were allocated. Workers that freed them would contend with
    /// the supervisor for the allocator's lock.
    _messages: Messages<Held>,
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
    pub(super) fn new(user_code: &Arc<UserCode>, max_jobs: usize) -> Self {
        let line = || Line { user_code: Arc::clone(user_code), jobs: VecDeque::new() };
        Self {
            idle: Vec::new(),
            with_slots: line().buffer_unordered(max_jobs),
            without_slots: line().buffer_unordered(usize::MAX),
        }
    }

    /// Nothing is woken, so the job waits for the next [`poll`](Self::poll).
    pub(super) fn dispatch(&mut self, job: Job<Held>) {
        let line = match job.kind {
            JobKind::Expiring => &mut self.without_slots,
            _ => &mut self.with_slots,
        };
        line.get_mut().jobs.push_back((self.idle.pop(), job));
    }

    /// Starts the jobs that can start. Their ends go to the mailbox, behind all else that they said.
    pub(super) fn poll(&mut self, task: &mut Context<'_>) {
        for line in [&mut self.with_slots, &mut self.without_slots] {
            let dispatched = line.get_ref().jobs.len();
            while let Poll::Ready(Some(worker)) = line.poll_next_unpin(task) {
                self.idle.extend(worker);
            }
            // This queues the supervisor behind the workers that it has started, so that it hears
            // from them all in one step. Woken by each, it would run between them.
            if line.get_ref().jobs.len() < dispatched {
                task.waker().wake_by_ref();
            }
        }
    }

    pub(super) fn dismiss_idle(&mut self) {
        self.idle.clear();
    }
}

impl Stream for Line {
    type Item = Busy;

    fn poll_next(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Option<Busy>> {
        let Some((idle, job)) = self.jobs.pop_front() else { return Poll::Pending };
        // Spawned any earlier, a new task would start its job ahead of older ones.
        let worker = idle.unwrap_or_else(|| Worker::new(&self.user_code));
        let _messages = job.messages.clone();
        worker.desk.job.give(job);
        Poll::Ready(Some(Busy { worker: Some(worker), _messages }))
    }
}

impl Future for Busy {
    type Output = Option<Worker>;

    fn poll(mut self: Pin<&mut Self>, task: &mut Context<'_>) -> Poll<Option<Worker>> {
        if let Some(worker) = &self.worker {
            ready!(worker.desk.done.poll_take(task));
        }
        Poll::Ready(self.worker.take())
    }
}

impl Worker {
    fn new(user_code: &Arc<UserCode>) -> Self {
        let desk = Arc::new(Desk::default());
        Self { _task: spawn(work(Arc::clone(user_code), Arc::clone(&desk))), desk }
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
        user_code.consumer.mailbox.tell(Event::JobEnded(id, end));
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
