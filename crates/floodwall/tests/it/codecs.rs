//! Keys and values on their way through Redis.

use crate::support::*;
use floodwall::{
    BoxError, Cache, Key, KeyWriter,
    codec::{Codec, Json, MessagePack, Postcard},
};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, convert::Infallible, fmt::Debug};

fn constant<K, V>(wall: &Floodwall, name: &str, codec: impl Codec<V>, value: V) -> Cache<K, V>
where
    K: Key + Clone + Send + Sync + 'static,
    V: Clone + Send + Sync + 'static,
{
    wall.cache(name)
        .codec(codec)
        .loader_with(value, async |value, _| Ok::<_, Infallible>(Some(value)))
        .unwrap()
}

/// Where a second process got the value from. It must be unchanged either way.
async fn second_read<V: Clone + Debug + Send + Sync + 'static>(
    site: &Site,
    codec: impl Codec<V> + Clone,
    value: V,
) -> Source {
    site.flush();
    let mut source = Source::Loader;
    for _ in 0..2 {
        let found = constant(&site.process().await, "value", codec.clone(), value.clone())
            .get(&())
            .await
            .unwrap()
            .unwrap();
        assert_eq!(format!("{found:?}"), format!("{value:?}"));
        source = Cached::meta(&found).source;
    }
    source
}

#[derive(Clone, Debug, Serialize, Deserialize)]
enum Shape {
    Unit,
    Pair(i8, char),
    Named { inner: Option<Box<Shape>> },
}

#[tokio::test]
async fn the_default_codec_keeps_floats_bytes_and_any_map_key() {
    let floats = [f64::NAN, f64::NEG_INFINITY, -0.0, 0.1 + 0.2];
    let shapes = [Shape::Pair(-1, 'é'), Shape::Named { inner: Some(Shape::Unit.into()) }];
    let value = (
        floats,
        0.1f32,
        vec![0u8, 255],
        BTreeMap::from([((1, false), u64::MAX)]),
        i128::MIN,
        shapes,
        "店\0".to_owned(),
    );
    let site = Site::standalone();
    assert_eq!(second_read(&site, MessagePack, value.clone()).await, Source::Redis);
    assert_eq!(second_read(&site, Postcard, value).await, Source::Redis);
    assert_eq!(second_read(&site, Json, (0.1 + 0.2, u64::MAX, Some(1))).await, Source::Redis);
}

#[tokio::test]
async fn a_value_that_a_codec_would_change_is_not_stored() {
    #[derive(Clone, Debug, Serialize, Deserialize)]
    struct Sparse {
        #[serde(skip_serializing_if = "Option::is_none")]
        first: Option<u8>,
        second: u8,
    }
    let site = Site::standalone();
    let nested = vec![Some(None::<u8>)];
    assert_eq!(second_read(&site, MessagePack, nested.clone()).await, Source::Loader);
    assert_eq!(
        second_read(&site, MessagePack, Some(serde_json::Value::Null)).await,
        Source::Loader
    );
    assert_eq!(second_read(&site, Json, nested.clone()).await, Source::Loader);
    assert_eq!(second_read(&site, Json, Some(f64::NAN)).await, Source::Loader);
    assert_eq!(
        second_read(&site, Postcard, Sparse { first: None, second: 0 }).await,
        Source::Loader
    );
    assert_eq!(second_read(&site, Postcard, nested).await, Source::Redis);
}

#[tokio::test]
async fn a_users_codec_needs_no_serde() {
    #[derive(Clone, Debug)]
    struct Raw(Vec<u8>);
    #[derive(Clone)]
    struct Verbatim;
    impl Codec<Raw> for Verbatim {
        fn encode(&self, value: &Raw, out: &mut Vec<u8>) -> Result<(), BoxError> {
            out.extend(&value.0);
            Ok(())
        }
        fn decode(&self, bytes: &[u8]) -> Result<Raw, BoxError> {
            Ok(Raw(bytes.into()))
        }
    }
    let site = Site::standalone();
    for bytes in [vec![], vec![7; 3 << 20]] {
        assert_eq!(second_read(&site, Verbatim, Raw(bytes)).await, Source::Redis);
    }
}

#[tokio::test]
async fn one_codec_never_reads_anothers_bytes() {
    let site = Site::standalone();
    constant(&site.process().await, "value", Json, 1u8).get(&()).await.unwrap();
    assert_eq!(
        *constant(&site.process().await, "value", Postcard, 1u8).get(&()).await.unwrap().unwrap(),
        1
    );
}

#[tokio::test]
async fn every_kind_of_key_has_a_readable_name_that_a_del_reaches() {
    async fn check<K: Key + Clone + Send + Sync + 'static>(site: &Site, key: K, text: &str) {
        let cache = constant(&site.process().await, "any", MessagePack, 0);
        eventually("it is local", async || {
            Cached::meta(&cache.get(&key).await.unwrap().unwrap()).source == Source::Local
        })
        .await;
        assert!(site.query::<bool>(&["DEL", &format!("fw:app:any:{text}")]), "{text}");
        eventually("the copy is gone", async || cache.stats().local_entries == 0).await;
    }
    #[derive(Clone)]
    struct Page(u8, &'static str);
    impl Key for Page {
        fn write(&self, parts: &mut KeyWriter) {
            parts.push(&self.0).push(self.1);
        }
    }
    let site = Site::standalone();
    check(&site, -7, "-7").await;
    check(&site, u64::MAX, "18446744073709551615").await;
    for text in ["", "007", "a:b {c}\r\n店"] {
        check(&site, text.to_owned(), text).await;
    }
    check(&site, uuid::Uuid::from_u128(0xAB), "00000000-0000-0000-0000-0000000000ab").await;
    check(&site, (1, "a:b".to_owned()), r"1:a\:b").await;
    check(&site, Page(2, "en"), "2:en").await;
}

#[tokio::test]
async fn a_cached_value_stands_in_for_the_value() {
    let names =
        constant::<String, _>(&Floodwall::in_memory(), "name", MessagePack, vec!["a".to_owned()]);
    let found = names.get("by a str").await.unwrap().unwrap();
    names.invalidate("by a str").await.unwrap();
    assert_eq!((found.len(), serde_json::to_string(&found).unwrap().as_str()), (1, r#"["a"]"#));
    assert_eq!(*Cached::into_arc(found.clone()), Cached::into_owned(found));
}
