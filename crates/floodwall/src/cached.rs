//! A value as callers get it.

use crate::{
    clock::{Micros, duration},
    local::Lent,
};
use std::{fmt, ops::Deref, sync::Arc, time::Duration};

/// Where an answer came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// This process's local tier.
    Local,
    /// Redis, perhaps after waiting for another process's load.
    Redis,
    /// A load in this process.
    Loader,
}

/// How a value was served.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Meta {
    /// Where it came from.
    pub source: Source,
    /// The time from the end of its load to this read, or from the start under `max_lag`.
    pub age: Duration,
    /// Whether it was served under `stale_while_revalidate` or `stale_if_error`.
    pub stale: bool,
}

/// A cached value. It derefs and serializes as `V`, and can be held for as long as you like.
///
/// Its own functions are called as `Cached::meta(&shop)`, so that they shadow no method of `V`.
pub struct Cached<V> {
    holder: Holder<V>,
    meta: PackedMeta,
}

/// One word. A hit is moved several times on its way to the caller, and the processor stalls each
/// time that it copies as one piece what was written as several.
#[derive(Clone, Copy)]
struct PackedMeta(i64);

impl PackedMeta {
    #[inline]
    fn new(source: Source, stale: bool, age: Micros) -> Self {
        Self(age << 3 | (source as i64) << 1 | i64::from(stale))
    }

    fn unpack(self) -> Meta {
        let source = match self.0 >> 1 & 3 {
            0 => Source::Local,
            1 => Source::Redis,
            _ => Source::Loader,
        };
        Meta { source, age: duration(self.0 >> 3), stale: self.0 & 1 == 1 }
    }
}

enum Holder<V> {
    /// A local hit. The copy always has a value.
    Lent(Lent<V>),
    Shared(Arc<V>),
}

impl<V> Cached<V> {
    /// `None` if the copy is a remembered absence.
    #[inline]
    pub(crate) fn lent(copy: Lent<V>, now: Micros) -> Option<Self> {
        copy.value.as_ref()?;
        let meta = PackedMeta::new(Source::Local, false, now - copy.loaded_at);
        Some(Self { holder: Holder::Lent(copy), meta })
    }

    pub(crate) fn shared(value: Arc<V>, source: Source, stale: bool, age: Micros) -> Self {
        Self { holder: Holder::Shared(value), meta: PackedMeta::new(source, stale, age) }
    }

    #[inline]
    fn value(&self) -> &Arc<V> {
        match &self.holder {
            Holder::Lent(copy) => copy.value.as_ref().expect("only a copy with a value is lent"),
            Holder::Shared(value) => value,
        }
    }

    /// The value's source, age and staleness.
    pub fn meta(this: &Self) -> Meta {
        this.meta.unpack()
    }

    /// The value, shared with the cache.
    pub fn into_arc(this: Self) -> Arc<V> {
        this.value().clone()
    }

    /// The value, cloned if the cache or another caller still holds it.
    pub fn into_owned(this: Self) -> V
    where
        V: Clone,
    {
        Arc::unwrap_or_clone(Self::into_arc(this))
    }
}

impl<V> Deref for Cached<V> {
    type Target = V;

    #[inline]
    fn deref(&self) -> &V {
        self.value()
    }
}

impl<V> AsRef<V> for Cached<V> {
    fn as_ref(&self) -> &V {
        self
    }
}

impl<V> Clone for Cached<V> {
    fn clone(&self) -> Self {
        Self { holder: Holder::Shared(self.value().clone()), ..*self }
    }
}

impl<V: PartialEq> PartialEq for Cached<V> {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl<V: fmt::Debug> fmt::Debug for Cached<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        V::fmt(self, f)
    }
}

impl<V: fmt::Display> fmt::Display for Cached<V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        V::fmt(self, f)
    }
}

impl<V: serde::Serialize> serde::Serialize for Cached<V> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        V::serialize(self, serializer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clock::ENDLESS;

    #[test]
    fn a_packed_meta_comes_back_whole() {
        for source in [Source::Local, Source::Redis, Source::Loader] {
            for (stale, age) in [(false, -2 * ENDLESS), (true, -1), (false, 1), (true, ENDLESS)] {
                let meta = PackedMeta::new(source, stale, age).unpack();
                assert_eq!(meta, Meta { source, stale, age: duration(age) });
            }
        }
    }
}
