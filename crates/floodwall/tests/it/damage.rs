//! Any bytes under one of Floodwall's names cost a load at most.

#[path = "../../src/fuzz.rs"]
mod fuzz;

use crate::support::*;
use floodwall::BloomFilter;
use redis::Commands;
use testbed::Redis;

/// Damages each key in turn. A reader then gets an answer, and after an invalidation the right one.
async fn survives_damage(redis: &Redis, shops: &Shops, db: &Db, names: &[String]) {
    let mut connection = redis.connection();
    for name in names {
        let mut sample = Vec::new();
        eventually("the key is stored", async || {
            read(shops, 7).await;
            sample = connection.get(name).unwrap();
            !sample.is_empty()
        })
        .await;
        for (round, bytes) in fuzz::damaged(&sample).take(150).enumerate() {
            let () = connection.set(name, &bytes).unwrap();
            // Damage can leave a well-formed entry that says something else.
            assert!(shops.get(&7).await.is_ok(), "{name}: {bytes:?}");
            db.set(7, &round.to_string());
            shops.invalidate(&7).await.unwrap();
            assert_eq!(read(shops, 7).await, round.to_string(), "{name}: {bytes:?}");
        }
    }
}

#[tokio::test]
async fn damaged_entries_and_tags() {
    let (redis, db) = (Redis::start(), Db::default());
    let wall = connected(patient(&redis.url())).await;
    let shops = db.behind(wall.cache("shop").local_max_bytes(0).tags(|_| ["t"]));
    let names = ["shop:7", "shop", "#tag:t", "#tags"].map(|name| format!("fw:app:{name}"));
    survives_damage(&redis, &shops, &db, &names).await;
}

#[tokio::test]
async fn a_damaged_filter_page() {
    let (redis, db) = (Redis::start(), Db::default());
    let wall = connected(patient(&redis.url())).await;
    let uncopied = wall.cache("shop").local_max_bytes(0);
    let shops = db.with_filter(uncopied, BloomFilter::expecting(10), 10, &Db::default());
    shops.filter_built().await;
    let page = (xxhash_rust::xxh3::xxh3_128(b"7") >> 64) as u8;
    survives_damage(&redis, &shops, &db, &[format!("fw:app:#filter:{{fw:app:shop}}:{page}")]).await;
}

#[tokio::test]
async fn random_bytes_are_a_miss() {
    let (redis, db) = (Redis::start(), Db::default());
    let shops = db.behind(connected(patient(&redis.url())).await.cache("shop"));
    let (mut connection, mut random) = (redis.connection(), fastrand::Rng::with_seed(1));
    for id in 0..300 {
        let mut bytes = vec![0; random.usize(0..200)];
        random.fill(&mut bytes);
        let bytes = [&b"FW\x01\x01"[..random.usize(..=4)], &bytes].concat();
        let () = connection.set(format!("fw:app:shop:{id}"), &bytes).unwrap();
        assert_eq!(read(&shops, id).await, "old", "{bytes:?}");
    }
    assert_eq!(db.loads(), 300);
}
