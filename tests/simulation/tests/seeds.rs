//! A fixed set of seeds. `cargo xtask simulate` searches further.

use dlock_simulation::{Kind, Plan, Topology, Trial, explain};

/// The first few seeds of each kind on this topology.
fn first_seeds_pass(topology: Topology) {
    // Sentinels and Cluster nodes talk to each other, which makes their seeds far slower.
    let storms = if matches!(topology, Topology::Sentinel | Topology::Cluster) { 4 } else { 8 };
    for (kind, count) in [(Kind::Storm, storms), (Kind::Mild, 1), (Kind::Maintenance, 1)] {
        let plans =
            (0..).map(Plan::new).filter(|it| it.kind == kind && it.deployment.topology == topology);
        let mut acquisitions = 0;
        for plan in plans.take(count) {
            let trial = Trial::run(&plan);
            if let Some(problem) = trial.problems.first() {
                panic!("{}", explain(&plan, problem.kind()).unwrap_or_default());
            }
            acquisitions += trial
                .logs
                .iter()
                .flat_map(|log| &log.records)
                .filter(|it| it.is_acquisition())
                .count();
        }
        assert!(acquisitions > 0, "no lock was taken in the seeds of {kind}");
    }
}

#[test]
fn plain() {
    first_seeds_pass(Topology::Plain);
}

#[test]
fn sentinel() {
    first_seeds_pass(Topology::Sentinel);
}

#[test]
fn cluster() {
    first_seeds_pass(Topology::Cluster);
}

#[test]
fn quorum() {
    first_seeds_pass(Topology::Quorum);
}

/// In the first, a repeated acquire and a repeated commit both arrive. In the second, a record is held up.
#[test]
fn late_requests_lose_no_update_and_record_no_run_that_was_not_alone() {
    for seed in [11_001_016, 11_302_468] {
        let problems = Trial::run(&Plan::new(seed)).problems;
        assert!(problems.is_empty(), "seed {seed}: {}", problems[0]);
    }
}

#[test]
fn a_member_that_installs_a_hold_after_its_release_keeps_no_key() {
    // In the second, the install is overtaken while its script is loaded.
    for plan in [7_000_237, 8_100_515].map(Plan::new) {
        if let Some(problem) = Trial::run(&plan).problems.first() {
            panic!("{}", explain(&plan, problem.kind()).unwrap_or_default());
        }
    }
}
