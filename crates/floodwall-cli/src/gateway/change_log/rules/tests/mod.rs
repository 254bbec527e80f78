//! A small database's catalog, and rules in a form that fits on a line.

mod config;
mod limits;
mod random;
mod shapes;

use anyhow::Result;

use super::{names, work_out};
use crate::gateway::{
    change_log::{
        catalog::{
            Catalog, Column, Function, Names, Relation, RelationKind, Table, TableName, ValueKind,
        },
        rule::{Action, CacheRules, Rule},
        subject::Subject,
    },
    key::{KeyShape, KeyType},
    sql::Dialect,
};

const SERVERS: [Dialect; 2] = [Dialect::Postgres, Dialect::MySql];
/// A column is an integer unless a type follows it.
const TABLES: [(&str, &str); 7] = [
    ("shop", "id owner_id name:text code:text"),
    ("product", "id shop_id price title:text"),
    ("review", "id product_id shop_id stars body:text"),
    ("person", "id boss_id email:text token:uuid raw:binary born:date seen:timestamp"),
    ("label", "product_id word:text code:citext"),
    ("stock", "shop_id product_id amount total:generated"),
    ("odd\"`name", "id shop_id"),
];

struct Schema {
    dialect: Dialect,
    catalog: Catalog,
}

fn name(name: &str) -> TableName {
    TableName { schema: "app".into(), name: name.into() }
}

fn columns(list: &str) -> Vec<Column> {
    let column = |text: &str| {
        let (name, declared) = text.split_once(':').unwrap_or((text, "integer"));
        let kind = match declared {
            "integer" | "generated" => ValueKind::Integer,
            "text" | "citext" => ValueKind::Text,
            "uuid" => ValueKind::Uuid,
            "binary" => ValueKind::Binary,
            "date" => ValueKind::Date,
            _ => ValueKind::Other,
        };
        let is_generated = declared == "generated";
        Column {
            name: name.into(),
            kind,
            declared: declared.into(),
            is_generated,
            has_old_value: true,
        }
    };
    list.split_whitespace().map(column).collect()
}

impl Schema {
    fn new(dialect: Dialect) -> Self {
        let mut schema = Self { dialect, catalog: Catalog::default() };
        for (table, list) in TABLES {
            let indexes = columns(list).into_iter().map(|column| vec![column.name]).collect();
            schema.add(table, list, RelationKind::Table(Table { indexes, ..Table::default() }));
        }
        schema.add("summary", "id", RelationKind::Unlogged("a materialized view".into()));
        schema
    }

    fn add(&mut self, relation: &str, list: &str, kind: RelationKind) {
        let added = Relation { kind, columns: columns(list), revision: String::new() };
        self.catalog.relations.insert(name(relation), added);
    }

    fn add_view(&mut self, view: &str, list: &str, text: &str) {
        self.add(view, list, RelationKind::View(text.into()));
    }

    fn relation(&mut self, relation: &str) -> &mut Relation {
        self.catalog.relations.get_mut(&name(relation)).unwrap()
    }

    fn table(&mut self, table: &str) -> &mut Table {
        let RelationKind::Table(table) = &mut self.relation(table).kind else { panic!("{table}") };
        table
    }

    /// Its key has an integer for each parameter.
    fn subject(&self, query: &str) -> Subject {
        let numbered = (1..9).filter(|number| query.contains(&format!("${number}"))).count();
        let parts = numbered.max(query.matches('?').count()).max(1);
        self.keyed(query, &vec![KeyType::Integer; parts])
    }

    fn keyed(&self, query: &str, types: &[KeyType]) -> Subject {
        let parts = types.iter().zip(1..).map(|(&key_type, at)| (format!("p{at}"), key_type));
        Subject {
            cache: "cache".into(),
            dialect: self.dialect,
            key: KeyShape::composite(parts.collect()),
            query: Some(query.into()),
            keys_query: None,
            depends_on: Vec::new(),
        }
    }

    /// Looks up only what `names` asks for. A function whose name starts with `my_` is opaque.
    fn rules(&self, subject: &Subject) -> Result<CacheRules> {
        let mut catalog = self.catalog.clone();
        loop {
            let known = catalog.resolved.len() + catalog.functions.len();
            let Names { relations, functions } = names(subject, &catalog);
            for written in relations {
                let (last, schema) = written.0.split_last().unwrap();
                let found = name(&last.text.to_lowercase());
                let exists = catalog.relations.contains_key(&found)
                    && schema.iter().all(|schema| schema.text == "app");
                catalog.resolved.insert(written, exists.then_some(found));
            }
            for written in functions {
                let is_opaque = written.0.last().unwrap().text.starts_with("my_");
                let kind = if is_opaque { Function::Opaque } else { Function::ReadsNoTable };
                catalog.functions.insert(written, kind(String::new()));
            }
            if known == catalog.resolved.len() + catalog.functions.len() {
                return work_out(subject, &catalog);
            }
        }
    }

    fn of(&self, query: &str) -> CacheRules {
        self.rules(&self.subject(query)).unwrap_or_else(|error| panic!("{query}: {error:#}"))
    }

    /// Each line is a query, ` => ` and its [`outline`].
    #[track_caller]
    fn check(&self, cases: &str) {
        let cases = cases.trim().lines().map(|line| line.trim().split_once(" => ").unwrap());
        let wrong = cases.filter_map(|(query, expected)| {
            let found = outline(&self.of(query));
            (found != expected).then(|| format!("{query}\n  gives {found}\n  not   {expected}\n"))
        });
        let wrong: String = wrong.collect();
        assert!(wrong.is_empty(), "on {:?}:\n{wrong}", self.dialect);
    }
}

/// `shop.id=1` is direct to part 1, `shop.id>review=1` goes through `review`, and `shop!` clears.
fn outline(found: &CacheRules) -> String {
    let rule = |Rule { table, action, .. }: &Rule| {
        let table = &table.name;
        match action {
            Action::Direct(held) => {
                let held =
                    held.iter().map(|(part, column)| format!("{}={}", column.name, part + 1));
                format!("{table}.{}", Vec::from_iter(held).join(","))
            }
            Action::Reverse(query) => {
                let own = Vec::from_iter(query.matches.iter().map(|(_, own)| &*own.name)).join(",");
                let from = query.from.replace(['"', '`'], "");
                let through = from.split(' ').filter_map(|word| word.strip_prefix("app."));
                let parts = query.select.iter().map(|(part, _)| (part + 1).to_string());
                let (through, parts) = (Vec::from_iter(through), Vec::from_iter(parts));
                format!("{table}.{own}>{}={}", through.join(">"), parts.join(","))
            }
            Action::Clear(_) => format!("{table}!"),
            Action::Cascade => format!("{table}~"),
        }
    };
    let mut rules: Vec<_> = found.rules.iter().map(rule).collect();
    rules.sort();
    rules.dedup();
    rules.join(" ")
}
