//! The admin port, and who may reach either port.

use testbed::{Redis, wait_until};

use crate::{
    harness::{Client, Gateway, Origin, SECRET, Sqlite},
    shops,
};

#[test]
fn a_key_a_tag_and_a_cache_are_invalidated_for_every_gateway() {
    let (database, redis) = (Sqlite::create(shops::TABLES), Redis::start());
    // With no local tier, another process sees an invalidation at once.
    let config = shops::config(&database)
        .replace("\n        key =", "\nlocal_max_bytes = 0\nkey =")
        + &shops::redis_config(&redis);
    let (writer, reader) = (Gateway::start(&config), Gateway::start(&config));
    let paths = ["/shop/7", "/shop/8", "/product/7/tea", "/product/7/a%2Fb%20c", "/product/8/tea"];
    let read_all = || paths.map(|path| reader.get(path).json());
    for (target, expected) in [
        ("/cache/shop/007", &paths[..1]),
        ("/cache/shop", &paths[..2]),
        ("/cache/product/7/A%2FB%20C", &paths[3..4]),
        ("/tag/shop:7", &paths[2..4]),
        ("/tag/shop%3A007", &paths[2..4]),
        ("/tag/TEA@08", &paths[4..]),
        ("/tag/unused", &[]),
    ] {
        writer.admin("DELETE", "/cache/shop");
        writer.admin("DELETE", "/cache/product");
        let before = read_all();
        database
            .execute("UPDATE shop SET name = name || '!'; UPDATE product SET price = price + 1");
        assert_eq!(writer.admin("DELETE", target).status, 204);
        let after = read_all();
        let changed: Vec<_> = (0..5).filter(|&i| before[i] != after[i]).map(|i| paths[i]).collect();
        assert_eq!(changed, expected, "{target}");
    }
    assert_eq!(writer.logged("an invalidated tag fits no cache of this config")["tag"], "unused");
}

#[test]
fn a_mistyped_invalidation_changes_nothing() {
    let database = Sqlite::create(shops::TABLES);
    let gateway = Gateway::start(&shops::config(&database));
    gateway.get("/shop/7");
    for (method, path, problem) in [
        ("DELETE", "/cache/shop/", "400 bad-key"),
        ("DELETE", "/cache/shop?key=8", "400 bad-request"),
        ("DELETE", "/cache/shops/7", "404 unknown-cache"),
        ("DELETE", &format!("/tag/{}", "t".repeat(2000)), "400 bad-key"),
        ("DELETE", "/shop/7", "404 unknown-route"),
        ("GET", "/cache/shop/7", "405 method-not-allowed"),
        ("POST", "/healthz", "405 method-not-allowed"),
    ] {
        assert_eq!(gateway.admin(method, path).problem(), problem, "{path}");
    }
    assert_eq!(gateway.get("/shop/7").header("cache-status"), "floodwall; hit; detail=local");
}

#[test]
fn the_token_guards_changes_and_stats_but_not_probes() {
    let gateway =
        Gateway::start(&format!("admin_token = '${{SECRET}}'\n{}", Origin::start().config()));
    let mut client = Client::connect(gateway.admin_port);
    for (method, path, status) in [
        ("DELETE", "/cache/page/a", 204),
        ("DELETE", "/cache/page", 204),
        ("DELETE", "/cache/other", 404),
        ("DELETE", "/tag/a", 204),
        ("GET", "/stats", 200),
    ] {
        assert_eq!(client.request(method, path, &[]).header("www-authenticate"), "Bearer");
        for wrong in
            ["Bearer", "Bearer hunter2", &format!("Bearer {SECRET}x"), &format!("Basic {SECRET}")]
        {
            let reply = client.request(method, path, &[&format!("Authorization: {wrong}")]);
            assert_eq!(reply.problem(), "401 unauthorized");
        }
        let right = format!("Authorization: bearer {SECRET}");
        assert_eq!(client.request(method, path, &[&right]).status, status);
    }
    for path in ["/", "/healthz", "/readyz", "/metrics"] {
        assert_eq!(client.request("GET", path, &[]).status, 200, "{path}");
    }
    let page = client.request("GET", "/", &[]);
    assert_eq!(page.header("content-security-policy"), "frame-ancestors 'none'");
}

#[test]
fn both_ports_refuse_a_foreign_host() {
    let origin = Origin::start();
    origin.set("a", 200, "text/plain", "A");
    let gateway = Gateway::start(&format!("allowed_hosts = ['Cache.test']\n{}", origin.config()));
    for (port, path) in [(gateway.port, "/page/a"), (gateway.admin_port, "/metrics")] {
        let with_host =
            |host| Client::connect(port).request("GET", path, &[&format!("Host: {host}")]);
        for host in
            ["localhost", "LOCALHOST.:80", "127.0.0.2:1", "[::1]", "[::1]:80", "cache.TEST:80"]
        {
            assert_eq!(with_host(host).status, 200, "{host}");
        }
        for host in
            ["other.test", "127.0.0.1.other.test", "localhost.test:80", "192.0.2.1", "0.0.0.0", ""]
        {
            assert_eq!(with_host(host).problem(), "403 forbidden-host", "{host}");
        }
        for (head, status) in [
            (format!("GET {path} HTTP/1.0"), 200),
            (format!("GET {path} HTTP/1.1"), 400),
            (format!("GET {path} HTTP/1.1\r\nHost: localhost\r\nHost: other.test"), 400),
            (format!("GET http://other.test{path} HTTP/1.1\r\nHost: localhost"), 403),
        ] {
            let mut client = Client::connect(port);
            client.write(&format!("{head}\r\n\r\n"));
            assert_eq!(client.receive().status, status, "{head}");
        }
    }
}

#[test]
fn metrics_and_stats_count_what_happened() {
    let database = Sqlite::create(shops::TABLES);
    let gateway = Gateway::start(&shops::config(&database));
    for path in ["/shop/7", "/shop/7", "/shop/7", "/shop/x"] {
        gateway.get(path);
    }
    let metrics = gateway.admin("GET", "/metrics");
    for line in [
        "floodwall_local_hits_total{cache=\"shop\"} 2",
        "floodwall_loads_total{cache=\"shop\"} 1",
        "floodwall_load_seconds_bucket{cache=\"shop\",le=\"+Inf\"} 1",
        "floodwall_http_problems_total{type=\"bad-key\"} 1",
        "floodwall_http_connections{port=\"admin_listen\"} 1",
    ] {
        assert!(metrics.text().lines().any(|have| have == line), "{line}: {}", metrics.text());
    }
    assert_eq!(gateway.admin("GET", "/stats").json()["caches"][1]["local_hits"], 2);
}

#[test]
fn an_invalidation_lands_though_its_sender_hangs_up() {
    let (origin, redis) = (Origin::start(), Redis::start());
    let gateway =
        Gateway::start(&(origin.config() + "absent_ttl = '5m'\n" + &shops::redis_config(&redis)));
    let entries = || redis.query::<Vec<String>>(&["KEYS", "fw:test:page:key*"]).len();
    let paths = (0..20).map(|key| format!("/page/key{key}"));
    paths.clone().for_each(|path| drop(gateway.get(&path)));
    assert_eq!(entries(), 20);
    paths.for_each(|path| {
        Client::connect(gateway.admin_port).send("DELETE", &format!("/cache{path}"), &[])
    });
    wait_until("every entry is gone", || entries() == 0);
}
