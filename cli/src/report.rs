//! Results other than messages on standard output: a table for a person, or lines of JSON.

use std::io::{self, Write};
use std::time::SystemTime;

use jiff::Timestamp;
use serde::Serialize;
use servicebus_cli::line;

use crate::output::Format;
use crate::terminal::escaped;

/// Its JSON is what it serializes to.
pub trait Row: Serialize {
    /// The same columns for every row of one table.
    fn cells(&self) -> Vec<Cell>;
}

pub struct Cell {
    heading: &'static str,
    text: String,
    is_number: bool,
}

impl Cell {
    pub fn text(heading: &'static str, text: Option<impl AsRef<str>>) -> Self {
        let text = escaped(text.as_ref().map_or("-", AsRef::as_ref));
        Self { heading, text, is_number: false }
    }

    pub fn number(heading: &'static str, number: Option<impl ToString>) -> Self {
        Self { is_number: true, ..Self::text(heading, number.map(|number| number.to_string())) }
    }
}

/// RFC 3339, to the millisecond that brokers keep.
pub fn date(time: SystemTime) -> Option<String> {
    Timestamp::try_from(time).ok().map(|time| format!("{time:.3}"))
}

pub fn render(format: Format, rows: &[impl Row]) -> String {
    match format {
        Format::Json => rows.iter().map(|row| line::json(row) + "\n").collect(),
        Format::Table => table(&rows.iter().map(Row::cells).collect::<Vec<_>>()),
    }
}

fn table(rows: &[Vec<Cell>]) -> String {
    let Some(first) = rows.first() else {
        return String::new();
    };
    let heading = first.iter().map(|cell| Cell { text: cell.heading.to_owned(), ..*cell });
    let heading: Vec<_> = heading.collect();
    let all = || [&heading].into_iter().chain(rows);
    let width = |column: usize| all().map(|row| row[column].text.chars().count()).max();
    let widths: Vec<_> = (0..first.len()).filter_map(width).collect();
    let line = |row: &Vec<Cell>| {
        let cells = row.iter().zip(&widths).map(|(Cell { text, is_number, .. }, &width)| {
            let padding = " ".repeat(width - text.chars().count());
            if *is_number { padding + text } else { format!("{text}{padding}") }
        });
        cells.collect::<Vec<_>>().join("  ").trim_end().to_owned() + "\n"
    };
    all().map(line).collect()
}

/// Tells whether anyone still reads.
pub async fn print(text: String) -> Result<bool, String> {
    let writing = tokio::task::spawn_blocking(move || io::stdout().write_all(text.as_bytes()));
    is_read(writing.await.unwrap_or_else(|error| Err(error.into())))
}

/// `head` going away is no failure while nothing is taken.
pub fn is_read(written: io::Result<()>) -> Result<bool, String> {
    match written {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        Err(error) => Err(format!("cannot write to standard output: {error}")),
    }
}
