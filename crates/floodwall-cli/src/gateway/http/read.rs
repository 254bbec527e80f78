//! The read port: one key, or a batch.

use std::{
    mem,
    sync::{Arc, LazyLock},
};

use floodwall::{Cached, EntryState, Meta, Source};
use futures_util::future::try_join_all;
use hyper::{
    HeaderMap, Method, Response, StatusCode,
    header::{AGE, CACHE_CONTROL, CONTENT_TYPE, ETAG, HeaderName, HeaderValue, IF_NONE_MATCH},
    http::request::Parts,
};

use super::{Answer, Body, Problem, Routes, find_cache};
use crate::gateway::{endpoint::Endpoint, key::RowKey, value::Value, wiring::Gateway};

pub const CACHE_STATUS: HeaderName = HeaderName::from_static("cache-status");

/// `Age` for the first hour, so that a hit formats and allocates nothing.
static AGES: LazyLock<Vec<HeaderValue>> = LazyLock::new(|| {
    (0..=3600).map(|seconds| HeaderValue::from_static(seconds.to_string().leak())).collect()
});

pub struct Reads(pub Arc<Gateway>);

impl Routes for Reads {
    const OUTLIVES_CLIENT: bool = false;

    async fn answer(&self, request: &mut Parts) -> Answer {
        if !matches!(request.method, Method::GET | Method::HEAD) {
            return Err(Problem::only("GET, HEAD"));
        }
        let path = request.uri.path().strip_prefix('/').unwrap_or_default();
        let (endpoint, key) = find_cache(&self.0, path)?;
        let may_load = !listed(&request.headers, &CACHE_CONTROL)
            .any(|directive| directive.eq_ignore_ascii_case(b"only-if-cached"));
        // The rarer paths are boxed, so that a hit does not carry their futures around.
        let Some(key) = key else {
            let query = request.uri.query().unwrap_or_default();
            let (value, meta) = Box::pin(batch(endpoint, query, may_load)).await?;
            return Ok(respond(&mut request.headers, &value, meta));
        };
        let key = endpoint.key_in_path(key).map_err(Problem::bad_key)?;
        let found = match may_load {
            true => endpoint.cache.get(&key).await?,
            false => Box::pin(without_loading(endpoint, &key)).await?,
        };
        let value = found.ok_or_else(Problem::absent)?;
        Ok(respond(&mut request.headers, &value, Some(Cached::meta(&value))))
    }
}

async fn without_loading(
    endpoint: &Endpoint,
    key: &RowKey,
) -> Result<Option<Cached<Value>>, Problem> {
    if let Some(value) = endpoint.cache.get_if_cached(key).await? {
        return Ok(Some(value));
    }
    match endpoint.cache.inspect(key).await {
        Ok(entry) if entry.state == EntryState::Absent => Ok(None),
        _ => Err(Problem::not_cached()),
    }
}

/// The JSON array, and how its worst-served value was served.
async fn batch(
    endpoint: &Endpoint,
    query: &str,
    may_load: bool,
) -> Result<(Value, Option<Meta>), Problem> {
    let keys = batch_keys(endpoint, query)?;
    let found = match may_load {
        true => endpoint.cache.get_many(&keys).await?,
        false => try_join_all(keys.iter().map(|key| without_loading(endpoint, key))).await?,
    };
    let limit = endpoint.max_result_bytes;
    if found.iter().flatten().map(|value| value.body.len()).sum::<usize>() > limit {
        return Err(Problem::batch_too_large(format!(
            "together the values pass `max_result_bytes`, which is {limit}; ask for fewer keys"
        )));
    }
    let mut array = Vec::new();
    for value in &found {
        array.push(if array.is_empty() { b'[' } else { b',' });
        match value {
            Some(value) => value.embed(&mut array).ok_or_else(Problem::not_text)?,
            None => array.extend_from_slice(b"null"),
        }
    }
    array.push(b']');

    let metas = || found.iter().flatten().map(Cached::meta);
    let rank =
        |meta: &Meta| (meta.stale, meta.source == Source::Loader, meta.source == Source::Redis);
    let mut worst = metas().max_by_key(rank);
    if let Some(worst) = &mut worst {
        worst.age = metas().map(|meta| meta.age).max().unwrap_or_default();
    }
    Ok((Value::json(array.into()), worst))
}

fn batch_keys(endpoint: &Endpoint, query: &str) -> Result<Vec<RowKey>, Problem> {
    let parameters = query.split('&').filter(|parameter| !parameter.is_empty());
    let values: Option<Vec<_>> =
        parameters.map(|parameter| parameter.strip_prefix("key=")).collect();
    let values = values.filter(|values| !values.is_empty()).ok_or_else(|| {
        Problem::bad_request("ask for /CACHE/KEY, or /CACHE?key=1&key=2 with no other parameter")
    })?;
    if values.len() > endpoint.max_batch_keys {
        return Err(Problem::batch_too_large(format!(
            "ask for at most {} keys at once, or raise `max_batch_keys`",
            endpoint.max_batch_keys
        )));
    }
    let key = |(index, value): (usize, &str)| {
        endpoint
            .key_in_query(value)
            .map_err(|why| Problem::bad_key(format!("key {}: {why}", index + 1)))
    };
    values.into_iter().enumerate().map(key).collect()
}

/// Takes over the request's header map, which hyper then keeps for the next request.
fn respond(request_headers: &mut HeaderMap, value: &Value, meta: Option<Meta>) -> Response<Body> {
    let is_unchanged = listed(request_headers, &IF_NONE_MATCH)
        .any(|tag| tag == b"*" || tag.strip_prefix(b"W/").unwrap_or(tag) == value.etag.as_bytes());
    let mut headers = mem::take(request_headers);
    headers.clear();
    let mut response = Response::new(Body::default());
    if is_unchanged {
        *response.status_mut() = StatusCode::NOT_MODIFIED;
    } else {
        response.body_mut().0 = value.body.clone();
        headers.insert(CONTENT_TYPE, value.content_type.clone());
    }
    headers.insert(ETAG, value.etag.clone());
    // No invalidation reaches a cache further out, so it must ask each time.
    headers.insert(CACHE_CONTROL, const { HeaderValue::from_static("no-cache") });
    headers.insert(CACHE_STATUS, cache_status(meta));
    if let Some(Meta { age, .. }) = meta {
        let seconds = age.as_secs();
        headers.insert(AGE, AGES.get(seconds as usize).cloned().unwrap_or_else(|| seconds.into()));
    }
    *response.headers_mut() = headers;
    response
}

/// RFC 9211. The library does not say whether an absence was remembered or just loaded.
fn cache_status(meta: Option<Meta>) -> HeaderValue {
    match meta.map(|meta| (meta.stale, meta.source)) {
        None => const { HeaderValue::from_static("floodwall; detail=absent") },
        Some((true, _)) => const { HeaderValue::from_static("floodwall; hit; detail=stale") },
        Some((_, Source::Local)) => {
            const { HeaderValue::from_static("floodwall; hit; detail=local") }
        }
        Some((_, Source::Redis)) => {
            const { HeaderValue::from_static("floodwall; hit; detail=redis") }
        }
        Some(_) => const { HeaderValue::from_static("floodwall; fwd=miss") },
    }
}

/// The members of a comma-separated header, over all its lines.
fn listed<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> impl Iterator<Item = &'a [u8]> + use<'a> {
    let lines = headers.get_all(name).into_iter();
    lines.flat_map(|line| line.as_bytes().split(|&byte| byte == b',')).map(<[u8]>::trim_ascii)
}
