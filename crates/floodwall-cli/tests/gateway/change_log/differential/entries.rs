//! A gateway with a cache for each shape of query, and its entries against direct SQL.
//!
//! A shape's heading is as in `sources::differential::cases`, where `ids` stands for 1 to 8.
//! Its second part holds the cache's other settings.

use std::collections::BTreeSet;

use testbed::Redis;

use super::{blocks, database::Database};
use crate::{
    harness::{Client, Gateway, Reply},
    sources::differential::{
        answers,
        cases::{self, Case},
        rows,
    },
};

/// Nothing expires during a run, so only the change log can make an entry load again.
const LIFETIMES: &str = "ttl = '1d'\nabsent_ttl = '1d'";
const PATIENCE: &str = "redis_timeout = '5s'\noutage_ttl = '10s'";
const ONLY_IF_CACHED: &[&str] = &["Cache-Control: only-if-cached"];

struct Shape {
    case: Case<'static>,
    settings: &'static str,
}

impl Shape {
    fn has_one_row(&self) -> bool {
        self.settings.contains("rows = 'one'")
    }

    fn cache(&self) -> String {
        let rows = if self.has_one_row() { "" } else { "rows = 'many'" };
        let cache = self.case.cache().replace("rows = 'many'", rows);
        format!("{cache}{LIFETIMES}\n{}\n", self.settings)
    }

    fn as_list(&self, reply: &Reply) -> String {
        match reply.status {
            404 if self.has_one_row() => "[]".into(),
            200 if self.has_one_row() => format!("[{}]", reply.text()),
            _ => reply.text().into(),
        }
    }
}

pub struct Entries<'a> {
    pub database: &'a Database,
    pub gateway: Gateway,
    _redis: Option<Redis>,
    shapes: Vec<Shape>,
    /// What the client printed for each entry, last time.
    answers: Vec<String>,
    /// The shapes of which some answer has changed.
    changed: BTreeSet<String>,
    pub compared: usize,
    /// How many of those were compared with no load.
    pub cached: usize,
}

impl<'a> Entries<'a> {
    /// Returns with every entry cached.
    pub fn serve(
        database: &'a Database,
        shapes: &'static str,
        redis: Option<Redis>,
        change_log: bool,
    ) -> Self {
        let shapes = blocks::parse(shapes, 3, database.traits()).into_iter().map(|block| {
            let heading = block.heading.join(" | ").replace("| ids", "| 1, 2, 3, 4, 5, 6, 7, 8");
            let case = cases::parse(format!("== {heading}\n{}", block.body).leak()).next();
            Shape { case: case.unwrap(), settings: block.second_part }
        });
        let shapes: Vec<_> = shapes.collect();
        let shared = redis
            .iter()
            .map(|r| format!("[redis]\nurl = '{}'\nnamespace = 'a'\n{PATIENCE}\n", r.url()));
        // A short `max_lag` could hide a missed commit, and has a starved listener clear.
        let setting = if change_log { "{ max_lag = '1h' }" } else { "false" };
        let gateway = Gateway::start(&format!(
            "{}[database]\nurl = '{}'\nchange_log = {setting}\n{}",
            shared.collect::<String>(),
            database.url(),
            shapes.iter().map(Shape::cache).collect::<String>(),
        ));
        gateway.wait_until_ready();
        let (answers, changed) = Default::default();
        let mut entries = Self {
            database,
            gateway,
            _redis: redis,
            shapes,
            answers,
            changed,
            compared: 0,
            cached: 0,
        };
        if change_log {
            entries.gateway.catch_up();
        }
        assert_eq!(entries.differences(), "", "before any write");
        assert_eq!(entries.not_cached(|_| true), BTreeSet::new());
        entries
    }

    pub fn shapes(&self) -> usize {
        self.shapes.len()
    }

    /// Those that no write has put to the test.
    pub fn unchanged_shapes(&self) -> Vec<&String> {
        let names = self.shapes.iter().map(|shape| &shape.case.name);
        names.filter(|name| !self.changed.contains(*name)).collect()
    }

    /// The entries of these shapes that a read would load, as `pages/1/0`.
    pub fn not_cached(&self, is_wanted: impl Fn(&str) -> bool) -> BTreeSet<String> {
        let mut client = Client::connect(self.gateway.port);
        let wanted = each_entry(&self.shapes).filter(|(shape, _)| is_wanted(&shape.case.name));
        (wanted.map(|(shape, key)| shape.case.path(key)))
            .filter(|path| client.request("GET", path, ONLY_IF_CACHED).status == 504)
            .map(|path| path[1..].to_owned())
            .collect()
    }

    /// Reads every entry, which leaves it cached for the next write to change.
    pub fn differences(&mut self) -> String {
        let statements = each_entry(&self.shapes).map(|(shape, key)| shape.case.statement(key));
        let answers = answers(statements, |script| self.database.read(script));
        let (mut client, mut differences) = (Client::connect(self.gateway.port), String::new());
        // Sent together, since on a busy machine each round trip waits for the scheduler.
        for (shape, key) in each_entry(&self.shapes) {
            client.send("GET", &shape.case.path(key), ONLY_IF_CACHED);
        }
        let cached: Vec<_> = answers.iter().map(|_| client.receive()).collect();
        for (index, ((shape, key), mut reply)) in each_entry(&self.shapes).zip(cached).enumerate() {
            let (path, printed) = (shape.case.path(key), &answers[index]);
            self.compared += 1;
            if reply.status != 504 {
                self.cached += 1;
            } else {
                if shape.settings.contains("batch_query") {
                    let batch = shape.case.keys.iter().map(|key| format!("key={}", key.join("/")));
                    let batch = batch.collect::<Vec<_>>().join("&");
                    let path = format!("/{}?{batch}", shape.case.name);
                    assert_eq!(client.request("GET", &path, &[]).status, 200);
                }
                reply = client.request("GET", &path, &[]);
            }
            let json = shape.as_list(&reply);
            if !rows::are_same(json.as_bytes(), printed) {
                let status = reply.header("cache-status");
                differences += &format!("{path}\n  {status}: {json}\n  client: {printed:?}\n");
            }
            if self.answers.get(index).is_some_and(|before| before != printed) {
                self.changed.insert(shape.case.name.clone());
            }
        }
        self.answers = answers;
        differences
    }
}

fn each_entry(shapes: &[Shape]) -> impl Iterator<Item = (&Shape, &Vec<&'static str>)> {
    shapes.iter().flat_map(|shape| shape.case.keys.iter().map(move |key| (shape, key)))
}
