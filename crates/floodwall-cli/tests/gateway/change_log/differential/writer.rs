//! Random writes, dealt from a shuffled deck so that each kind comes up.
//!
//! In a write, `{shop}` is the id of some shop, `{new shop}` one that no shop has, and `{word}`
//! and the like are values. Each stands for the same throughout, and `{shop 2}` for another draw.
//! A line `-- compare` ends a round in the middle of a write.

use std::collections::{HashMap, VecDeque};

use fastrand::Rng;

use super::{
    blocks::{self, Block},
    database::Database,
};
use crate::sources::differential::answers;

/// The ids that the shapes read.
const IDS: std::ops::RangeInclusive<u32> = 1..=8;
/// A table with fewer rows is filled before the next write.
const FEWEST_ROWS: usize = 4;
const VALUES: &[(&str, &str)] = &[
    ("n", "1,2,3,4,5,6,7,8"),
    ("few", "1,2,3"),
    ("word", "'tea','jam','oil','rye','TEA'"),
    ("login", "'ann','Ann','änn','bob','bob ','Zoe',NULL"),
    ("email", "'ann@x.org','Ann@X.org','bob@x.org','ZOE@x.org'"),
    ("date", "'2024-02-29','2024-03-01','1999-12-31',NULL"),
    (
        "uuid",
        "'aaaaaaaa-0000-4000-8000-000000000000','bbbbbbbb-0000-4000-8000-0000000000bb',\
         'cccccccc-0000-4000-8000-00000000cc00'",
    ),
];

pub struct Writer<'a> {
    database: &'a Database,
    writes: Vec<Block<'a>>,
    random: Rng,
    deck: Vec<usize>,
    /// What is left of the present write.
    steps: VecDeque<String>,
    /// Of each table that has a write named `insert TABLE`, parents first.
    ids: Vec<(&'a str, Vec<u32>)>,
    /// How many decks have been played to their end.
    pub decks: usize,
}

impl<'a> Writer<'a> {
    pub fn new(database: &'a Database, writes: &'a str, seed: u64) -> Self {
        let writes = blocks::parse(writes, 1, database.traits());
        let tables = writes.iter().filter_map(|write| write.heading[0].strip_prefix("insert "));
        let ids =
            tables.filter(|name| !name.contains(' ')).map(|name| (name, Vec::new())).collect();
        let (deck, steps) = Default::default();
        Self { database, writes, random: Rng::with_seed(seed), deck, steps, ids, decks: 0 }
    }

    /// Makes the next round's commits, and returns their SQL.
    pub fn write(&mut self) -> String {
        if self.steps.is_empty() {
            self.read_ids();
            let script = self.refill().unwrap_or_else(|| self.deal());
            self.steps = script.split("-- compare\n").map(str::to_owned).collect();
        }
        let step = self.steps.pop_front().unwrap();
        self.database.write(&step);
        self.decks += usize::from(self.deck.is_empty() && self.steps.is_empty());
        step
    }

    fn read_ids(&mut self) {
        let queries =
            self.ids.iter().map(|(table, _)| format!("SELECT id FROM {table} ORDER BY id"));
        let printed = answers(queries, |script| self.database.read(script));
        for ((_, ids), printed) in self.ids.iter_mut().zip(printed) {
            *ids = printed.lines().map(|id| id.parse().unwrap()).collect();
        }
    }

    fn refill(&mut self) -> Option<String> {
        let mut script = String::new();
        for index in 0..self.ids.len() {
            let name = format!("insert {}", self.ids[index].0);
            let insert = self.writes.iter().find(|write| write.heading[0] == name).unwrap().body;
            let rows = self.ids[index].1.len();
            if rows < FEWEST_ROWS {
                script.extend((rows..FEWEST_ROWS + 2).map(|_| self.fill_in(insert) + "\n"));
            }
        }
        Some(script).filter(|script| !script.is_empty())
    }

    fn deal(&mut self) -> String {
        if self.deck.is_empty() {
            self.deck.extend(0..self.writes.len());
            self.random.shuffle(&mut self.deck);
        }
        let card = self.deck.pop().unwrap();
        self.fill_in(self.writes[card].body)
    }

    fn fill_in(&mut self, write: &str) -> String {
        let before = self.ids.clone();
        let (mut pieces, mut drawn) = (write.split('{'), HashMap::new());
        let mut script = pieces.next().unwrap().to_owned();
        for piece in pieces {
            let (name, rest) = piece.split_once('}').unwrap();
            script += drawn.entry(name).or_insert_with(|| self.draw(name, &before)).as_str();
            script += rest;
        }
        script
    }

    fn draw(&mut self, name: &str, before: &[(&str, Vec<u32>)]) -> String {
        if let Some(table) = name.strip_prefix("new ") {
            let (_, ids) = self.ids.iter_mut().find(|(known, _)| *known == table).unwrap();
            let free: Vec<_> = IDS.filter(|id| !ids.contains(id)).collect();
            let id = self.random.choice(free).unwrap_or_else(|| ids.iter().max().unwrap() + 1);
            ids.push(id);
            return id.to_string();
        }
        let kind = name.split(' ').next().unwrap();
        let choices: Vec<_> = match before.iter().find(|(table, _)| *table == kind) {
            Some((_, ids)) => ids.iter().map(u32::to_string).collect(),
            None => {
                let (_, values) = VALUES.iter().find(|(known, _)| *known == kind).expect(name);
                values.split(',').map(str::to_owned).collect()
            }
        };
        self.random.choice(choices).unwrap()
    }
}
