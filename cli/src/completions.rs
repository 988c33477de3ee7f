//! `servicebus completions`.

use clap::{Args, CommandFactory};
use clap_complete::Shell;
use servicebus_processor::BoxError;

use crate::{Command, report};

#[derive(Args)]
#[command(after_help = "\
Example:
  source <(servicebus completions bash)")]
pub struct Completions {
    /// The shell to write them for
    shell: Shell,
}

impl Completions {
    pub async fn execute(self) -> Result<(), BoxError> {
        // Given standard output itself, the generator would panic on a closed pipe.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Command::command(), "servicebus", &mut script);
        report::print(String::from_utf8(script)?).await?;
        Ok(())
    }
}
