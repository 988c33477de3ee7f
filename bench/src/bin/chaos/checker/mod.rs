//! Judges a run by its logs alone.

mod history;
mod messages;
mod workers;

use std::collections::BTreeSet;
use std::path::Path;

use servicebus_processor::BoxError;

use self::history::History;

const EXAMPLES_SHOWN: usize = 5;

/// What one check measured, and each thing that it found wrong.
pub struct Finding {
    pub figures: String,
    pub faults: Vec<String>,
}

impl Finding {
    /// Prints it, and tells whether the check passed.
    pub fn print(&self, claim: &str) -> bool {
        match self.faults.len() {
            0 => println!("ok      {claim}: {}", self.figures),
            count => println!("FAILED  {claim}: {count} found; {}", self.figures),
        }
        for fault in self.faults.iter().take(EXAMPLES_SHOWN) {
            println!("          {fault}");
        }
        self.faults.is_empty()
    }
}

pub fn check(logs: &Path) -> Result<bool, BoxError> {
    let history = History::read(logs)?;
    let hits: Vec<_> = history.calms.iter().flat_map(|calm| &calm.hit).collect();
    println!(
        "{} messages in {} s; {} faults of {} kinds hit in {} rounds",
        history.stories.len(),
        history.length / 1_000_000,
        hits.len(),
        BTreeSet::from_iter(&hits).len(),
        history.calms.len(),
    );
    let verdicts = [
        messages::none_lost(&history).print("nothing is lost"),
        messages::none_repeated(&history).print("nothing is repeated"),
        messages::sessions_in_order(&history).print("sessions keep their order"),
        workers::concurrency_returns(&history).print("full concurrency returns"),
        workers::memory_is_flat(&history).print("memory stays flat"),
        workers::exits_are_clean(&history).print("SIGTERM drains"),
    ];
    Ok(!verdicts.contains(&false))
}

pub fn median<T: Ord + Copy + Default>(values: impl IntoIterator<Item = T>) -> T {
    let mut values = Vec::from_iter(values);
    values.sort_unstable();
    values.get(values.len() / 2).copied().unwrap_or_default()
}
