//! Mistakes get an error that names the fix.

use crate::support::*;
use floodwall::{BloomFilter, CacheBuilder, Error, FOREVER, WhenDown};
use std::convert::Infallible;
use testbed::Redis;

#[track_caller]
pub fn assert_config_error<T>(outcome: Result<T, Error>, fix: &str) {
    let error = outcome.err().unwrap_or_else(|| panic!("accepted, but should say {fix:?}"));
    assert_eq!(error.kind(), ErrorKind::Config);
    assert!(error.to_string().contains(fix), "{error}");
    assert!(!format!("{error:?}").contains("hunter2"), "{error:?}");
}

#[test]
fn bad_cache_settings_are_named() {
    let cache = |name| Floodwall::in_memory().cache::<i64, String>(name);
    let filtered = |filter| {
        cache("shop").bloom_filter(filter, futures_util::stream::empty::<Result<i64, Infallible>>)
    };
    let cases: [(CacheBuilder<_, _>, _); 13] = [
        (cache("a:b"), "letters, digits"),
        (cache(""), "letters, digits"),
        (cache("shop").ttl(Duration::ZERO), "`ttl`"),
        (cache("shop").jitter(10.0), "`jitter`"),
        (cache("shop").jitter(f64::NAN), "`jitter`"),
        (cache("shop").ttl(FOREVER).absent_ttl(FOREVER), "`absent_ttl`"),
        (cache("shop").load_timeout(Duration::ZERO), "`load_timeout`"),
        (cache("shop").stale_if_error(secs(1)).wait_timeout(ms(500)), "`soft_timeout`"),
        (cache("shop").refresh_every(secs(600)), "shorter than `ttl`"),
        (cache("shop").max_concurrent_loads(0), "`max_concurrent_loads`"),
        (cache("shop").local_max_bytes(0), "nowhere to cache"),
        (filtered(BloomFilter::expecting(1).false_positive_rate(0.0)), "`false_positive_rate`"),
        (filtered(BloomFilter::expecting(1)).tags(|_| ["all"]), "both `tags` and a `bloom_filter`"),
    ];
    for (builder, fix) in cases {
        assert_config_error(builder.loader_with(Db::default(), Db::find), fix);
    }
}

#[tokio::test]
async fn bad_shared_settings_are_named() {
    let builder = Floodwall::builder;
    for (builder, fix) in [
        (builder().max_concurrent_loads(0), "`max_concurrent_loads`"),
        (builder().max_load_rate(-1.0), "`max_load_rate`"),
        (builder().when_redis_is_down(WhenDown::LoadAtRate(0.0)), "outage rate"),
        (builder().lease(ms(1)), "`lease`"),
        (builder().redis_timeout(Duration::ZERO), "`redis_timeout`"),
        (builder().outage_ttl(Duration::ZERO), "`outage_ttl`"),
    ] {
        assert_config_error(builder.connect().await, fix);
    }
}

#[tokio::test]
async fn a_bad_url_or_password_is_refused_without_printing_the_password() {
    let redis = Redis::start_with(&["--requirepass", "right"]);
    let at = format!("127.0.0.1:{}", redis.port());
    for (url, fix) in [
        (at.clone(), "redis://"),
        (format!("http://:hunter2@{at}"), "redis://"),
        (format!("redis://:hunter2@{at}/zero"), "database number"),
        (format!("redis://:hunter2/x@{at}"), "percent-encoded"),
        (format!("redis+sentinel://:hunter2@{at}"), "Sentinel group"),
        (format!("redis://:hunter2@{at}"), "password"),
        (format!("redis://{at}"), "password"),
        (format!("redis://:right@{at}/99"), "database"),
    ] {
        assert_config_error(Floodwall::connect(&url, "app").await, fix);
    }
    let url = format!("redis://:hunter2@{at}");
    assert_config_error(Floodwall::builder().redis(&url).connect().await, "`namespace`");
    assert_config_error(Floodwall::connect(&url, &url).await, "a namespace must be");
}

#[test]
fn a_name_has_one_type_and_one_loader() {
    let wall = Floodwall::in_memory();
    let shops = Db::default().behind(wall.cache("shop"));
    assert_config_error(
        wall.cache("shop").loader_with(Db::default(), Db::find),
        "clone its handle",
    );
    drop(shops);
    assert_config_error(
        wall.cache("shop").loader(async |_: i64| Ok::<Option<u8>, Infallible>(None)),
        "another name",
    );
    assert!(wall.cache("shop").loader_with(Db::default(), Db::find).is_ok());
}

#[tokio::test]
async fn an_oversize_key_is_refused_by_every_verb() {
    let lengths = Floodwall::in_memory()
        .cache("length")
        .loader(async |key: String| Ok::<_, Infallible>(Some(key.len())))
        .unwrap();
    assert_eq!(*lengths.get(&"k".repeat(1024)).await.unwrap().unwrap(), 1024);
    let key = "k".repeat(1025);
    let written = lengths.invalidate_after(&key, async { Ok::<_, ()>("committed") }).await;
    assert_eq!(written.result, Ok("committed"));
    let reads = [lengths.get(&key).await.map(drop), lengths.get_many([&key]).await.map(drop)];
    for outcome in reads.into_iter().chain([
        lengths.invalidate(&key).await,
        lengths.refresh(&key).await,
        written.invalidation,
    ]) {
        let error = outcome.unwrap_err();
        assert!(
            error.kind() == ErrorKind::InvalidKey && error.to_string().contains("`max_key_bytes`")
        );
    }
}

#[tokio::test]
async fn the_longest_durations_overflow_nothing() {
    let site = Site::standalone();
    let wall = connected(site.builder().outage_ttl(FOREVER).redis_timeout(FOREVER)).await;
    let builder = wall
        .cache("shop")
        .ttl(FOREVER)
        .stale_if_error(FOREVER)
        .stale_while_revalidate(FOREVER)
        .tags(|_| ["all"]);
    let shops = Db::default()
        .behind(builder.load_timeout(FOREVER).wait_timeout(FOREVER).local_max_bytes(usize::MAX));
    copy_locally(&shops, 7).await;
    assert_eq!(site.query::<i64>(&["TTL", "fw:app:shop:7"]), -1);
    assert!(wall.shutdown(FOREVER).await.is_clean());
}
