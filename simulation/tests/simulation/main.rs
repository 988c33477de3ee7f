//! The whole stack in virtual time, on default timeouts. One seed picks the options, the network
//! and the faults, and fixes everything that happens.
//!
//! `SEEDS=0..20000` picks other seeds for `seeds_pass`, and `SEEDS=17` prints the history of one.
//!
//! Every fifth seed runs the `relay` of atomic handlers, and the others the `world` of a `plan`. To
//! cover more, add a named choice in `plan` or `behaviour`, apply it in `seat`, `handler` or `world`,
//! and list a check in `checks`. A new kind of fault goes in `episode`.

mod behaviour;
mod checks;
mod dependency;
mod dice;
mod episode;
mod handler;
mod journal;
mod plan;
mod relay;
mod seat;
mod stage;
mod store;
mod world;

use std::sync::Arc;

use crate::journal::seconds;
use crate::plan::Plan;
use crate::relay::RelayPlan;

const USUAL_SEEDS: &str = "0..40";

/// Each of these has found a fault.
const KEPT_SEEDS: &[&[u64]] = &[
    // An outage was forgotten once its messages had gone to another instance.
    &[8050],
    // A link was replaced for a late drain, while a large message was on its way.
    &[11382],
    // Calls that had lost their locks did not count towards an outage.
    &[15952],
    // Every handler called a throttling dependency as soon as its pause was over.
    &[17696],
    // One failure sent a named session behind all others, where it expired.
    &[16991],
    // Credit was lost on a link that still answered its probes.
    &[167, 220, 789, 1622, 2952],
    // A broker that said "no session is free" at once was asked 160 times a second.
    &[620],
    // A session's batch went on past a completion that had failed.
    &[2445, 3380],
    // A deleted message that was partly here when its link ended vanished unreported.
    &[
        808, 1115, 3357, 10960, 11420, 11708, 12050, 12131, 12472, 12853, 14577, 16285, 17362,
        17437, 19353,
    ],
    // Settlements by token dialled a broker that was down 34 times a second.
    &[7018],
    // Healthy messages died of an outage, of a batch's bad message, and of being throttled.
    &[160, 113, 52],
    // A failed attempt left its state, and a lost session's handler ran on.
    &[81, 70],
    // The completions of a session's batch overtook each other.
    &[105, 153],
    // A completion by hand stored the state that a later message of its batch had set.
    &[237],
    // A success that overlapped a step's failing call did not begin the step's hour again.
    &[292],
    // Instances that took turns on a bad step each waited out an hour for it.
    &[55],
    // A handler that hung after losing its lock kept its slot for ever.
    &[6820],
    // A probe that waited for a tower service was handed back and fetched without end.
    &[4628, 5958],
    // A session expired behind a step that waited, or during a pause.
    &[2570, 3916],
];

struct Verdict {
    /// A line for each check that fails.
    failures: Vec<String>,
    /// The plan, and all that happened in the order of time, if that was asked for.
    history: String,
}

/// Half of all seeds have no option but the concurrency. The relay's are among the others.
fn has_options(seed: u64) -> bool {
    matches!(seed % 10, 1 | 4 | 6 | 8 | 9)
}

fn run(seed: u64, with_history: bool) -> Verdict {
    let (plan, journal, failures) = if seed % 5 == 4 {
        let plan = RelayPlan::of(seed, true);
        let (journal, failures) = plan.simulate(with_history);
        (format!("{plan:?}"), journal, failures)
    } else {
        let plan = Arc::new(Plan::of(seed, has_options(seed)));
        let journal = world::simulate(seed, &plan, with_history);
        let failures = checks::judge(&plan, &journal);
        (format!("{plan:?}"), journal, failures)
    };
    let mut lines = journal.history.unwrap_or_default();
    lines.sort_by_key(|(time, _)| *time);
    let lines = lines.iter().map(|(time, line)| format!("{:9.3} {line}\n", seconds(*time)));
    Verdict { failures, history: format!("{plan}\n{}", String::from_iter(lines)) }
}

fn assert_pass(seeds: impl IntoIterator<Item = u64>) {
    let (mut failed, mut count) = (Vec::new(), 0);
    for seed in seeds {
        let failures = run(seed, false).failures;
        failures.iter().for_each(|failure| println!("seed {seed}: {failure}"));
        failed.extend((!failures.is_empty()).then_some(seed));
        count += 1;
        if count % 1000 == 0 {
            println!("{count} seeds so far");
        }
    }
    println!("{count} seeds, {} failed", failed.len());
    if let Some(&first) = failed.first() {
        let history = run(first, true).history;
        panic!("the history of seed {first}:\n{history}\nthese seeds failed: {failed:?}");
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
            println!("{}", run(seed(&seeds), true).history);
        }
    }
}

#[test]
fn seeds_that_once_found_a_fault_pass() {
    assert_pass(KEPT_SEEDS.concat());
}

#[test]
fn a_seed_repeats_its_history() {
    for seed in 0..5 {
        let (first, second) = (run(seed, true).history, run(seed, true).history);
        let difference = first.lines().zip(second.lines()).find(|(first, second)| first != second);
        assert_eq!((difference, first.len()), (None, second.len()), "seed {seed}");
    }
}

#[test]
fn a_store_without_its_inbox_is_found() {
    let plans = (0..200).map(|seed| (seed, Plan { has_inbox: false, ..Plan::of(seed, true) }));
    let plans = plans.filter(|(_, plan)| plan.lanes.iter().any(|lane| lane.has_store));
    let mut failures = plans.flat_map(|(seed, plan)| {
        let plan = Arc::new(plan);
        checks::judge(&plan, &world::simulate(seed, &plan, false))
    });
    assert!(failures.any(|failure| failure.contains("was booked 2 times")));
}

#[test]
fn a_store_that_gives_no_pending_state_is_found() {
    let loses_state = |seed, has_states| {
        let plan = Arc::new(Plan { has_states, ..Plan::of(seed, true) });
        let keeps_state = plan.lanes.iter().any(|lane| lane.has_store && lane.handler.keeps_state);
        let failures = || checks::judge(&plan, &world::simulate(seed, &plan, false));
        keeps_state && failures().iter().any(|failure| failure.contains("would find"))
    };
    let seed = (0..500).find(|seed| loses_state(*seed, false));
    assert!(!loses_state(seed.expect("no seed lost a state"), true));
}

#[test]
fn a_relay_that_is_not_atomic_is_found() {
    let failures = (0..30).flat_map(|seed| RelayPlan::of(seed, false).simulate(false).1);
    assert!(failures.into_iter().any(|failure| failure.ends_with("was sent 2 times")));
}
