//! Carries news of a change, from Redis or from this process, to everything that holds a copy.

mod doorbells;
mod marks;
mod tags;

pub(crate) use marks::{ChangeMark, Marks};
pub(crate) use tags::TagTable;

use crate::{
    clock::ENDLESS,
    error::Error,
    key::Name,
    names::{Named, Namespace},
    stats::{CacheStats, Voidings},
    trust::{ReadTrust, Trust},
};
use arc_swap::ArcSwap;
use doorbells::Doorbells;
use foldhash::HashMap;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use smallvec::SmallVec;
use std::{
    any::{Any, TypeId, type_name},
    ops::Deref,
    sync::{Arc, Weak, atomic::AtomicU64},
};

/// How many entries a cache is told of under one lock, which its loads wait for.
const ENTRIES_AT_ONCE: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum News {
    /// Redis says that the key changed. It may only have been leased.
    Push,
    /// This process invalidated the key.
    Invalidation,
}

/// What an invalidation adds to a filter.
pub(crate) struct Announced<'a> {
    /// The place of its name among those that are invalidated.
    pub place: usize,
    /// A key's text, or the whole name of a group's tag.
    pub text: &'a [u8],
}

/// A cache of any key and value type.
pub(crate) trait AnyCache: Send + Sync {
    fn entries_changed(&self, names: &[&[u8]], news: News);
    fn has_filter(&self) -> bool;
    /// Takes out the keys that the filter in Redis is known to have, as of a reply on `link`.
    fn skip_stored(&self, keys: &mut Vec<Announced>, link: &ReadTrust);
    /// Whether the key has a flight, or a trusted copy that was loaded without Redis.
    fn is_in_use(&self, name: &[u8], key: &[u8]) -> bool;
    /// This process invalidated the group that has this tag.
    fn group_invalidated(&self, name: &[u8]);
    fn page_changed(&self, index: u8);
    /// The `clear` tag and the filter's pages, which share a slot.
    fn shared_names(&self) -> Vec<Name>;
    fn drop_copies(&self);
    /// Has every flight look at Redis again.
    fn wake_flights(&self);
    fn stats(&self) -> CacheStats;
    fn publish_metrics(&self);
    /// Loads the keys that were hot during an outage into Redis.
    fn rewarm(self: Arc<Self>, limit: usize) -> BoxFuture<'static, ()>;
    /// Drops this handle, and the cache on another thread if it was the last.
    fn let_go(self: Arc<Self>);
}

/// A handle that a link's task may hold: the user's loader and values are never dropped with it.
pub(crate) struct Visit(Option<Arc<dyn AnyCache>>);

impl Deref for Visit {
    type Target = Arc<dyn AnyCache>;

    fn deref(&self) -> &Self::Target {
        self.0.as_ref().expect("it is not being dropped")
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(AnyCache::let_go);
    }
}

#[derive(Clone)]
struct Registered {
    types: TypeId,
    type_names: &'static str,
    cache: Weak<dyn AnyCache>,
    /// What the handles of `cache` share, for a builder that changes it in place.
    reader: Weak<dyn Any + Send + Sync>,
    /// Earlier versions, which get news for as long as they have a handle or a flight.
    replaced: Vec<Weak<dyn AnyCache>>,
}

impl Registered {
    /// The newest comes last.
    fn versions(&self) -> impl Iterator<Item = &Weak<dyn AnyCache>> {
        self.replaced.iter().chain([&self.cache])
    }

    fn visits(&self) -> impl Iterator<Item = Visit> {
        self.versions().filter_map(|cache| Some(Visit(Some(cache.upgrade()?))))
    }
}

pub(crate) struct Coherence {
    pub namespace: Namespace,
    pub tags: TagTable,
    pub voidings: Arc<Voidings>,
    /// Behind every copy that was loaded without Redis. A new link ends and replaces it.
    pub outage: ArcSwap<Trust>,
    pub links_made: AtomicU64,
    pub marks: Marks,
    pub doorbells: Doorbells,
    caches: ArcSwap<HashMap<Box<[u8]>, Registered>>,
    registering: Mutex<()>,
}

impl Coherence {
    pub fn new(namespace: Namespace) -> Self {
        Self {
            namespace,
            tags: TagTable::default(),
            voidings: Arc::default(),
            outage: Trust::new(ENDLESS).into(),
            links_made: 0.into(),
            marks: Marks::new(),
            doorbells: Doorbells::default(),
            caches: ArcSwap::default(),
            registering: Mutex::new(()),
        }
    }

    /// `Types` is the cache's key and value types, as a pair.
    pub fn register<Types: 'static>(
        &self,
        name: &str,
        cache: Weak<dyn AnyCache>,
        reader: Weak<dyn Any + Send + Sync>,
        may_replace: bool,
    ) -> Result<(), Error> {
        let _alone = self.registering.lock();
        let mut caches = HashMap::clone(&self.caches.load());
        let (types, type_names) = (TypeId::of::<Types>(), type_name::<Types>());
        let versions = caches.get(name.as_bytes()).into_iter().flat_map(Registered::versions);
        let replaced = Vec::from_iter(versions.filter(|it| it.strong_count() > 0).cloned());
        let new = Registered { types, type_names, cache, reader, replaced };
        match caches.insert(name.as_bytes().into(), new) {
            Some(old) if old.types != types => Err(Error::config(format!(
                "cache `{name}` holds {}, not {type_names}; give one of them another name",
                old.type_names
            ))),
            Some(old) if old.cache.strong_count() > 0 && !may_replace => {
                Err(Error::config(format!(
                    "cache `{name}` already has a loader; clone its handle, or pick another name"
                )))
            }
            _ => {
                self.caches.store(Arc::new(caches));
                Ok(())
            }
        }
    }

    pub fn reader(&self, name: &str) -> Option<Arc<dyn Any + Send + Sync>> {
        self.caches.load().get(name.as_bytes())?.reader.upgrade()
    }

    /// A cache that was replaced comes before its successor.
    pub fn caches(&self) -> Vec<Visit> {
        self.caches.load().values().flat_map(Registered::visits).collect()
    }

    pub fn cache_names(&self) -> Vec<String> {
        let caches = self.caches.load();
        let live = caches.iter().filter(|(_, registered)| registered.cache.strong_count() > 0);
        live.map(|(name, _)| String::from_utf8_lossy(name).into_owned()).collect()
    }

    fn tell(&self, cache: &[u8], mut news: impl FnMut(&dyn AnyCache)) {
        let caches = self.caches.load();
        caches.get(cache).into_iter().flat_map(Registered::visits).for_each(|it| news(&**it));
    }

    /// A reader checks its mark under the lock that it stores under, and this disturbs the mark
    /// before it takes that lock. So either the copy is never stored, or it is removed here.
    pub fn changed<'a>(&self, names: impl IntoIterator<Item = &'a [u8]>, news: News) {
        let (mut owner, mut entries) = (&[][..], SmallVec::<[_; ENTRIES_AT_ONCE]>::new());
        let tell_of =
            |entries: &[_], owner| self.tell(owner, |it| it.entries_changed(entries, news));
        for name in names {
            self.marks.disturb(name);
            match self.namespace.parse(name) {
                Some(Named::Entry { cache, .. }) => {
                    if !entries.is_empty() && (cache != owner || entries.len() == ENTRIES_AT_ONCE) {
                        tell_of(&entries, owner);
                        entries.clear();
                    }
                    owner = cache;
                    entries.push(name);
                }
                named => self.other_changed(name, named, news),
            }
        }
        if !entries.is_empty() {
            tell_of(&entries, owner);
        }
    }

    fn other_changed(&self, name: &[u8], named: Option<Named>, news: News) {
        match named {
            Some(Named::Page { cache, index }) => {
                self.tell(cache, |cache| cache.page_changed(index));
            }
            Some(Named::Group { cache }) => {
                if news == News::Invalidation {
                    self.tell(cache, |cache| cache.group_invalidated(name));
                }
                self.tags.revoke(name, news)
            }
            Some(Named::Tag | Named::ClearTag | Named::Family { .. }) => {
                if news == News::Invalidation {
                    self.voidings.expect_new_token(name);
                }
                self.tags.revoke(name, news)
            }
            Some(Named::Inbox) => self.doorbells.ring(|mailbox| mailbox == name),
            Some(Named::Entry { .. }) | None => {}
        }
    }

    /// Whether this process keeps a filter for the cache. Another may, even if it does not.
    pub fn has_filter(&self, cache: &[u8]) -> bool {
        let mut has_filter = false;
        self.tell(cache, |cache| has_filter |= cache.has_filter());
        has_filter
    }

    pub fn skip_stored(&self, cache: &[u8], keys: &mut Vec<Announced>, link: &ReadTrust) {
        self.tell(cache, |cache| cache.skip_stored(keys, link));
    }

    pub fn is_in_use(&self, name: &[u8]) -> bool {
        let mut is_in_use = false;
        if let Some(Named::Entry { cache, key, .. }) = self.namespace.parse(name) {
            self.tell(cache, |cache| is_in_use |= cache.is_in_use(name, key));
        }
        is_in_use
    }

    pub fn flushed(&self) {
        self.doorbells.ring(|_| true);
        for cache in self.caches() {
            cache.drop_copies();
            cache.wake_flights();
        }
    }
}
