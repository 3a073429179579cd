//! The checker, on made-up histories.

use super::*;
use crate::history::Record::*;

const MUTEX: Lock = Lock::FairMutex;

fn began(lock: Lock, origin: Origin, weight: u8, token: u64, at: u64, until: u64) -> Record {
    Began { span: 0, origin, weight, tokens: vec![(lock, token)], at: Time(at), until: Time(until) }
}

fn ended(at: u64) -> Record {
    Ended { span: 0, at: Time(at), was_lost: false }
}

/// A mutex that is taken at `at` with a lease of 100, and not let go.
fn taken(token: u64, at: u64) -> Record {
    began(MUTEX, Origin::Granted, 1, token, at, at + 100)
}

fn judge<const N: usize>(workers: [Vec<Record>; N]) -> Vec<Violation> {
    let logs = workers.into_iter().enumerate().map(|(seat, records)| Log { seat, records });
    let logs: Vec<_> = logs.collect();
    violations(&logs, &holds_in(&logs, Data::Kept), &[], Data::Kept)
}

/// Asserts that the next holder may come at `free_at`, and no sooner.
#[track_caller]
fn assert_held_until(first: &[Record], free_at: u64) {
    assert_eq!(judge([first.to_vec(), vec![taken(9, free_at)]]), []);
    let found = judge([first.to_vec(), vec![taken(9, free_at - 1)]]);
    assert!(matches!(found[..], [Violation::Overlap { .. }]), "{found:?}");
}

#[test]
fn a_hold_counts_until_it_is_let_go() {
    assert_held_until(&[taken(1, 0), ended(40)], 40);
}

#[test]
fn a_killed_holder_counts_until_its_last_deadline() {
    assert_held_until(&[taken(1, 0)], 100);
    assert_held_until(&[taken(1, 0), Renewed { span: 0, until: Time(160) }], 160);
}

#[test]
fn a_paused_holder_counts_until_its_deadline_and_not_until_it_wakes() {
    assert_held_until(&[taken(1, 0), Ended { span: 0, at: Time(500), was_lost: true }], 100);
}

#[test]
fn a_hold_is_cut_short_if_it_is_lost_before_its_deadline() {
    let cut_short_at = |at, was_lost| {
        let records = vec![taken(1, 0), Ended { span: 0, at: Time(at), was_lost }];
        cut_short(&holds_in(&[Log { seat: 0, records }], Data::Kept)).count()
    };
    assert_eq!(
        [cut_short_at(99, true), cut_short_at(100, true), cut_short_at(99, false)],
        [1, 0, 0]
    );
}

#[test]
fn a_finished_once_counts_for_its_period() {
    assert_held_until(&[taken(1, 0), ended(10), Remembered { span: 0, until: Time(300) }], 300);
}

#[test]
fn a_multi_lock_holds_each_of_its_names() {
    let (tokens, origin) = (vec![(Lock::MultiLeft, 1), (MUTEX, 2)], Origin::Granted);
    let both = Began { span: 0, origin, weight: 1, tokens, at: Time(0), until: Time(100) };
    assert_held_until(&[both, ended(70)], 70);
}

#[test]
fn a_long_hold_is_not_hidden_by_a_short_one_inside_it() {
    let found = judge([vec![taken(1, 0)], vec![taken(2, 10), ended(20)], vec![taken(3, 30)]]);
    assert_eq!(found.len(), 2);
}

#[test]
fn shared_holds_may_overlap_up_to_the_capacity() {
    let holding = |lock, weight, at| vec![began(lock, Origin::Granted, weight, at, at, 100)];
    let permits = |weight, at| holding(Lock::Semaphore, weight, at);
    assert_eq!(judge([permits(2, 0), permits(1, 1)]), []);
    assert_eq!(judge([permits(2, 0), permits(1, 1), permits(1, 2)]).len(), 1);

    let reader = |at| holding(Lock::Rwlock, 1, at);
    assert_eq!(judge([reader(0), reader(1), reader(2)]), []);
    assert_eq!(judge([reader(0), holding(Lock::Rwlock, Lock::Rwlock.capacity(), 1)]).len(), 1);
}

#[test]
fn tokens_must_rise() {
    for token in [4, 5] {
        let found = judge([vec![taken(5, 0)], vec![taken(token, 200)]]);
        assert!(matches!(found[..], [Violation::TokenOutOfOrder { .. }]), "{found:?}");
    }
}

#[test]
fn a_ticket_resumes_once_with_its_own_token() {
    let resumed = |token, at| vec![began(MUTEX, Origin::Resumed, 1, token, at, at + 100)];
    assert_eq!(judge([vec![taken(5, 0)], resumed(5, 200)]), []);
    assert_eq!(judge([vec![taken(5, 0)], resumed(6, 200)]).len(), 1);
    assert_eq!(judge([vec![taken(5, 0)], resumed(5, 200), resumed(5, 400)]).len(), 1);
}

#[test]
fn the_counter_may_skip_but_not_repeat() {
    let wrote = |token, value| vec![Counted { token, value }];
    assert_eq!(judge([wrote(20, 3), wrote(10, 1)]), []);
    let lost = Violation::LostUpdate { token: 20, value: 1, overwritten: 1 };
    assert_eq!(judge([wrote(20, 1), wrote(10, 1)]), [lost]);
}

#[test]
fn a_latch_opens_only_after_all_its_count_downs() {
    let calls = || (1..=LATCH_COUNT as u64).map(|at| CountingDown { round: 7, at: Time(at) });
    let opened = |round, at: usize| {
        judge([calls().collect(), vec![LatchOpened { round, at: Time(at as u64) }]])
    };
    assert_eq!(opened(7, LATCH_COUNT), []);
    assert_eq!(opened(7, LATCH_COUNT - 1).len(), 1);
    assert_eq!(opened(8, LATCH_COUNT).len(), 1);
}

#[test]
fn every_waiter_must_be_served() {
    let found = judge([
        vec![Waiting(MUTEX), Served(MUTEX)],
        vec![Waiting(MUTEX), Waiting(MUTEX), Served(MUTEX)],
    ]);
    assert_eq!(found, [Violation::NeverServed { seat: 1, lock: MUTEX }]);
}

#[test]
fn a_hold_that_has_ended_must_stay_so() {
    let (lock, at) = (MUTEX, Time(1));
    assert_eq!(judge([vec![Revived { lock, at }]]), [Violation::Revived { seat: 0, lock, at }]);
}

#[test]
fn a_failure_is_a_violation() {
    assert_eq!(judge([vec![Failed { at: Time(1), cause: "panicked".into() }]]).len(), 1);
}

#[test]
fn only_token_marks_the_roster_and_the_counter_may_stay() {
    let keys = ["test:token:{3}", "test:term", "{counter}:value"];
    assert_eq!(violations(&[], &[], &keys.map(String::from), Data::Kept), []);
    for key in ["test:lock:{once}", "test:redisson:{redisson}", "{redisson}"].map(String::from) {
        assert_eq!(
            violations(&[], &[], std::slice::from_ref(&key), Data::Kept),
            [Violation::KeyLeft(key)]
        );
    }
}

#[test]
fn a_release_must_say_whether_the_hold_was_lost() {
    let is_wrong = |until: Option<u64>, was_lost| {
        let released = Released { lock: MUTEX, until: until.map(Time), at: Time(50), was_lost };
        !judge([vec![released]]).is_empty()
    };
    assert!(is_wrong(Some(51), true) && is_wrong(None, false));
    assert!(!is_wrong(Some(51), false) && !is_wrong(Some(50), true) && !is_wrong(None, true));
}
