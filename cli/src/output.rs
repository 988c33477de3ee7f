//! Messages on standard output: a table for a person, or lines of JSON for a program.

use std::io::{self, BufWriter, IsTerminal, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use clap::{Args, ValueEnum};
use jiff::Timestamp;
use servicebus_message::{MessageState, names};
use servicebus_operations::line;
use servicebus_operations::peek::due_time;
use servicebus_processor::{Body, ReceivedMessage};

use crate::report;
use crate::table::{Cell, Layout};

const SHORT_CHARS: usize = 60;
/// What a pipe holds on Linux.
const WRITE_SIZE: usize = 64 * 1024;

#[derive(Args)]
pub struct OutputArgs {
    /// How to print [default: table on a terminal, else json]
    #[arg(long, value_enum)]
    format: Option<Format>,
}

impl OutputArgs {
    pub fn format(&self) -> Format {
        let usual = if io::stdout().is_terminal() { Format::Table } else { Format::Json };
        self.format.unwrap_or(usual)
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Format {
    /// Columns to read
    Table,
    /// Lines of JSON. `send` reads those of messages
    Json,
}

/// What a table shows, beyond the columns that it always has.
#[derive(Clone, Copy)]
pub struct Columns {
    pub reason: bool,
    /// The whole body and the properties, for a message that is about to be removed.
    pub everything: bool,
}

#[derive(Clone)]
pub struct Output {
    format: Format,
    columns: Columns,
    has_heading: Arc<AtomicBool>,
}

impl Output {
    pub fn new(args: &OutputArgs, columns: Columns) -> Self {
        Self { format: args.format(), columns, has_heading: Arc::default() }
    }

    /// Prints messages that are not being taken, and tells whether anyone still reads.
    pub async fn print_to_reader(&self, messages: Vec<ReceivedMessage>) -> Result<bool, String> {
        let output = self.clone();
        let writing = tokio::task::spawn_blocking(move || {
            write_all(messages.iter().map(|it| output.text(it)))
        });
        report::is_read(writing.await.unwrap_or_else(|error| Err(error.into())))
    }

    /// What is printed for `message`, with its line break.
    pub fn text(&self, message: &ReceivedMessage) -> String {
        match self.format {
            Format::Json => line::line(message) + "\n",
            Format::Table => self.row(message),
        }
    }

    fn row(&self, message: &ReceivedMessage) -> String {
        let enqueued = message.enqueued_time().and_then(|time| Timestamp::try_from(time).ok());
        let body = body_text(message.body());
        let body = if self.columns.everything { body } else { shortened(&body) };
        // Rows are printed as they come, so the widths are those that most messages need.
        let columns = [
            Some((8, Cell::number("SEQUENCE", Some(message.sequence_number())))),
            Some((20, Cell::text("ENQUEUED", enqueued.map(|time| format!("{time:.0}"))))),
            Some((5, Cell::number("TRIES", Some(message.delivery_count())))),
            Some((36, Cell::text("MESSAGE ID", message.message_id()))),
            self.columns.reason.then(|| (24, Cell::text("REASON", message.dead_letter_reason()))),
            Some((20, Cell::text("BODY", Some(body)))),
        ];
        let (widths, cells): (Vec<_>, Vec<_>) = columns.into_iter().flatten().unzip();
        let layout = Layout::new(widths);
        let is_first = !self.has_heading.swap(true, Ordering::Relaxed);
        let mut text = if is_first { layout.heading(&cells) } else { String::new() };
        text += &layout.row(&cells);

        let properties = line::properties_json(message.properties());
        let (state, attempt) = (state(message), message.property(names::RETRY_ATTEMPT));
        let attempt = attempt.map(ToString::to_string);
        let original_id =
            message.original_message_id().filter(|&id| Some(id) != message.message_id());
        let notes = [
            ("state", state.as_deref()),
            ("attempt", attempt.as_deref()),
            ("original id", original_id),
            ("session", message.session_id()),
            ("subject", message.subject()),
            ("description", message.dead_letter_description()),
            ("properties", properties.as_deref().filter(|_| self.columns.everything)),
        ];
        text.extend(notes.into_iter().filter_map(|(name, note)| Some(layout.note(name, note?))));
        text
    }
}

/// Blocks until the operating system has every line.
pub fn write_all(mut lines: impl Iterator<Item = String>) -> io::Result<()> {
    let mut out = BufWriter::with_capacity(WRITE_SIZE, io::stdout().lock());
    lines.try_for_each(|line| out.write_all(line.as_bytes()))?;
    out.flush()
}

/// Nothing for a message that is simply active.
fn state(message: &ReceivedMessage) -> Option<String> {
    match due_time(message).and_then(|time| Timestamp::try_from(time).ok()) {
        Some(time) => Some(format!("scheduled for {time:.0}")),
        None => (message.state() == MessageState::Deferred).then(|| "deferred".to_owned()),
    }
}

pub fn shortened(text: &str) -> String {
    match text.char_indices().nth(SHORT_CHARS) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.to_owned(),
    }
}

fn body_text(body: &Body) -> String {
    match (body.text(), body) {
        (Ok(text), _) => text.to_owned(),
        (Err(_), Body::Data(_)) => format!("base64 {}", line::body_json(body)),
        (Err(_), _) => line::body_json(body),
    }
}
