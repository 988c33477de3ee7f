//! What the command tells a person, on standard error, and what it asks.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::sync::LazyLock;
use std::time::Duration;

use clap::Args;
use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use servicebus_cli::line::reorders_text;

const SPINNER: &str = "{spinner} {msg}";
const BAR: &str = "{msg} {human_pos} of {human_len} {wide_bar} {eta} left";
const TICK: Duration = Duration::from_millis(200);

/// Draws only where standard error is a terminal.
static SCREEN: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Writes one line, whatever `text` holds. A closed standard error is no reason to stop working.
pub fn say(text: impl Display) {
    let line = format!("servicebus: {}\n", escaped(&text.to_string()));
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

/// "1 message" or "2 messages".
pub fn messages(count: usize) -> String {
    format!("{count} message{}", if count == 1 { "" } else { "s" })
}

/// A line that is redrawn as work goes on, and erased when this is dropped.
pub struct ProgressLine(Option<ProgressBar>);

impl ProgressLine {
    /// For work of unknown length. Nothing is drawn before [`show`](Self::show).
    pub fn new() -> Self {
        Self(None)
    }

    /// A bar that reads "`verb` 3 of `total`".
    pub fn bar(verb: &str, total: usize) -> Self {
        Self(Some(draw(ProgressBar::new(total as u64), BAR, verb.to_owned())))
    }

    pub fn advance(&self, count: usize) {
        self.0.iter().for_each(|bar| bar.inc(count as u64));
    }

    pub fn show(&mut self, text: impl Display) {
        let text = escaped(&text.to_string());
        match &self.0 {
            Some(spinner) => spinner.set_message(text),
            None => self.0 = Some(draw(ProgressBar::new_spinner(), SPINNER, text)),
        }
    }

    /// Makes way for lines on standard output, which may be the same terminal.
    pub fn erase(&mut self) {
        self.0 = None;
    }
}

fn draw(bar: ProgressBar, template: &str, text: String) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    let bar = SCREEN.add(bar).with_style(style).with_finish(ProgressFinish::AndClear);
    bar.set_message(text);
    if !bar.is_hidden() {
        bar.enable_steady_tick(TICK);
    }
    bar
}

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
