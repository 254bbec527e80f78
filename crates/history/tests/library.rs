//! About a minute of the history checker. The three runs share that minute.

use std::process::Command;

fn keeps_the_promises(topology: &str, seed: &str) {
    let arguments = ["run", topology, "--seconds", "45", "--rest", "40", "--seed", seed];
    let run = Command::new(env!("CARGO_BIN_EXE_history")).args(arguments).output().unwrap();
    let [report, errors] = [&run.stdout, &run.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(run.status.success(), "{report}{errors}");
    let count = |of: &str| -> u64 {
        report.split_once(of).unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
    };
    assert!(count("operations:") > 10_000 && count("faults:") > 8, "{report}");
}

#[test]
fn on_one_server() {
    keeps_the_promises("standalone", "1");
}

#[test]
fn under_sentinel() {
    keeps_the_promises("sentinel", "2");
}

#[test]
fn on_a_cluster() {
    keeps_the_promises("cluster", "3");
}
