//! Runs the benchmark on tiny sizes. It checks each value and each kind of hit itself, and fails if one is wrong.

use std::process::{Command, Output};

fn bench(filters: &[&str]) -> Output {
    Command::new(env!("CARGO_BIN_EXE_bench")).arg("--quick").args(filters).output().unwrap()
}

#[derive(Debug)]
struct Line {
    work: String,
    unit: String,
    floodwall: f64,
    peer: String,
    peer_figure: f64,
}

fn table(filters: &[&str]) -> Vec<Line> {
    let output = bench(filters);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let median = |cell: &str| cell.split(' ').next().unwrap().parse().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    let body = text.lines().skip_while(|line| !line.starts_with("|---")).skip(1);
    body.map(|line| {
        let cells: Vec<_> = line.split('|').map(str::trim).collect();
        let ["", work, unit, floodwall, peer, peer_figure, _ratio, _goal, ""] = cells[..] else {
            panic!("{line}")
        };
        let (floodwall, peer_figure) = (median(floodwall), median(peer_figure));
        Line { work: work.into(), unit: unit.into(), floodwall, peer: peer.into(), peer_figure }
    })
    .collect()
}

#[test]
fn a_quick_run_prints_every_row_and_a_stampede_loads_once() {
    let table = table(&[]);
    for (group, peer, lines) in [
        ("local-hit/", "moka", 8),
        ("redis-hit/first-read/", "moka + recipe", 2),
        ("redis-hit/tier-off/", "GET + JSON", 3),
        ("cold-keys/", "moka + recipe", 2),
        ("get-many/", "MGET + MessagePack", 1),
        ("invalidate-many/", "pipeline of DELs", 4),
        ("memory/warm-up", "a tenth of the keys", 1),
        ("memory/small-entry", "moka", 1),
        ("stampede", "recipe", 3),
        ("stampede", "moka + recipe", 3),
    ] {
        let found =
            table.iter().filter(|line| line.work.starts_with(group) && line.peer == peer).count();
        assert_eq!(found, lines, "{group} against {peer} in {table:#?}");
    }

    let is_fast =
        |line: &&Line| ["pingora-memory-cache", "quick_cache + deadline"].contains(&&*line.peer);
    assert_eq!(table.iter().filter(is_fast).count(), 8, "{table:#?}");
    // No read gets past the link's delay.
    let slow_link = table.iter().find(|line| line.work.contains("1-ms-link")).unwrap();
    assert!(slow_link.floodwall.max(slow_link.peer_figure) < 1.0, "{slow_link:?}");

    let figures = |unit| {
        table.iter().filter(move |line| line.unit == unit).map(|l| (l.floodwall, l.peer_figure))
    };
    assert_eq!(figures("loads").collect::<Vec<_>>(), [(1.0, 1.0); 2]);
    // Each of the four processes has to ask Redis at least once.
    assert_eq!(
        figures("Redis commands").filter(|&(ours, theirs)| ours >= 4.0 && theirs >= 4.0).count(),
        2
    );
}

#[test]
fn gateway_misses_are_compared_with_pgbench() {
    let table = table(&["gateway-miss/batch-query"]);
    assert_eq!(
        Vec::from_iter(table.iter().map(|line| &line.peer)),
        ["pgbench", "pgbench, prepared"]
    );
}

#[test]
fn the_overload_rows_count_queries_below_each_cache() {
    let table = table(&["overload"]);
    let mut works: Vec<_> = table.iter().map(|line| &line.work["overload/".len()..]).collect();
    works.dedup();
    assert_eq!(
        works.join(" "),
        "goodput/1.5x-capacity goodput/10x-capacity fairness/slow-query fairness/junk-flood refill \
         limit/falls-past-12 limit/scales fleet"
    );

    let refill = table.iter().find(|line| line.unit == "queries").unwrap();
    assert!(refill.peer_figure == 512.0 && (6.0..=512.0).contains(&refill.floodwall), "{refill:?}");

    let peaks = || table.iter().filter(|line| line.unit.starts_with("queries at once, Redis"));
    assert_eq!(peaks().filter(|line| line.floodwall <= 24.0).count(), 6, "{table:#?}");
    // The same count does see a fleet that has no ceiling.
    for line in peaks().filter(|line| line.unit.ends_with("back")) {
        assert_eq!(line.peer_figure > 24.0, line.peer == "moka + recipe", "{line:?}");
    }
}

#[test]
fn the_change_log_table_tells_invalidating_from_clearing() {
    let output = bench(&["change-log"]);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let text = String::from_utf8(output.stdout).unwrap();
    let figures = |work: &str, unit: &str| -> [f64; 2] {
        let start = format!("| change-log/{work} | {unit} |");
        let cells = text.lines().find_map(|line| line.strip_prefix(&start)).expect(&text);
        let mut cells = cells.split('|').map(|cell| cell.trim().parse().unwrap());
        [cells.next().unwrap(), cells.next().unwrap()]
    };
    assert!(figures("latency", "ms, p99").iter().all(|&ms| ms > 0.0), "{text}");
    for (work, keys, clears) in
        [("steady", 6000.0, 0.0), ("1000-row-commits", 6000.0, 0.0), ("one-commit", 0.0, 1.0)]
    {
        assert_eq!([figures(work, "keys"), figures(work, "clears")], [[keys; 2], [clears; 2]]);
    }
}

#[test]
fn filters_select_rows_in_any_letter_case() {
    let works: Vec<_> =
        table(&["Cold-Keys/64", "postcard"]).into_iter().map(|line| line.work).collect();
    assert_eq!(works, ["redis-hit/tier-off/postcard/512-tasks", "cold-keys/64-tasks"]);
}

#[test]
fn a_filter_that_selects_nothing_names_the_groups() {
    let output = bench(&["nonsense"]);
    assert!(!output.status.success());
    assert!(
        String::from_utf8_lossy(&output.stderr)
            .contains("try local-hit, redis-hit, cold-keys or stampede")
    );
}

#[test]
fn a_trace_is_replayed_with_room_for_a_tenth_of_its_keys() {
    let path = format!("{}/skewed.txt", env!("CARGO_TARGET_TMPDIR"));
    // Every other request is for one key, and the rest never repeat.
    let lines: Vec<_> = (0..2000).map(|line| format!("key-{}", line % 2 * line)).collect();
    std::fs::write(&path, lines.join("\r\n")).unwrap();
    let hits = table(&["replay", "--trace", &path]).pop().unwrap();
    assert!((30.0..=50.0).contains(&hits.floodwall) && hits.peer_figure <= 50.0, "{hits:?}");
}

#[test]
fn the_wide_tables_have_a_figure_for_every_verb_and_route_that_applies() {
    // Each Cluster takes seconds to form, so the tables of growth go without.
    let output = bench(&[
        "--wide",
        "verbs",
        "; integers",
        "one redis",
        "routes",
        "; mariadb, text",
        "extremes",
    ]);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let text = String::from_utf8(output.stdout).unwrap();
    let cells =
        text.lines().filter(|line| !line.starts_with("| Case")).flat_map(|it| it.split('|'));
    let figures = cells.filter(|cell| cell.trim().parse::<f64>().is_ok()).count();
    let (verbs, growth, start_up, routes, batches) = (13 * 12 - 4, 6, 6, 13 * 13 - 1, 3);
    assert_eq!(figures, verbs + growth + start_up + routes + batches, "{text}");
}
