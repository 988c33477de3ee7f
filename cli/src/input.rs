//! Messages from the lines of standard input, read ahead of their sending, and bodies from files.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;
use std::thread;

use futures::executor::block_on;
use servicebus_operations::line::{self, Lines, Parsed};
use servicebus_processor::Message;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use crate::terminal::say;

pub const LINES_AHEAD: usize = 500;
/// A line that is longer than this waits until it is the only one.
const BYTES_AHEAD: usize = 8 << 20;
/// Beyond so many different names, remembering which were mentioned would take memory without end.
const MAX_NAMES: usize = 10_000;
const MAX_BODY_MIB: u64 = 100;

pub struct Line {
    pub number: u64,
    pub message: Result<Parsed, String>,
    /// Its part of what may be read ahead, to be kept until the message is sent.
    pub permit: OwnedSemaphorePermit,
}

/// Each line, up to and including the first bad one. A `raw` line is a body.
pub fn read(raw: bool) -> mpsc::Receiver<Line> {
    let (lines, input) = mpsc::channel(LINES_AHEAD);
    // Not one of the runtime's threads: a read can't be cancelled, and must not delay the exit.
    thread::spawn(move || {
        let (room, mut mentioned) = (Arc::new(Semaphore::new(BYTES_AHEAD)), HashSet::new());
        for (number, text) in Lines::new(io::stdin().lock()) {
            let size = text.as_ref().map_or(0, String::len).min(BYTES_AHEAD) as u32;
            let Ok(permit) = block_on(room.clone().acquire_many_owned(size)) else {
                break;
            };
            let message = text.and_then(|text| match raw {
                true => {
                    Ok(Parsed { message: Message::new(text), saved_as: None, unknown: Vec::new() })
                }
                false => parse(number, &text, &mut mentioned),
            });
            let is_bad = message.is_err();
            if lines.blocking_send(Line { number, message, permit }).is_err() || is_bad {
                break;
            }
        }
    });
    input
}

fn parse(number: u64, text: &str, mentioned: &mut HashSet<String>) -> Result<Parsed, String> {
    let mut parsed = line::parse(text)?;
    for name in parsed.unknown.drain(..) {
        if mentioned.len() == MAX_NAMES {
            mentioned.clear();
        }
        if mentioned.insert(name.clone()) {
            say(format!("line {number}: the unknown member {name} is left out"));
        }
    }
    Ok(parsed)
}

/// A file as a body, byte for byte.
pub fn read_body(path: &Path) -> Result<Vec<u8>, String> {
    let (mut body, limit) = (Vec::new(), MAX_BODY_MIB << 20);
    match File::open(path).and_then(|file| file.take(limit + 1).read_to_end(&mut body)) {
        Ok(size) if size as u64 <= limit => Ok(body),
        Ok(_) => Err(format!("{} is larger than {MAX_BODY_MIB} MiB", path.display())),
        Err(error) => Err(format!("cannot read {}: {error}", path.display())),
    }
}
