//! Scans that group a queue's dead letters. They are kept, so that a reload does not peek again.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::SystemTime;

use axum::Json;
use axum::extract::State;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use servicebus_message::time::to_unix_millis;
use servicebus_operations::dead_letters::{FailureGroup, Groups};
use servicebus_operations::peek::UNNUMBERED;
use servicebus_processor::{Entity, Error};
use tokio::task::AbortHandle;

use crate::peeker::{Peek, Peeker};
use crate::search::FIRST_LOOK;
use crate::{App, EntityPath, cut};

const MAX_SCANS: usize = 8;
const MAX_DESCRIPTION_CHARS: usize = 300;

/// The one that was asked for last comes last.
#[derive(Default)]
pub struct Scans(Mutex<VecDeque<Scan>>);

struct Scan {
    queue: Entity,
    started_at: SystemTime,
    progress: Arc<Mutex<Progress>>,
    task: Option<AbortHandle>,
}

#[derive(Default)]
struct Progress {
    groups: Groups,
    looked_at: usize,
    /// The sequence number at which to go on.
    next: i64,
    is_whole: bool,
    fault: Option<String>,
}

#[derive(Deserialize)]
pub struct Request {
    path: EntityPath,
    step: Step,
}

#[derive(PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Step {
    /// Starts a scan only if there is none.
    Show,
    Again,
    Rest,
    Stop,
}

#[derive(Serialize)]
pub struct Shown {
    state: &'static str,
    causes: Vec<FailureGroup>,
    looked_at: usize,
    left_out: usize,
    started_at: i64,
    fault: Option<String>,
}

pub async fn step(State(app): State<App>, Json(request): Json<Request>) -> Json<Shown> {
    let (EntityPath(queue), mut scans) = (request.path, app.scans.0.lock());
    let kept = scans.iter().position(|scan| scan.queue == queue).and_then(|at| scans.remove(at));
    let kept = kept.filter(|_| request.step != Step::Again);
    let mut scan = kept.unwrap_or_else(|| Scan::start(&app.peeker, queue));
    match request.step {
        Step::Rest if scan.state() == "partial" => scan.go_on(&app.peeker, usize::MAX),
        Step::Stop => scan.stop(),
        _ => {}
    }
    let shown = scan.show();
    scans.push_back(scan);
    if scans.len() > MAX_SCANS {
        scans.pop_front();
    }
    Json(shown)
}

impl Scans {
    /// For when a job has changed what is in `queue`.
    pub fn forget(&self, queue: &Entity) {
        self.0.lock().retain(|scan| scan.queue != *queue);
    }
}

impl Scan {
    fn start(peeker: &Peeker, queue: Entity) -> Self {
        let mut scan =
            Self { queue, started_at: SystemTime::now(), progress: Arc::default(), task: None };
        scan.go_on(peeker, FIRST_LOOK);
        scan
    }

    fn go_on(&mut self, peeker: &Peeker, bound: usize) {
        let (progress, path) = (Arc::clone(&self.progress), self.queue.path());
        progress.lock().fault = None;
        let peek = peeker.open(&self.queue, progress.lock().next).with_malformed();
        let scanning = tokio::spawn(async move {
            let result = read(peek, &path, bound, &progress).await;
            progress.lock().fault = result.err().map(|error| error.to_string());
        });
        self.task = Some(scanning.abort_handle());
    }

    fn stop(&mut self) {
        self.task.take().inspect(|task| task.abort());
    }

    fn state(&self) -> &'static str {
        match &self.task {
            Some(task) if !task.is_finished() => "running",
            _ if self.progress.lock().is_whole => "whole",
            _ => "partial",
        }
    }

    fn show(&self) -> Shown {
        let (state, progress) = (self.state(), self.progress.lock());
        let mut causes = progress.groups.sorted();
        for text in causes.iter_mut().filter_map(|cause| cause.description.as_mut()) {
            *text = cut(text, MAX_DESCRIPTION_CHARS);
        }
        Shown {
            state,
            causes,
            looked_at: progress.looked_at,
            left_out: progress.groups.left_out,
            started_at: to_unix_millis(self.started_at),
            fault: progress.fault.clone(),
        }
    }
}

impl Drop for Scan {
    fn drop(&mut self) {
        self.stop();
    }
}

async fn read(
    mut peek: Peek,
    path: &str,
    bound: usize,
    progress: &Mutex<Progress>,
) -> Result<(), Error> {
    while let Some(page) = peek.next(usize::MAX).await? {
        let mut progress = progress.lock();
        // A scan that was stopped may add its last page after the next one has started.
        let next = progress.next;
        let is_new = |number| number >= next || number == UNNUMBERED;
        for message in page.iter().filter(|message| is_new(message.sequence_number())) {
            progress.groups.add(path, message);
            progress.looked_at += 1;
            progress.next = next.max(message.sequence_number().saturating_add(1));
        }
        if progress.looked_at >= bound {
            return Ok(());
        }
    }
    progress.lock().is_whole = true;
    Ok(())
}
