//! The whole stack in virtual time, on default timeouts. One seed picks the options, the network
//! and the faults, and fixes everything that happens.
//!
//! `SEEDS=0..20000` picks other seeds for `seeds_pass`, and `SEEDS=17` prints the history of one.
//!
//! To cover more, add a named choice in `plan`, apply it in `seat`, `handler` or `world`, and list a
//! check in `checks`. A new kind of fault goes in `episode`. Another workload needs only `dice`,
//! `stage` and `episode`.

mod checks;
mod dice;
mod episode;
mod handler;
mod journal;
mod plan;
mod seat;
mod stage;
mod world;

use std::sync::Arc;

use crate::journal::seconds;
use crate::plan::Plan;
use crate::world::simulate;

const USUAL_SEEDS: &str = "0..60";

/// Each of these has found a fault.
const KEPT_SEEDS: &[u64] = &[];

/// The plan, and all that happened in the order of time.
fn history_of(seed: u64) -> String {
    let plan = Arc::new(Plan::of(seed));
    let mut lines = simulate(seed, &plan, true).history.unwrap_or_default();
    lines.sort_by_key(|(time, _)| *time);
    let lines = lines.iter().map(|(time, line)| format!("{:9.3} {line}\n", seconds(*time)));
    format!("{plan:?}\n{}", String::from_iter(lines))
}

fn assert_pass(seeds: impl IntoIterator<Item = u64>) {
    let (mut failed, mut count, mut runs) = (Vec::new(), 0, 0);
    for seed in seeds {
        let plan = Arc::new(Plan::of(seed));
        let journal = simulate(seed, &plan, false);
        let failures = checks::judge(&plan, &journal);
        failures.iter().for_each(|failure| println!("seed {seed}: {failure}"));
        failed.extend((!failures.is_empty()).then_some(seed));
        count += 1;
        runs += journal.lanes.iter().map(|lane| lane.runs.len()).sum::<usize>();
        if count % 1000 == 0 {
            println!("{count} seeds so far");
        }
    }
    println!("{count} seeds, {runs} handler runs, {} failed", failed.len());
    if let Some(first) = failed.first() {
        panic!(
            "the history of seed {first}:\n{}\nthese seeds failed: {failed:?}",
            history_of(*first)
        );
    }
}

#[test]
fn seeds_pass() {
    let seeds = std::env::var("SEEDS").unwrap_or_else(|_| USUAL_SEEDS.to_owned());
    let seed = |text: &str| text.trim().parse().expect("SEEDS has to be like `17` or `0..200`");
    match seeds.split_once("..") {
        Some((first, end)) => assert_pass(seed(first)..seed(end)),
        None => {
            assert_pass([seed(&seeds)]);
            println!("{}", history_of(seed(&seeds)));
        }
    }
}

#[test]
fn seeds_that_once_found_a_fault_pass() {
    assert_pass(KEPT_SEEDS.iter().copied());
}

#[test]
fn a_seed_repeats_its_history() {
    for seed in 0..6 {
        let (first, second) = (history_of(seed), history_of(seed));
        let difference = first.lines().zip(second.lines()).find(|(first, second)| first != second);
        assert_eq!((difference, first.len()), (None, second.len()), "seed {seed}");
    }
}
