//! The read port: one key, or a batch.

use std::{
    mem,
    sync::{Arc, LazyLock, Mutex, PoisonError},
};

use floodwall::{Cached, EntryState};
use futures_util::{TryStreamExt, stream::FuturesUnordered};
use hyper::{
    HeaderMap, Method, Response, StatusCode,
    header::{AGE, CACHE_CONTROL, CONTENT_TYPE, ETAG, HeaderValue, IF_NONE_MATCH},
    http::request::Parts,
};

use super::{
    body::Body,
    cache_status::{CACHE_STATUS, Served},
    outbox::Outbox,
    problem::Problem,
    routes::{Answer, Routes, find_cache},
};
use crate::gateway::{
    endpoint::Endpoint,
    header_list::listed,
    key::{BadKey, RowKey},
    source::Source,
    trace::{TRACE, Trace},
    value::Value,
    wiring::Gateway,
};

/// `Age` for the first hour, so that a hit formats and allocates nothing.
static AGES: LazyLock<Vec<HeaderValue>> = LazyLock::new(|| {
    (0..=3600).map(|seconds| HeaderValue::from_static(seconds.to_string().leak())).collect()
});

pub struct Reads(pub Arc<Gateway>, pub Outbox);

impl Routes for Reads {
    const OUTLIVES_CLIENT: bool = false;

    async fn answer(&self, request: &mut Parts) -> Answer {
        if !matches!(request.method, Method::GET | Method::HEAD) {
            return Err(Problem::reads_only());
        }
        let path = request.uri.path().strip_prefix('/').unwrap_or_default();
        let (endpoint, key) = find_cache(&self.0, path)
            .map_err(|unknown| on_the_wrong_port(path).unwrap_or(unknown))?;
        let may_load = !listed(&request.headers, &CACHE_CONTROL)
            .any(|directive| directive.eq_ignore_ascii_case(b"only-if-cached"));
        let trace = match endpoint.source {
            Source::Origin(_) => Trace::of(&request.headers),
            Source::Sql(_) => None,
            Source::Library => {
                let detail = "this cache has no query or origin; only the library reads it";
                return Err(Problem::unknown_route(detail));
            }
        };
        // The rarer paths are boxed, so that a hit does not carry their futures around.
        let Some(key) = key else {
            let query = request.uri.query().unwrap_or_default();
            let batch = Box::pin(batch(endpoint, query, may_load, &self.1));
            let (value, served) = match trace {
                Some(trace) => TRACE.scope(trace, batch).await?,
                None => batch.await?,
            };
            return respond(&mut request.headers, &value, served, &self.1);
        };
        // Ignoring it would answer `/products/7?page=2` with the first page.
        if let Some(query) = request.uri.query().filter(|query| !query.is_empty()) {
            return Err(Problem::bad_request(match key_parameters(query) {
                Some(_) if key.is_empty() => "drop the `/` before the `?`",
                _ => {
                    "/CACHE/KEY takes no parameter; make it a part of the cache's `key`, \
                      or write a `?` in a key as %3F"
                }
            }));
        }
        let key = endpoint.key_in_path(key)?;
        let found = match (may_load, trace) {
            (true, None) => endpoint.cache.get(&key).await?,
            (true, Some(trace)) => TRACE.scope(trace, endpoint.cache.get(&key)).await?,
            (false, _) => Box::pin(without_loading(endpoint, &key)).await?,
        };
        let served = Served::default().and(found.as_ref().map(Cached::meta));
        let value =
            found.as_deref().or(endpoint.empty_list.as_ref()).ok_or_else(Problem::absent)?;
        respond(&mut request.headers, value, served, &self.1)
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
        Ok(entry) if matches!(entry.state, EntryState::Absent | EntryState::Filtered) => Ok(None),
        _ => Err(Problem::not_cached()),
    }
}

async fn batch(
    endpoint: &Endpoint,
    query: &str,
    may_load: bool,
    outbox: &Outbox,
) -> Result<(Value, Served), Problem> {
    let keys = batch_keys(endpoint, query)?;
    let limit = endpoint.max_result_bytes;
    let too_large = || {
        Problem::batch_too_large(format!(
            "together the values pass `max_result_bytes`, which is {limit}; ask for fewer keys"
        ))
    };
    // Each value is counted as it arrives, and the rest are dropped at the limit.
    let tally = Mutex::new((0, Vec::new()));
    let count = |value: &Value| {
        let (bytes, held) = &mut *tally.lock().unwrap_or_else(PoisonError::into_inner);
        *bytes += value.body.len();
        if *bytes >= limit {
            return Err(too_large());
        }
        held.push(outbox.hold(&value.body)?);
        Ok(())
    };
    let found = match may_load && endpoint.has_batch_query {
        true => endpoint.cache.get_many_checked(&keys, count).await?,
        false => one_by_one(endpoint, &keys, may_load, count).await?,
    };
    let mut array = Vec::new();
    for value in &found {
        array.push(if array.is_empty() { b'[' } else { b',' });
        match value.as_deref().or(endpoint.empty_list.as_ref()) {
            Some(value) => value.embed(&mut array).ok_or_else(Problem::not_text)?,
            None => array.extend_from_slice(b"null"),
        }
        if array.len() >= limit {
            return Err(too_large());
        }
    }
    array.push(b']');

    let metas = found.iter().map(|value| value.as_ref().map(Cached::meta));
    Ok((Value::json(array.into()), metas.fold(Served::default(), Served::and)))
}

async fn one_by_one(
    endpoint: &Endpoint,
    keys: &[RowKey],
    may_load: bool,
    count: impl Fn(&Value) -> Result<(), Problem>,
) -> Result<Vec<Option<Cached<Value>>>, Problem> {
    let read = |(place, key)| async move {
        let value = match may_load {
            true => endpoint.cache.get(key).await?,
            false => without_loading(endpoint, key).await?,
        };
        Ok::<_, Problem>((place, value))
    };
    let mut reads: FuturesUnordered<_> = keys.iter().enumerate().map(read).collect();
    let mut found: Vec<_> = keys.iter().map(|_| None).collect();
    while let Some((place, value)) = reads.try_next().await? {
        value.as_deref().map_or(Ok(()), &count)?;
        found[place] = value;
    }
    Ok(found)
}

fn batch_keys(endpoint: &Endpoint, query: &str) -> Result<Vec<RowKey>, Problem> {
    let values = key_parameters(query).ok_or_else(|| {
        Problem::bad_request("ask for /CACHE/KEY, or /CACHE?key=1&key=2 with no other parameter")
    })?;
    if values.len() > endpoint.max_batch_keys {
        return Err(Problem::batch_too_large(format!(
            "ask for at most {} keys at once, or raise `max_batch_keys`",
            endpoint.max_batch_keys
        )));
    }
    let key = |(value, number): (&str, usize)| {
        endpoint.key_in_query(value).map_err(|why| BadKey(format!("key {number}: {why}")).into())
    };
    values.into_iter().zip(1..).map(key).collect()
}

/// The values, still encoded, if there is a `key=` and nothing else.
fn key_parameters(query: &str) -> Option<Vec<&str>> {
    let parameters = query.split('&').filter(|parameter| !parameter.is_empty());
    let values: Option<Vec<_>> =
        parameters.map(|parameter| parameter.strip_prefix("key=")).collect();
    values.filter(|values| !values.is_empty())
}

/// For a path that names no cache.
fn on_the_wrong_port(path: &str) -> Option<Problem> {
    let detail = "this route is on the admin port, `admin_listen`; here, ask for /CACHE/KEY";
    let first = path.split('/').next().unwrap_or_default();
    matches!(first, "" | "cache" | "tag" | "stats" | "healthz" | "readyz" | "metrics")
        .then(|| Problem::unknown_route(detail))
}

/// Takes over the request's header map, which hyper then keeps for the next request.
fn respond(
    request_headers: &mut HeaderMap,
    value: &Value,
    served: Served,
    outbox: &Outbox,
) -> Answer {
    let is_unchanged = listed(request_headers, &IF_NONE_MATCH)
        .any(|tag| tag == b"*" || tag.strip_prefix(b"W/").unwrap_or(tag) == value.etag.as_bytes());
    let mut headers = mem::take(request_headers);
    headers.clear();
    let mut response = Response::new(Body::default());
    if is_unchanged {
        *response.status_mut() = StatusCode::NOT_MODIFIED;
    } else {
        response.body_mut().0 = outbox.hold(&value.body)?;
        headers.insert(CONTENT_TYPE, value.content_type.clone());
    }
    headers.insert(ETAG, value.etag.clone());
    // No invalidation reaches a cache further out, so it must ask each time.
    headers.insert(CACHE_CONTROL, const { HeaderValue::from_static("no-cache") });
    headers.insert(CACHE_STATUS, served.header());
    if let Some(seconds) = served.age {
        headers.insert(AGE, AGES.get(seconds as usize).cloned().unwrap_or_else(|| seconds.into()));
    }
    *response.headers_mut() = headers;
    Ok(response)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        fuzz,
        gateway::key::{KeyShape, KeyType},
    };

    #[test]
    fn any_query_string_gives_the_keys_that_a_url_library_finds() {
        let (shape, mut accepted) = (KeyShape::single(KeyType::Text), 0);
        fuzz::cases(20_000, |rng| {
            let query = fuzz::text(rng, "&key=|&key=|key=|&|=|+|%2|%26|%C3%A9|%FF|/|7", 6);
            let Some(values) = key_parameters(&query) else { return };
            let pairs: Vec<_> = url::form_urlencoded::parse(query.as_bytes()).collect();
            assert_eq!(values.len(), pairs.len(), "{query:?}");
            for (value, (name, expected)) in values.into_iter().zip(pairs) {
                let key = shape.in_query(value).ok().map(|key| key.to_string());
                let is_utf8 = !expected.contains(char::REPLACEMENT_CHARACTER);
                assert_eq!(
                    (&*name, key.as_deref()),
                    ("key", is_utf8.then_some(&*expected)),
                    "{query:?}"
                );
            }
            accepted += 1;
        });
        assert!(accepted > 2000, "{accepted}");
    }

    #[test]
    fn only_a_list_with_the_etag_or_a_star_gets_304() {
        let value = Value::json("7".into());
        let etag = value.etag.to_str().unwrap();
        let status = |lines: &[&str]| {
            let lines = lines.iter().map(|line| Some((IF_NONE_MATCH, line.parse().ok()?)));
            let mut headers: HeaderMap = lines.collect::<Option<_>>()?;
            Some(
                respond(&mut headers, &value, Served::default(), &Outbox::new(0))
                    .ok()?
                    .status()
                    .as_u16(),
            )
        };
        fuzz::cases(5000, |rng| {
            let others = fuzz::text(
                rng,
                &format!("\"|,| |W/|\"a\"|{}", etag.trim_matches('"').split_at(15).0),
                6,
            );
            let Some(unmatched) = status(&[&others]) else { return };
            assert_eq!(unmatched, 200, "{others:?}");
            let own = fuzz::pick(rng, &["", " ", "W/"]).to_owned() + etag;
            for lines in [&[&*format!("{others},{own} ,{others}")][..], &[&others, &own], &["*"]] {
                assert_eq!(status(lines), Some(304), "{lines:?}");
            }
        });
    }
}
