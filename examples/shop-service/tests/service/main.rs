//! An exclusive SQLite lock is the gate that holds a loader, and its lease in Redis shows that it
//! has begun. A row changed behind the service's back shows which entries were reloaded.

mod harness;

use harness::{Database, Service};
use std::thread;
use testbed::{Proxy, Redis, wait_until};

const BANNER: &str = "Tea for only 400 cents";

fn stocked(redis_url: Option<&str>) -> (Database, Service) {
    let mut database = Database::new();
    let service = Service::start(&database, redis_url);
    database.run("INSERT INTO product VALUES (1,1,'Tea',400), (1,2,'Pot',900), (2,1,'Jam',600)");
    (database, service)
}

fn holds(redis: &Redis, entry: &str) -> bool {
    redis.query(&["EXISTS", &format!("fw:shop:{entry}")])
}

#[test]
fn a_commit_reaches_this_process_at_once_and_then_the_others() {
    let redis = Redis::start();
    let (database, writer) = stocked(Some(&redis.url()));
    let reader = Service::start(&database, Some(&redis.url()));
    for service in [&writer, &reader] {
        assert_eq!(service.prices(1), [400, 900]);
        assert_eq!(service.banner(1), BANNER);
    }

    writer.save(1, 2, "Pot", 800);
    writer.save(1, 3, "Cook's spoon", 100);
    assert_eq!(writer.prices(1), [400, 800, 100]);
    assert_eq!(writer.banner(1), "Cook's spoon for only 100 cents");
    wait_until("the reader sees both writes", || reader.prices(1) == [400, 800, 100]);
}

#[test]
fn a_list_reloads_only_the_product_that_was_saved() {
    let redis = Redis::start();
    for redis_url in [Some(redis.url().as_str()), None] {
        let (mut database, service) = stocked(redis_url);
        assert_eq!(service.prices(1), [400, 900]);
        database.run("UPDATE product SET cents = 1");
        service.save(1, 2, "Pot", 800);
        assert_eq!(service.prices(1), [400, 800]);
        assert!(service.prices(9).is_empty());
    }
    assert!(["product-ids:1", "product:1:1", "product:1:2"].iter().all(|key| holds(&redis, key)));
}

#[test]
fn a_sale_invalidates_every_cache_of_one_tenant_only() {
    let redis = Redis::start();
    let (mut database, service) = stocked(Some(&redis.url()));
    assert_eq!((service.prices(1), service.prices(2)), (vec![400, 900], vec![600]));
    assert_eq!(service.banner(1), BANNER);
    database.run("INSERT INTO product VALUES (1,3,'Urn',5000), (2,2,'Bun',50)");

    service.start_sale(1);
    assert_eq!((service.prices(1), service.prices(2)), (vec![200, 450, 2500], vec![600]));
    assert_eq!(service.banner(1), "Tea for only 200 cents");
}

#[test]
fn a_banner_that_is_being_loaded_gives_the_default_in_every_process() {
    let redis = Redis::start();
    let (mut database, service) = stocked(Some(&redis.url()));
    let other = Service::start(&database, Some(&redis.url()));
    database.run("BEGIN EXCLUSIVE");
    thread::scope(|scope| {
        let first = scope.spawn(|| service.banner(1));
        wait_until("the load has its lease", || holds(&redis, "banner:1"));
        assert_eq!([service.banner(1), other.banner(1)], ["Welcome"; 2]);
        database.run("ROLLBACK");
        assert_eq!(first.join().unwrap(), BANNER);
    });
    assert_eq!(service.banner(1), BANNER);
}

#[test]
fn either_signal_lets_a_running_request_finish() {
    for signal in ["TERM", "INT"] {
        let redis = Redis::start();
        let (mut database, mut service) = stocked(Some(&redis.url()));
        database.run("BEGIN EXCLUSIVE");
        thread::scope(|scope| {
            let request = scope.spawn(|| service.prices(1));
            wait_until("the load has its lease", || holds(&redis, "product-ids:1"));
            service.signal(signal);
            service.wait_for_log("finishing requests");
            database.run("ROLLBACK");
            assert_eq!(request.join().unwrap(), [400, 900]);
        });
        assert!(service.exits_cleanly());
    }
}

#[test]
fn shutdown_delivers_an_invalidation_that_missed_redis() {
    let redis = Redis::start();
    let link = Proxy::start(redis.port());
    let (database, mut service) = stocked(Some(&link.url()));
    assert_eq!(service.prices(1), [400, 900]);
    wait_until("the product is stored", || holds(&redis, "product:1:1"));

    link.cut();
    service.save(1, 1, "Tea", 300);
    service.signal("TERM");
    service.wait_for_log("delivering invalidations");
    link.heal();
    assert!(service.exits_cleanly());
    assert_eq!(Service::start(&database, Some(&redis.url())).prices(1), [300, 900]);
}
