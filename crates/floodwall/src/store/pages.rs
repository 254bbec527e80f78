//! The pages of a cache's Bloom filter: this process's copies, and the steps of a rebuild.

use super::{
    Address, Context,
    lease::keep_renewing,
    page::{HEADER_LEN, KeyHash, PAGES, Page},
    remote::Remote,
    tokens::{PendingTags, Tokens},
};
use crate::{
    clock::{ENDLESS, Micros},
    entry::new_token,
    error::BoxError,
    key::Name,
    redis::{Answer, Unavailable},
    stats::FilterStats,
    trust::{ReadTrust, Validity},
};
use futures_util::future::try_join_all;
use parking_lot::Mutex;
use std::{
    slice::from_ref,
    sync::{
        Arc,
        atomic::{AtomicI64, Ordering::Relaxed},
    },
};
use tokio::sync::{Semaphore, watch};

/// What the lock holds between two rebuilds.
const PAUSE: &[u8] = b"pause";
/// Reads and heartbeats share the link, and wait behind the pages that are on their way.
const PAGES_AT_ONCE: usize = 32;
const BYTES_AT_ONCE: usize = 64 << 10;
const PASSES_AT_ONCE: usize = 4;

/// Turns to go through all the pages of a filter, for all the filters of a process.
pub(super) struct Passes(Semaphore);

impl Default for Passes {
    fn default() -> Self {
        Self(Semaphore::new(PASSES_AT_ONCE))
    }
}

impl Passes {
    /// Takes a step for each page, a few at a time. Each step reads or writes `bytes` in a script.
    async fn make<T, Step: Future<Output = Answer<T>>>(
        &self,
        bytes: usize,
        step: impl Fn(usize) -> Step,
    ) -> Answer<Vec<T>> {
        let _turn = self.0.acquire().await;
        let at_once = (BYTES_AT_ONCE / bytes.max(1)).clamp(1, PAGES_AT_ONCE);
        let mut outcomes = Vec::with_capacity(PAGES);
        for first in (0..PAGES).step_by(at_once) {
            outcomes.extend(try_join_all((first..PAGES.min(first + at_once)).map(&step)).await?);
        }
        Ok(outcomes)
    }
}

/// A page as this process may use it.
#[derive(Clone)]
pub(crate) enum View {
    Usable(Arc<Page>),
    /// Built by another schema version, whose rows may differ. Left alone while that runs.
    Foreign(Arc<Page>),
    Missing,
}

impl View {
    pub fn page(&self) -> Option<&Page> {
        match self {
            Self::Usable(page) | Self::Foreign(page) => Some(page),
            Self::Missing => None,
        }
    }
}

/// Why a filter was not built.
pub(crate) enum Setback {
    /// Redis is down, or another process is building.
    Later,
    /// The filter keeps being voided, and no process may scan for now.
    Paused,
    /// A scan was wasted, for this reason.
    Dropped(&'static str),
    Source(BoxError),
}

impl From<Unavailable> for Setback {
    fn from(_: Unavailable) -> Self {
        Self::Later
    }
}

#[derive(Default)]
struct LocalPage {
    copy: Option<(View, Arc<Validity>)>,
    /// The copy has a key that this process put there, which Redis may lack.
    is_ahead: bool,
    /// In memory: the keys added since the running rebuild began.
    draft: Option<Page>,
}

/// A rebuild whose drafts are in place.
pub(crate) enum Drafts<'a> {
    InMemory(Arc<Validity>),
    InRedis { remote: &'a Remote, build: u64, stamp: u64, offset: Micros },
}

pub(crate) struct Pages {
    /// The schema version, mixed with `keys_version`.
    pub version: u32,
    pub names: Vec<Name>,
    /// As of the last survey.
    pub stats: watch::Sender<FilterStats>,
    cache: Arc<Context>,
    local: Box<[Mutex<LocalPage>]>,
    /// Stands in for the lock when there is no Redis.
    locked_until: AtomicI64,
}

impl Pages {
    pub fn new(cache: Arc<Context>, version: u32) -> Self {
        let names = (0..PAGES).map(|index| cache.keys.filter_part(index)).collect();
        let local = (0..PAGES).map(|_| Mutex::default()).collect();
        Self {
            version,
            names,
            stats: watch::Sender::default(),
            cache,
            local,
            locked_until: 0.into(),
        }
    }

    pub fn copied(&self, index: usize) -> Option<View> {
        let (now, local) = (self.cache.now(), self.local[index].lock());
        let (view, validity) = local.copy.as_ref()?;
        (now < validity.until()).then(|| view.clone())
    }

    /// The local copy, or else what Redis holds.
    pub async fn view(&self, index: usize) -> Answer<View> {
        let (cache, name) = (&self.cache, &self.names[index]);
        let remote = match (self.copied(index), cache.store.remote()) {
            (None, Ok(remote)) => remote,
            (copied, _) => return Ok(copied.unwrap_or(View::Missing)),
        };
        let (clear_tag, mark) = (from_ref(&cache.keys.clear_tag), cache.marks.take(name));
        let mut read = remote.redis.read(name);
        let mut tags = PendingTags::new(remote, clear_tag, cache.reuse(true));
        tags.send();
        let reply = read.complete(&remote.redis, name).await?;
        tags.complete(remote, clear_tag).await?;
        let tokens = tags.tokens(remote, clear_tag).ok_or(Unavailable)?;
        let page = reply.bytes.and_then(|bytes| Page::decode(bytes, reply.offset));
        let ours = [Some(self.version), cache.policy().former_schema_version];
        let view = match page.filter(|it| !it.bits.is_empty() && Some(it.stamp) == tokens.stamp) {
            Some(page) if ours.contains(&Some(page.schema_version)) => View::Usable(page.into()),
            Some(page) => View::Foreign(page.into()),
            None => View::Missing,
        };
        let mut local = self.local[index].lock();
        if let Some(tags) = tokens.copies.filter(|_| cache.marks.undisturbed(mark)) {
            local.copy = Some((view.clone(), Validity::new(reply.trust.clone(), tags, None)));
            local.is_ahead = false;
        }
        Ok(view)
    }

    pub async fn view_all(&self) -> Answer<Vec<View>> {
        match (0..PAGES).map(|index| self.copied(index)).collect() {
            Some(copies) => Ok(copies),
            None => self.cache.store.passes.make(0, |index| self.view(index)).await,
        }
    }

    /// A verdict does not count while an invalidation that would add the key has yet to reach Redis.
    pub async fn unless_behind(
        &self,
        address: &Address,
        rules_out: impl Future<Output = bool>,
    ) -> bool {
        let Ok(remote) = self.cache.store.remote() else { return rules_out.await };
        let Some(epoch) = remote.log.epoch(address.names()) else { return false };
        let is_sent = |form: &Name| remote.log.epoch([&self.cache.keys.entry_of(form)]).is_some();
        address.forms.iter().all(is_sent) && rules_out.await && remote.log.is_current(epoch)
    }

    /// This process invalidated a key or a group, whose rows may be new.
    pub fn add(&self, key_text: &[u8]) {
        let hash = KeyHash::of(key_text);
        self.cache.marks.disturb(&self.names[usize::from(hash.page)]);
        let mut local = self.local[usize::from(hash.page)].lock();
        if let Some(draft) = local.draft.as_mut().filter(|draft| !draft.may_contain(hash)) {
            draft.insert(hash);
        }
        if let Some((View::Usable(page), _)) = &mut local.copy
            && !page.may_contain(hash)
        {
            Arc::make_mut(page).insert(hash);
            local.is_ahead = true;
        }
    }

    /// Whether adding the key would change nothing in Redis. `link` must have answered a read since
    /// the row was committed. So it has told of any rebuild whose scan could miss that row.
    pub fn is_stored(&self, key_text: &[u8], link: &ReadTrust, now: Micros) -> bool {
        let hash = KeyHash::of(key_text);
        let local = self.local[usize::from(hash.page)].lock();
        let Some((View::Usable(page), validity)) = &local.copy else { return false };
        let is_current = link.is_tracked() && link.same(&validity.trust) && now < validity.until();
        is_current && !local.is_ahead && !page.has_draft && page.may_contain(hash)
    }

    pub fn drop_copy(&self, index: u8) {
        self.local[usize::from(index)].lock().copy = None;
    }

    pub fn drop_copies(&self) {
        (0..=u8::MAX).for_each(|index| self.drop_copy(index));
    }

    /// Runs `rebuild` in one process at a time, on pages that are read afresh. The lock only saves
    /// work: each page's own build token keeps two rebuilds from mixing.
    ///
    /// `rebuild` returns how long the lock stays taken afterwards.
    pub async fn exclusively(
        &self,
        rebuild: impl Future<Output = Result<Micros, Setback>>,
    ) -> Result<Micros, Setback> {
        let Context { store, keys, .. } = &*self.cache;
        let Ok(remote) = store.remote() else {
            if self.cache.now() < self.locked_until.load(Relaxed) {
                return Err(Setback::Paused);
            }
            return rebuild
                .await
                .inspect(|rest| self.locked_until.store(self.cache.now() + rest, Relaxed));
        };
        let (lock, token) = (keys.filter_part("lock"), &new_token().to_be_bytes()[..]);
        let swap = |old, new| remote.replace(&lock, (0, old), new, store.lease);
        if !swap(b"".as_slice(), token).await? {
            let mut read = remote.redis.read(&lock);
            let is_paused = read.complete(&remote.redis, &lock).await?.bytes == Some(PAUSE);
            return Err(if is_paused { Setback::Paused } else { Setback::Later });
        }
        self.drop_copies();
        let renew = || async {
            let is_held = matches!(swap(token, token).await, Ok(true));
            is_held.then_some(()).ok_or(Setback::Dropped("its lock could not be renewed"))
        };
        let outcome = tokio::select! {
            done = rebuild => done,
            lost = keep_renewing(store.lease, renew) => Err(lost),
        };
        let _ = match outcome {
            Ok(rest @ 1..) => remote.replace(&lock, (0, token), PAUSE, rest).await,
            _ => swap(token, b"").await,
        };
        outcome
    }

    /// Gives every page a draft like `blank`, which takes the adds from now on.
    pub async fn begin(&self, blank: &Page, lifetime: Micros) -> Result<Drafts<'_>, Setback> {
        let (cache, clear_tag) = (&self.cache, &self.cache.keys.clear_tag);
        let Ok(remote) = cache.store.remote() else {
            let tags = cache.coherence.tags.local(from_ref(clear_tag));
            self.local.iter().for_each(|local| local.lock().draft = Some(blank.clone()));
            return Ok(Drafts::InMemory(Validity::new(ReadTrust::Until(ENDLESS), tags, None)));
        };
        let tokens =
            Tokens::ensure(remote, from_ref(clear_tag), ENDLESS, cache.reuse(false)).await?;
        let offset = remote.redis.read(clear_tag).complete(&remote.redis, clear_tag).await?.offset;
        let (build, header) = (new_token(), &blank.encode(0)[..HEADER_LEN]);
        let begin =
            |index: usize| remote.page_step("begin", &self.names[index], build, header, lifetime);
        let all_began = !cache.store.passes.make(blank.bits.len(), begin).await?.contains(&false);
        let stamp = tokens.stamp.filter(|_| all_began).ok_or(Setback::Later)?;
        Ok(Drafts::InRedis { remote, build, stamp, offset })
    }

    /// Replaces each page and merges its draft in, in one step.
    pub async fn commit(
        &self,
        drafts: Drafts<'_>,
        mut pages: Vec<Page>,
        lifetime: Micros,
    ) -> Result<(), Setback> {
        let (remote, build, stamp, offset) = match drafts {
            Drafts::InRedis { remote, build, stamp, offset } => (remote, build, stamp, offset),
            Drafts::InMemory(validity) => {
                for (local, mut page) in self.local.iter().zip(pages) {
                    let mut local = local.lock();
                    local.draft.take().inspect(|draft| page.merge(draft));
                    local.copy = Some((View::Usable(page.into()), validity.clone()));
                }
                return Ok(());
            }
        };
        pages.iter_mut().for_each(|page| page.stamp = stamp);
        let pages = &pages;
        let commit = |index: usize| async move {
            let (name, page) = (&self.names[index], pages[index].encode(offset));
            remote.page_step("commit", name, build, &page, lifetime).await
        };
        let committed = self.cache.store.passes.make(pages[0].bits.len(), commit).await;
        let committed = committed.map_err(|_| Setback::Dropped("Redis did not take it"))?;
        self.drop_copies();
        match committed.contains(&false) {
            true => Err(Setback::Dropped("a page was evicted or replaced")),
            false => Ok(()),
        }
    }
}
