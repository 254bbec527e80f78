//! A running `peer` process.

use std::{
    io::{BufRead, BufReader, Lines, Write},
    process::{Child, ChildStdout, Command, Stdio},
};

pub struct Peer {
    process: Child,
    output: Lines<BufReader<ChildStdout>>,
    pub loads: u64,
    pub wall_clock: u64,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Done {
    pub answered: u64,
    pub failed: u64,
    pub peak_loads: u64,
}

impl Peer {
    pub fn start(url: &str, load_milliseconds: u64) -> Self {
        Self::start_under(&["env"], url, load_milliseconds)
    }

    pub fn start_under(wrapper: &[&str], url: &str, load_milliseconds: u64) -> Self {
        let mut command = Command::new(wrapper[0]);
        command.args(&wrapper[1..]).args([
            env!("CARGO_BIN_EXE_peer"),
            url,
            &load_milliseconds.to_string(),
        ]);
        let mut process =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().expect(wrapper[0]);
        let output = BufReader::new(process.stdout.take().unwrap()).lines();
        let mut peer = Self { process, output, loads: 0, wall_clock: 0 };
        peer.wall_clock = peer.expect("ready")[0];
        peer
    }

    pub fn get(&mut self, first_key: u64, keys: u64, callers_per_key: u64) {
        writeln!(self.process.stdin.as_ref().unwrap(), "get {first_key} {keys} {callers_per_key}")
            .unwrap();
    }

    /// The numbers on the next line that starts with `word`.
    pub fn expect(&mut self, word: &str) -> Vec<u64> {
        loop {
            let line = self.output.next().expect("the peer exited").unwrap();
            self.loads += u64::from(line.starts_with("load"));
            if let Some(numbers) = line.strip_prefix(word) {
                return numbers.split_whitespace().map(|number| number.parse().unwrap()).collect();
            }
        }
    }

    pub fn done(&mut self) -> Done {
        let numbers = self.expect("done");
        Done { answered: numbers[0], failed: numbers[1], peak_loads: numbers[2] }
    }

    pub fn signal(&self, name: &str) {
        let kill = format!("kill -s {name} {}", self.process.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        // A peer under a wrapper outlives the kill, and exits when its input closes.
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
