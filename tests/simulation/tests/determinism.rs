//! One seed gives one history, or a failure could not be replayed.

use std::collections::HashSet;
use std::thread;

use dlock_simulation::{Plan, Topology, Trial};
use strum::VariantArray;

fn history(seed: u64) -> String {
    let trial = Trial::run(&Plan::new(seed));
    assert!(trial.logs.iter().flat_map(|log| &log.records).any(|it| it.is_acquisition()));
    format!("{trial:?}")
}

/// The first on each topology.
fn seeds() -> impl Iterator<Item = u64> {
    Topology::VARIANTS
        .iter()
        .filter_map(|&topology| (0..).find(|&seed| Plan::new(seed).deployment.topology == topology))
}

#[test]
fn each_seed_has_a_history_of_its_own_on_any_thread() {
    let mut histories = HashSet::new();
    for seed in seeds() {
        // A new thread has other hash keys, and other state in its thread-local generators.
        let (here, there) = (history(seed), thread::spawn(move || history(seed)).join().unwrap());
        // Not `assert_eq!`, which would print megabytes.
        assert!(here == there, "seed {seed} gave two histories");
        assert!(histories.insert(here), "seed {seed} gave another seed's history");
    }
}
