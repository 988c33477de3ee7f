//! Something that is opened on first use, shared, and opened again once it has died.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use servicebus_message::{Error, ErrorKind};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

/// Something that can stop being of use.
pub(crate) trait Live: Send + Sync + 'static {
    fn is_live(&self) -> bool;
}

/// Holds a connection, a link or a token.
///
/// Nothing ever tells a slot that its value has failed: it asks the value. So the late failure of an
/// old value can't touch its replacement.
pub(crate) struct Slot<T>(Mutex<Option<Arc<Attempt<T>>>>);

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
    pub(crate) async fn get<F>(&self, open: impl FnOnce() -> F) -> Result<Arc<T>, Error>
    where
        F: Future<Output = Result<T, Error>> + Send + 'static,
    {
        let attempt = {
            let mut current = self.0.lock();
            // Read first, or an attempt that succeeds in between would count as spent.
            let is_over = current.as_ref().is_some_and(|attempt| attempt.over.is_cancelled());
            if let Some(value) = current.as_ref().and_then(|attempt| attempt.live_value()) {
                return Ok(value);
            }
            current.take_if(|_| is_over);
            current.get_or_insert_with(|| Attempt::start(open())).clone()
        };
        attempt.over.cancelled().await;
        attempt.result.get().cloned().unwrap_or_else(|| {
            Err(Error::new(ErrorKind::Connection, "the attempt to connect was cut short"))
        })
    }

    /// The value, if there is a live one.
    pub(crate) fn current(&self) -> Option<Arc<T>> {
        self.0.lock().as_ref()?.live_value()
    }

    /// Empties the slot, unless `value` has been replaced already.
    pub(crate) fn discard(&self, value: &Arc<T>) {
        let holds_it = |held: Arc<T>| Arc::ptr_eq(&held, value);
        self.0.lock().take_if(|attempt| attempt.live_value().is_some_and(holds_it));
    }

    /// Empties the slot, and gives the value if there was a live one.
    pub(crate) fn take(&self) -> Option<Arc<T>> {
        self.0.lock().take()?.live_value()
    }
}

struct Attempt<T> {
    result: Arc<OnceLock<Result<Arc<T>, Error>>>,
    over: CancellationToken,
    _task: AbortOnDropHandle<()>,
}

impl<T: Live> Attempt<T> {
    fn start(open: impl Future<Output = Result<T, Error>> + Send + 'static) -> Arc<Self> {
        let (result, over) = (Arc::new(OnceLock::new()), CancellationToken::new());
        let (report, however_it_ends) = (result.clone(), over.clone().drop_guard());
        let task = tokio::spawn(async move {
            let _ = report.set(open.await.map(Arc::new));
            drop(however_it_ends);
        });
        Arc::new(Self { result, over, _task: AbortOnDropHandle::new(task) })
    }

    fn live_value(&self) -> Option<Arc<T>> {
        self.result.get()?.as_ref().ok().filter(|value| value.is_live()).cloned()
    }
}
