//! Each rule, shown a history that breaks it and one that just does not.

use super::check;
use crate::{
    check::tests::{event, fault},
    event::*,
};

const SHOP: Entry = Entry(Shape::Lookup, 1);

fn commit(start: i64, end: i64, acknowledged: bool) -> Event {
    event(
        WRITER,
        start,
        end,
        What::Commit(Commit { row: SHOP.rows()[0], version: 2, acknowledged }),
    )
}

fn get(at: i64, entry: Entry, versions: [u64; 2], phase: Phase, loaded: bool) -> Event {
    event(0, at, at, What::Get(Get { entry, served: Some(Served { versions, loaded }), phase }))
}

fn old_read(at: i64) -> Event {
    get(at, SHOP, [1, 0], Phase::Changing, false)
}

/// The rules broken, after version 2 of the shop was committed at 100 ms.
fn broken(events: &[Event]) -> Vec<&'static str> {
    let history = [&[commit(99, 100, true)], events].concat();
    let mut rules = Vec::from_iter(check(&history).0.iter().map(|violation| violation.rule));
    rules.dedup();
    rules
}

#[track_caller]
fn keeps(events: &[Event]) {
    assert_eq!(broken(events), [""; 0]);
}

#[track_caller]
fn breaks(words: &str, events: &[Event]) {
    let rules = broken(events);
    assert!(rules.len() == 1 && rules[0].contains(words), "{rules:?}");
}

#[test]
fn in_calm_times_a_commit_is_seen_within_a_second() {
    keeps(&[old_read(1100), get(1101, SHOP, [2, 0], Phase::Changing, false)]);
    breaks("in calm times lacked", &[old_read(1101)]);
    let review = |versions| get(1101, Entry(Shape::Join, 0), versions, Phase::Changing, false);
    keeps(&[review([0, 2])]);
    breaks("in calm times lacked", &[review([2, 1])]);
}

#[test]
fn a_commit_that_was_not_acknowledged_need_not_be_seen() {
    let history = [fault(0, 200, Effect::Loss), commit(99, 100, false), old_read(5000)];
    assert!(check(&history).0.is_empty());
}

#[test]
fn a_starved_or_lagging_gateway_or_a_slow_database_is_held_only_to_max_lag() {
    let pulse =
        |start, end, owing| event(1, start, end, What::Pulse { linked: true, owing, calls: 0 });
    breaks("in calm times lacked", &[pulse(1900, 2000, false), old_read(2400)]);
    for trouble in [pulse(1500, 2000, false), pulse(1900, 2000, true), commit(1500, 2000, true)] {
        keeps(&[trouble, old_read(2400)]);
        breaks("max_lag", &[trouble, old_read(2401)]);
    }
}

#[test]
fn max_lag_holds_during_a_fault_and_runs_anew_after_a_failover() {
    let outage = fault(0, 9000, Effect::Outage);
    keeps(&[outage, old_read(2400)]);
    breaks("max_lag", &[outage, old_read(2401)]);
    let failover = fault(50, 3000, Effect::Failover);
    keeps(&[outage, failover, old_read(5300)]);
    breaks("max_lag", &[outage, failover, old_read(5301)]);
}

#[test]
fn a_gateway_without_the_database_may_outlast_max_lag() {
    let (outage, away) =
        (fault(0, 9000, Effect::Loss), event(NEMESIS, 200, 4000, What::DatabaseAway));
    keeps(&[outage, away, old_read(6000)]);
    breaks("max_lag", &[outage, away, old_read(6001)]);
}

#[test]
fn in_the_end_nothing_excuses_an_old_value() {
    let excuses = [fault(0, 9000, Effect::Failover), event(NEMESIS, 0, 9000, What::DatabaseAway)];
    let last =
        |version| [&excuses[..], &[get(200, SHOP, [version, 0], Phase::Final, false)]].concat();
    keeps(&last(2));
    breaks("never caught up", &last(1));
}

#[test]
fn every_cache_must_advance() {
    let coupon =
        |id, version| get(200, Entry(Shape::Filtered, id), [version, 0], Phase::Final, false);
    keeps(&[coupon(0, 1), coupon(1, 0)]);
    breaks("advanced", &[coupon(0, 0), coupon(1, 0)]);
}

#[test]
fn settled_entries_must_hit() {
    let reads = |loads| (0..=20).map(move |at| get(at, SHOP, [2, 0], Phase::Settled, at <= loads));
    keeps(&Vec::from_iter(reads(5)));
    breaks("kept loading", &Vec::from_iter(reads(6)));
    keeps(&Vec::from_iter(reads(20).chain([fault(0, 20, Effect::Loss)])));
}

#[test]
fn calls_must_succeed_in_calm_times() {
    let failed_read = Get { entry: SHOP, served: None, phase: Phase::Changing };
    for failure in [event(0, 500, 501, What::Get(failed_read)), commit(500, 501, false)] {
        breaks("failed", &[failure]);
        keeps(&[failure, fault(400, 450, Effect::Loss)]);
    }
}

#[test]
fn there_is_one_listener_and_no_stream_is_left_behind() {
    let census = |running, current, listeners, streams| {
        [event(NEMESIS, 0, 1, What::Census(Census { running, current, listeners, streams }))]
    };
    keeps(&census(4, 4, 1, 1));
    keeps(&census(0, 0, 0, 0));
    for wrong in [census(4, 3, 1, 1), census(4, 4, 0, 1), census(4, 4, 2, 1), census(4, 4, 1, 2)] {
        breaks("one listener", &wrong);
    }
    breaks("outlived", &census(0, 0, 0, 1));
}

#[test]
fn lag_must_have_a_reason() {
    let pulse = |at, owing| event(0, at, at + 1, What::Pulse { linked: true, owing, calls: 0 });
    let lagging = |last| Vec::from_iter((0..100).map(|at| pulse(at, true)).chain([last]));
    breaks("always lagged", &lagging(pulse(100, true)));
    keeps(&lagging(pulse(100, false)));
    keeps(&lagging(commit(0, 300, true)));
}
