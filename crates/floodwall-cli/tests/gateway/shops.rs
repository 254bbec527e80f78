//! The tables and caches that most tests share.

use testbed::Redis;

use crate::harness::Sqlite;

pub const TABLES: &str = "BEGIN;
    CREATE TABLE shop (id INTEGER PRIMARY KEY, name TEXT);
    INSERT INTO shop VALUES (7, 'Seven'), (8, 'Eight'), (-1, 'Minus');
    CREATE TABLE product (shop INTEGER, code TEXT, price INTEGER);
    INSERT INTO product VALUES (7, 'tea', 3), (7, 'a/b c', 4), (8, 'tea', 5);
    COMMIT;";

/// Ends in the table of `shop`, so that its settings can follow.
pub fn config(database: &Sqlite) -> String {
    database.config()
        + "[cache.product]
        query = 'SELECT shop, code, price FROM product WHERE shop = ? AND code = ?'
        key = [{ name = 'shop', type = 'integer' }, { name = 'code', type = 'lowercase' }]
        tags = ['shop:{shop}', '{code}@{shop}']

        [cache.shop]
        query = 'SELECT id, name FROM shop WHERE id = ?'
        key = 'integer'
        keys_query = 'SELECT id FROM shop'
        "
}

/// With timeouts that a loaded machine does not reach. Settings can follow it.
pub fn redis_config(redis: &Redis) -> String {
    let url = redis.url();
    format!(
        "[redis]\nurl = '{url}'\nnamespace = 'test'\nredis_timeout = '5s'\noutage_ttl = '10s'\n"
    )
}
