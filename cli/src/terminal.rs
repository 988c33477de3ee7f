//! What the command tells a person, on standard error, and what it asks.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::sync::LazyLock;

use clap::Args;
use indicatif::MultiProgress;
use servicebus_message::redacted;
use servicebus_operations::line::reorders_text;

/// Draws only where standard error is a terminal.
pub static SCREEN: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Writes one line, whatever `text` holds, and no key. A closed standard error is no reason to stop working.
pub fn say(text: impl Display) {
    let line = format!("servicebus: {}\n", escaped(&redacted(&text.to_string())));
    let _ = SCREEN.suspend(|| io::stderr().write_all(line.as_bytes()));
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

/// The one rule for questions: a command asks before it deletes anything, or changes a setting
/// that can lose messages.
#[derive(Args)]
pub struct Consent {
    /// Don't ask first. Without a terminal to ask on, this is required
    #[arg(long, short)]
    yes: bool,
}

impl Consent {
    /// Fails if there will be nobody to ask, so that a script hears it before any long work.
    pub fn check(&self) -> Result<(), String> {
        match self.yes || io::stdin().is_terminal() && io::stderr().is_terminal() {
            true => Ok(()),
            false => Err("there is no terminal to ask on before deleting: add --yes".into()),
        }
    }

    /// Fails unless the answer is yes.
    pub async fn ask(&self, question: &str) -> Result<(), String> {
        self.check()?;
        if self.yes {
            return Ok(());
        }
        let prompt = format!("servicebus: {}? [y/N] ", escaped(question));
        let answer = tokio::task::spawn_blocking(move || {
            io::stderr().write_all(prompt.as_bytes()).ok()?;
            io::stdin().lines().next()?.ok()
        });
        match answer.await.ok().flatten().unwrap_or_default().trim().to_lowercase().as_str() {
            "y" | "yes" => Ok(()),
            _ => Err("nothing was changed".into()),
        }
    }
}
