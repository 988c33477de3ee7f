//! The one source of wall time and of ids, which a test can tie to its runtime.
//!
//! A runtime that has a [`VirtualClock`] reads the time from tokio's clock, so that pausing and
//! advancing it moves tokens, locks and schedules too. Every other runtime and thread in the process
//! goes on reading the system's.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use parking_lot::RwLock;
use tokio::runtime::{self, Handle};
use tokio::time::Instant;
use uuid::Uuid;

use crate::Error;
use crate::time::{MAX_UNIX_MILLIS, from_unix_millis};

static EPOCHS: RwLock<Vec<(runtime::Id, Weak<Epoch>)>> = RwLock::new(Vec::new());
/// Lets a process that has no virtual clock skip the lock.
static VIRTUAL_CLOCKS: AtomicUsize = AtomicUsize::new(0);

/// A lock token, and as text a session id, that no broker grants. Renewing it is refused, and the
/// refusal [states the broker's time](stated_in).
pub const PROBE: Uuid = uuid::uuid!("c10cc10c-0000-4000-8000-000000000000");

/// The wall time.
pub fn now() -> SystemTime {
    current_epoch().map_or_else(SystemTime::now, |epoch| epoch.now())
}

/// The wall time once `delay` has passed, or the last that Service Bus can state.
pub fn after(delay: Duration) -> SystemTime {
    let latest = from_unix_millis(MAX_UNIX_MILLIS);
    now().checked_add(delay).map_or(latest, |time| time.min(latest))
}

/// A random UUID, seeded by the operating system unless the runtime is [simulated](VirtualClock::simulate).
pub fn new_uuid() -> Uuid {
    if current_epoch().is_some_and(|epoch| epoch.seeded) {
        uuid::Builder::from_random_bytes(fastrand::u128(..).to_le_bytes()).into_uuid()
    } else {
        Uuid::new_v4()
    }
}

/// A random id for a message that has none: 32 hexadecimal digits.
pub fn new_message_id() -> String {
    new_uuid().simple().encode_lower(&mut Uuid::encode_buffer()).to_owned()
}

/// The second in which the broker made a refusal, by its own clock.
///
/// Service Bus ends each refusal with `Timestamp:2026-03-01T12:00:00`. No other answer gives its
/// time: a lock's end is its time plus a lock duration that the wire does not state.
pub fn stated_in(refusal: &Error) -> Option<Range<SystemTime>> {
    let text = refusal.to_string();
    let (_, stamp) = text.rsplit_once("Timestamp:")?;
    let time = humantime::parse_rfc3339_weak(stamp.get(.."2026-03-01T12:00:00".len())?).ok()?;
    Some(time..time + Duration::from_secs(1))
}

/// Makes wall time on one runtime follow tokio's clock, until the last clone is dropped.
#[derive(Clone, Debug)]
pub struct VirtualClock(Arc<Epoch>);

impl VirtualClock {
    /// The clock of `runtime`. If it has none yet, one starts at the system's time.
    pub fn of(runtime: &Handle) -> Self {
        Self::join_or_start(runtime, SystemTime::now(), false)
    }

    /// Starts the runtime's clock at `start`, and draws its ids from `fastrand`'s thread-local
    /// generator, so that a run can be repeated. A runtime that has a clock keeps it.
    pub fn simulate(runtime: &Handle, start: SystemTime) -> Self {
        Self::join_or_start(runtime, start, true)
    }

    /// The time on this clock, from any thread.
    pub fn now(&self) -> SystemTime {
        let _entered = self.0.runtime.enter();
        self.0.now()
    }

    fn join_or_start(runtime: &Handle, wall: SystemTime, seeded: bool) -> Self {
        let mut epochs = EPOCHS.write();
        epochs.retain(|(_, epoch)| epoch.strong_count() > 0);
        Self(find(&epochs, runtime).unwrap_or_else(|| {
            let _entered = runtime.enter();
            let instant = Instant::now();
            let epoch = Arc::new(Epoch { runtime: runtime.clone(), instant, wall, seeded });
            epochs.push((runtime.id(), Arc::downgrade(&epoch)));
            VIRTUAL_CLOCKS.fetch_add(1, Ordering::Relaxed);
            epoch
        }))
    }
}

/// One moment on both clocks.
#[derive(Debug)]
struct Epoch {
    runtime: Handle,
    instant: Instant,
    wall: SystemTime,
    seeded: bool,
}

impl Epoch {
    fn now(&self) -> SystemTime {
        self.wall + self.instant.elapsed()
    }
}

impl Drop for Epoch {
    fn drop(&mut self) {
        VIRTUAL_CLOCKS.fetch_sub(1, Ordering::Relaxed);
    }
}

fn current_epoch() -> Option<Arc<Epoch>> {
    if VIRTUAL_CLOCKS.load(Ordering::Relaxed) == 0 {
        return None;
    }
    find(&EPOCHS.read(), &Handle::try_current().ok()?)
}

fn find(epochs: &[(runtime::Id, Weak<Epoch>)], runtime: &Handle) -> Option<Arc<Epoch>> {
    epochs.iter().filter(|(id, _)| *id == runtime.id()).find_map(|(_, epoch)| epoch.upgrade())
}
