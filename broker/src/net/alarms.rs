//! Wakes tasks more exactly than tokio does.
//!
//! Tokio's timers round up to whole milliseconds, which would triple a round trip of one. A plain
//! thread, which ends with the broker, is right to a tenth of that.

use std::collections::BTreeMap;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use tokio::sync::Notify;

type Alarm = (Instant, Arc<Notify>);

#[derive(Default)]
pub(super) struct Alarms(OnceLock<mpsc::Sender<Alarm>>);

impl Alarms {
    /// Tells whether the alarm could be set.
    pub fn wake_at(&self, time: Instant, task: &Arc<Notify>) -> bool {
        let alarms = self.0.get_or_init(|| {
            let (sender, receiver) = mpsc::channel();
            let thread = std::thread::Builder::new().name("servicebus-latency".to_owned());
            if let Err(error) = thread.spawn(move || ring(receiver)) {
                tracing::warn!(%error, "the broker rounds latency up to whole milliseconds");
            }
            sender
        });
        alarms.send((time, task.clone())).is_ok()
    }
}

fn ring(requests: mpsc::Receiver<Alarm>) {
    let mut alarms: BTreeMap<Instant, Vec<Arc<Notify>>> = BTreeMap::new();
    loop {
        let now = Instant::now();
        while let Some(due) = alarms.first_entry().filter(|alarm| *alarm.key() <= now) {
            due.remove().iter().for_each(|task| task.notify_one());
        }
        let wait = alarms.keys().next().map_or(Duration::MAX, |&time| time - now);
        match requests.recv_timeout(wait) {
            Ok((time, task)) => alarms.entry(time).or_default().push(task),
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}
