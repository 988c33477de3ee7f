//! The one way to change anything: a job counts, asks, and only then runs. It outlasts its tab.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::Json;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use servicebus_message::time::to_unix_millis;
use servicebus_operations::bulk::{self, Ending};
use servicebus_operations::text::messages;
use servicebus_operations::{Event, Observer, send};
use servicebus_processor::{Entity, Message};
use tokio::sync::Notify;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::App;
use crate::change::{Change, Operation, Verb};
use crate::fault::Fault;

/// After this long the count that the question shows is no longer to be trusted.
const QUESTION_LIFETIME: Duration = Duration::from_secs(600);
const MAX_UNFINISHED: usize = 8;
const MAX_KEPT: usize = 50;
const MAX_NOTES: usize = 20;

type Log = Box<dyn Fn(&str) + Send + Sync>;

pub struct Jobs {
    are_allowed: bool,
    log: Log,
    by_id: Mutex<BTreeMap<u64, Arc<Job>>>,
    tasks: TaskTracker,
    closing: CancellationToken,
}

struct Job {
    status: Mutex<Status>,
    confirmed: Notify,
    stop: CancellationToken,
}

#[derive(Clone, Serialize)]
pub struct Status {
    id: u64,
    action: Verb,
    path: String,
    to: Option<String>,
    state: Phase,
    count: usize,
    done: usize,
    is_watching: bool,
    notes: Vec<String>,
    outcome: Option<String>,
    command: String,
    started_at: i64,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Phase {
    Counting,
    Asking,
    Running,
    Done,
    Failed,
    Cancelled,
}

/// How a job ended, and the sentence that says so.
type End = (Phase, String);

impl Jobs {
    pub fn new(are_allowed: bool, log: Log) -> Self {
        let (by_id, tasks, closing) = Default::default();
        Self { are_allowed, log, by_id, tasks, closing }
    }

    pub fn are_allowed(&self) -> bool {
        self.are_allowed
    }

    /// Gives the number of running jobs that did not get to finish.
    pub async fn stop_all(&self) -> usize {
        let mut running = Vec::from_iter(self.by_id.lock().values().cloned());
        running.retain(|job| job.status.lock().state == Phase::Running);
        self.closing.cancel();
        self.tasks.close();
        self.tasks.wait().await;
        running.iter().filter(|job| job.status.lock().state != Phase::Done).count()
    }

    fn add(&self, change: &Change, to: Option<Entity>, command: String) -> Result<Arc<Job>, Fault> {
        let mut by_id = self.by_id.lock();
        let has_ended = |job: &Job| job.status.lock().outcome.is_some();
        if by_id.values().filter(|job| !has_ended(job)).count() >= MAX_UNFINISHED {
            let text = format!("{MAX_UNFINISHED} jobs have not ended; answer or stop one first");
            return Err(Fault::invalid(text));
        }
        let id = by_id.last_key_value().map_or(1, |(id, _)| id + 1);
        if by_id.len() >= MAX_KEPT {
            by_id.extract_if(.., |_, job| has_ended(job)).next();
        }
        let status = Status {
            id,
            action: change.action,
            path: change.path.0.path(),
            to: to.map(|to| to.path()),
            state: Phase::Counting,
            count: 0,
            done: 0,
            is_watching: false,
            notes: Vec::new(),
            outcome: None,
            command,
            started_at: to_unix_millis(SystemTime::now()),
        };
        let stop = self.closing.child_token();
        let job = Arc::new(Job { status: Mutex::new(status), confirmed: Notify::new(), stop });
        by_id.insert(id, Arc::clone(&job));
        Ok(job)
    }

    fn find(&self, id: u64) -> Result<Arc<Job>, Fault> {
        let job = self.by_id.lock().get(&id).cloned();
        job.ok_or_else(|| Fault::not_found(format!("there is no job {id}")))
    }
}

pub async fn list(State(app): State<App>) -> Json<Vec<Status>> {
    Json(app.jobs.by_id.lock().values().rev().map(|job| job.status.lock().clone()).collect())
}

pub async fn get(State(app): State<App>, Path(id): Path<u64>) -> Result<Json<Status>, Fault> {
    Ok(Json(app.jobs.find(id)?.status.lock().clone()))
}

pub async fn begin(
    State(app): State<App>,
    Json(change): Json<Change>,
) -> Result<Json<Status>, Fault> {
    if !app.jobs.are_allowed {
        let text = "start it with --allow-changes to change anything";
        return Err(Fault::new(StatusCode::FORBIDDEN, "read_only", text));
    }
    let operation = change.operation()?;
    let job = app.jobs.add(&change, operation.target(), change.command(&app.counts))?;
    let status = job.status.lock().clone();
    app.jobs.tasks.spawn(carry_out(Arc::clone(&app), job, operation));
    Ok(Json(status))
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Step {
    Confirm,
    /// Stops it only if it has not been confirmed.
    Withdraw,
    Stop,
}

pub async fn step(
    State(app): State<App>,
    Path((id, step)): Path<(u64, Step)>,
) -> Result<Json<Status>, Fault> {
    let job = app.jobs.find(id)?;
    let mut status = job.status.lock();
    match (step, status.state) {
        (Step::Confirm, Phase::Asking) if !job.stop.is_cancelled() => {
            status.state = Phase::Running;
            job.confirmed.notify_one();
        }
        (Step::Confirm, _) => return Err(Fault::invalid("it does not wait for an answer")),
        (Step::Withdraw, Phase::Running) => {}
        (Step::Withdraw | Step::Stop, _) => job.stop.cancel(),
    }
    Ok(Json(status.clone()))
}

async fn carry_out(app: App, job: Arc<Job>, operation: Operation) {
    let (Ok(end) | Err(end)) = match operation {
        Operation::Bulk(bulk) => job.run_bulk(&app, *bulk).await,
        Operation::Send { to, message, delay } => job.send(&app, to, *message, delay).await,
    };
    let ((state, outcome), mut status) = (end, job.status.lock());
    if status.state == Phase::Running {
        (app.jobs.log)(&format!("job {}: {outcome}", status.id));
    }
    (status.state, status.outcome) = (state, Some(outcome));
}

impl Job {
    /// It ends with `Err` if it never got to run.
    async fn run_bulk(self: &Arc<Self>, app: &App, bulk: bulk::Job) -> Result<End, End> {
        let (job, source, verb) = (Arc::clone(self), bulk.source.clone(), bulk.action.verbs().0);
        let observer = Observer::new(move |event| job.status.lock().observe(event));
        let plan = self.unless_stopped(bulk.plan(&app.client, observer)).await?.map_err(failed)?;
        if plan.count() + plan.unseen() == 0 {
            return Err((
                if plan.is_empty() { Phase::Done } else { Phase::Failed },
                plan.to_string(),
            ));
        }
        if plan.unseen() > 0 {
            self.status.lock().notes.push(format!("it {plan}"));
        }
        self.ask(app, plan.count(), &format!("{verb} {} from {source}", messages(plan.count())))
            .await?;
        let outcome = plan.run(&self.stop).await;
        app.scans.forget(&source);
        let phase = match outcome.ending {
            Ending::Finished => Phase::Done,
            Ending::Cancelled => Phase::Cancelled,
            Ending::Incomplete | Ending::Failed(_) => Phase::Failed,
        };
        Ok((phase, outcome.to_string()))
    }

    async fn send(
        &self,
        app: &App,
        to: Entity,
        mut message: Message,
        delay: Option<Duration>,
    ) -> Result<End, End> {
        let sender = app.client.sender(&to);
        self.unless_stopped(send::open(&sender)).await?.map_err(failed)?;
        self.ask(app, 1, &format!("send 1 message to {to}")).await?;
        if let Some(delay) = delay {
            message = message.with_delay(delay);
        }
        Ok(match send::send_in_order(&sender, &[message]).await {
            Ok(()) => (Phase::Done, format!("sent 1 message to {to}")),
            Err(stopped) => failed(format!("cannot send to {to}: {}", stopped.cause())),
        })
    }

    /// Waits until the user has confirmed `what`.
    async fn ask(&self, app: &App, count: usize, what: &str) -> Result<(), End> {
        let id = {
            let mut status = self.status.lock();
            (status.state, status.count) = (Phase::Asking, count);
            status.id
        };
        let answer = self.unless_stopped(timeout(QUESTION_LIFETIME, self.confirmed.notified()));
        answer.await?.map_err(|_| unchanged("nobody answered in 10 minutes"))?;
        (app.jobs.log)(&format!("job {id}: confirmed: {what} on {}", app.client.namespace()));
        Ok(())
    }

    async fn unless_stopped<F: Future>(&self, wait: F) -> Result<F::Output, End> {
        self.stop.run_until_cancelled(wait).await.ok_or_else(|| unchanged("stopped"))
    }
}

fn failed(cause: impl ToString) -> End {
    (Phase::Failed, cause.to_string())
}

fn unchanged(why: &str) -> End {
    (Phase::Cancelled, format!("{why}; nothing was changed"))
}

impl Status {
    fn observe(&mut self, event: Event) {
        match event {
            Event::Looked { selected, .. } if self.state == Phase::Counting => {
                self.count = selected
            }
            Event::Advanced { done, total } => {
                (self.done, self.count, self.is_watching) = (done, total, false);
            }
            Event::Watching => self.is_watching = true,
            Event::Note(note) if self.notes.len() < MAX_NOTES => self.notes.push(note),
            _ => {}
        }
    }
}
