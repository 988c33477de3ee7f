//! The log of the whole test binary. Tests tell their lines apart by the `namespace` field.

use std::io;
use std::sync::Once;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

/// Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(120);

static LINES: Mutex<Vec<String>> = Mutex::new(Vec::new());
static LOGGED: Condvar = Condvar::new();

struct Capture;

impl io::Write for Capture {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        LINES.lock().push(String::from_utf8_lossy(line).into_owned());
        LOGGED.notify_all();
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub struct Log(String);

impl Log {
    pub fn of(namespace: &str) -> Self {
        static INSTALL: Once = Once::new();
        INSTALL.call_once(|| {
            tracing_subscriber::fmt()
                .with_max_level(tracing::Level::DEBUG)
                .with_ansi(false)
                .with_writer(|| Capture)
                .init();
        });
        Self(format!("namespace={namespace:?}"))
    }

    /// The values that a numeric field has had so far.
    pub fn values(&self, field: &str) -> Vec<u64> {
        let value = |word: &str| word.strip_prefix(field)?.strip_prefix('=')?.parse().ok();
        let lines = LINES.lock();
        let ours = lines.iter().filter(|line| line.contains(&self.0));
        ours.filter_map(|line| line.split_whitespace().find_map(value)).collect()
    }

    pub fn wait_for(&self, text: &str) {
        let missing = |lines: &mut Vec<String>| {
            !lines.iter().any(|line| line.contains(&self.0) && line.contains(text))
        };
        let waited = LOGGED.wait_while_for(&mut LINES.lock(), missing, PATIENCE);
        assert!(!waited.timed_out(), "never logged: {text}");
    }
}
