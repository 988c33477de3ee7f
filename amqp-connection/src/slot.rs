//! Something that is opened on first use, shared, and opened again once it has died.

use std::sync::Arc;

use parking_lot::Mutex;
use servicebus_message::{Error, ErrorKind};
use tokio::sync::watch;

/// Something that can stop being of use.
pub trait Live: Send + Sync + 'static {
    /// Whether it can still be used.
    fn is_live(&self) -> bool;
}

type Attempt<T> = watch::Receiver<Option<Result<Arc<T>, Error>>>;

/// Holds a connection, a link or a token.
///
/// Nothing ever tells a slot that its value has failed: it asks the value. So the late failure of an
/// old value can't touch its replacement.
pub struct Slot<T>(Mutex<Option<Attempt<T>>>);

impl<T> Default for Slot<T> {
    fn default() -> Self {
        Self(Mutex::new(None))
    }
}

impl<T: Live> Slot<T> {
    /// The live value, or else the result of one attempt that all concurrent callers share.
    ///
    /// The attempt runs in a task of its own, so one caller that gives up does not fail the others.
    /// The task ends early if the slot is dropped or emptied and nobody waits.
    pub async fn get<F>(&self, open: impl FnOnce() -> F) -> Result<Arc<T>, Error>
    where
        F: Future<Output = Result<T, Error>> + Send + 'static,
    {
        let mut attempt = {
            let mut current = self.0.lock();
            if let Some(value) = current.as_ref().and_then(live_value) {
                return Ok(value);
            }
            current.take_if(|attempt| is_spent(attempt));
            current.get_or_insert_with(|| start(open())).clone()
        };
        let result = attempt.wait_for(Option::is_some).await;
        result.ok().and_then(|result| result.clone()).unwrap_or_else(|| {
            Err(Error::new(ErrorKind::Connection, "the attempt to connect was cut short"))
        })
    }

    /// The value, if there is a live one.
    pub fn current(&self) -> Option<Arc<T>> {
        self.0.lock().as_ref().and_then(live_value)
    }

    /// Empties the slot, unless `value` has been replaced already.
    pub fn discard(&self, value: &Arc<T>) {
        let holds_it = |held: Arc<T>| Arc::ptr_eq(&held, value);
        self.0.lock().take_if(|attempt| live_value(attempt).is_some_and(holds_it));
    }

    /// Empties the slot, and gives the value if there was a live one.
    pub fn take(&self) -> Option<Arc<T>> {
        self.0.lock().take().as_ref().and_then(live_value)
    }
}

fn live_value<T: Live>(attempt: &Attempt<T>) -> Option<Arc<T>> {
    let result = attempt.borrow();
    result.as_ref()?.as_ref().ok().filter(|value| value.is_live()).cloned()
}

fn is_spent<T: Live>(attempt: &Attempt<T>) -> bool {
    let task_is_gone = attempt.has_changed().is_err();
    match &*attempt.borrow() {
        Some(result) => !result.as_ref().is_ok_and(|value| value.is_live()),
        None => task_is_gone,
    }
}

fn start<T: Live>(open: impl Future<Output = Result<T, Error>> + Send + 'static) -> Attempt<T> {
    let (report, attempt) = watch::channel(None);
    tokio::spawn(async move {
        tokio::select! {
            result = open => drop(report.send(Some(result.map(Arc::new)))),
            () = report.closed() => {}
        }
    });
    attempt
}
