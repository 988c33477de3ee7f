//! What the command tells a person, on standard error.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use servicebus_cli::line::reorders_text;

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);
const ERASE_LINE: &str = "\r\x1b[K";

static PROGRESS_IS_SHOWN: AtomicBool = AtomicBool::new(false);

/// Writes one line, whatever `text` holds. A closed standard error is no reason to stop working.
pub fn say(text: impl Display) {
    erase_progress();
    let line = format!("servicebus: {}\n", escaped(&text.to_string()));
    let _ = io::stderr().write_all(line.as_bytes());
}

/// Text from a message or a broker, which can neither break the line nor command the terminal.
pub fn escaped(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for symbol in text.chars() {
        if symbol.is_control() || reorders_text(symbol) {
            shown.extend(symbol.escape_default());
        } else {
            shown.push(symbol);
        }
    }
    shown
}

/// "1 message" or "2 messages".
pub fn messages(count: usize) -> String {
    format!("{count} message{}", if count == 1 { "" } else { "s" })
}

/// A line that is redrawn as work goes on, if standard error is a terminal.
pub struct Progress {
    next_draw: Option<Instant>,
}

impl Progress {
    pub fn new() -> Self {
        let next_draw = io::stderr().is_terminal().then(Instant::now);
        Self { next_draw }
    }

    pub fn show(&mut self, text: impl Display) {
        let now = Instant::now();
        if self.next_draw.is_some_and(|due| due <= now) {
            self.next_draw = Some(now + PROGRESS_INTERVAL);
            PROGRESS_IS_SHOWN.store(true, Ordering::Relaxed);
            let _ = io::stderr().write_all(format!("{ERASE_LINE}{text}...").as_bytes());
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        erase_progress();
    }
}

fn erase_progress() {
    if PROGRESS_IS_SHOWN.swap(false, Ordering::Relaxed) {
        let _ = io::stderr().write_all(ERASE_LINE.as_bytes());
    }
}
