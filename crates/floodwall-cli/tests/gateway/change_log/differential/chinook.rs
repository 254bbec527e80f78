//! The same on the Chinook sample database (github.com/lerocha/chinook-database):
//!
//! ```text
//! CHINOOK=/directory/of/its/scripts cargo test --test gateway chinook -- --ignored --nocapture
//! ```

use std::{env, fs, path::Path};

use heck::ToSnakeCase;
use testbed::Redis;

use super::{database::Database, entries::Entries, stay_right};

#[test]
#[ignore = "needs CHINOOK, the directory of the sample's scripts"]
fn chinook_is_followed() {
    follow(&Database::postgres(false), "Chinook_PostgreSql.sql", in_snake_case);
    follow(&Database::postgres(true), "Chinook_PostgreSql.sql", in_snake_case);
    follow(&Database::mariadb(), "Chinook_MySql.sql", str::to_owned);
    follow(&Database::sqlite(), "Chinook_Sqlite.sql", str::to_owned);
}

fn follow(database: &Database, script: &str, spell: fn(&str) -> String) {
    let directory = env::var("CHINOOK").expect("CHINOOK names the directory of the scripts");
    let script = fs::read_to_string(Path::new(&directory).join(script)).unwrap();
    // What comes before makes a database of its own.
    database.create(&script[script.find("CREATE TABLE").unwrap()..]);
    let shapes = spell(include_str!("chinook.queries")).leak();
    let entries = Entries::serve(database, shapes, Some(Redis::start()), true);
    stay_right(entries, &spell(include_str!("chinook.sql")));
}

/// Respells the names that are like `TrackId`.
fn in_snake_case(sql: &str) -> String {
    let words = sql.split_inclusive(|c: char| !c.is_alphabetic()).map(|piece| {
        let word = piece.trim_end_matches(|c: char| !c.is_alphabetic());
        let is_name = word.starts_with(char::is_uppercase) && word.contains(char::is_lowercase);
        if is_name { word.to_snake_case() + &piece[word.len()..] } else { piece.to_owned() }
    });
    words.collect()
}
