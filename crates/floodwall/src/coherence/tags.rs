//! This process's copies of tags, by name.

use super::{ENTRIES_AT_ONCE, News};
use crate::{
    clock::{ENDLESS, Micros},
    entry::TagRecord,
    key::Name,
    trust::{REVOKED, ReadTrust, Tag, TagCopies},
};
use foldhash::fast::RandomState;
use hashbrown::HashMap;
use parking_lot::Mutex;
use std::{
    cmp::Reverse,
    sync::{Arc, Weak},
};

#[derive(Default)]
struct KnownTag {
    /// Mirrors the key in Redis.
    shared: Option<(Weak<Tag>, TagRecord)>,
    /// For loads made without Redis, which have no token to go by.
    local: Weak<Tag>,
    /// The copy has stood in for a read of Redis since `in_use` was last asked.
    consulted: bool,
}

impl KnownTag {
    fn shared(&self) -> Option<(Arc<Tag>, TagRecord)> {
        let (tag, record) = self.shared.as_ref()?;
        Some((tag.upgrade()?, record.clone()))
    }

    fn revoke_local(&mut self) {
        std::mem::take(&mut self.local).upgrade().inspect(|tag| tag.set(REVOKED));
    }

    fn in_use(&self) -> bool {
        self.local.strong_count() > 0
            || self.shared.as_ref().is_some_and(|(tag, _)| tag.strong_count() > 0)
    }
}

/// Holds tags weakly: one lasts only as long as a local copy or a flight that carries it.
#[derive(Default)]
pub(crate) struct TagTable(Mutex<KnownTags>);

#[derive(Default)]
struct KnownTags {
    by_name: HashMap<Vec<u8>, KnownTag, RandomState>,
    sweep_at: usize,
}

impl KnownTags {
    fn known(&mut self, name: &[u8]) -> &mut KnownTag {
        if self.by_name.len() >= self.sweep_at {
            self.by_name.retain(|_, known| known.in_use());
            self.sweep_at = 2 * self.by_name.len() + 64;
        }
        self.by_name.entry_ref(name).or_default()
    }

    fn revoke(&mut self, name: &[u8], news: News) {
        let Some(known) = self.by_name.get_mut(name) else { return };
        known.shared().inspect(|(tag, _)| tag.set(REVOKED));
        // The push for a tag that was never seen says only that it was made, or swept.
        if news == News::Invalidation || known.shared.is_some() {
            known.revoke_local();
        }
        if news == News::Invalidation {
            known.shared = None;
        }
    }

    fn local(&mut self, names: &[Name]) -> TagCopies {
        let tag = |name: &Name| {
            let known = self.known(name);
            known.local.upgrade().unwrap_or_else(|| {
                let tag = Tag::new(ENDLESS, None, true);
                known.local = Arc::downgrade(&tag);
                tag
            })
        };
        names.iter().map(tag).collect()
    }
}

impl TagTable {
    /// The tags that a load without Redis must still hold when it ends.
    pub fn local(&self, names: &[Name]) -> TagCopies {
        self.0.lock().local(names)
    }

    /// Revokes the local tags named `ended`. Each of `held` that stood until then becomes what now
    /// stands for `names`. It is one step, so that no other invalidation is lost in between.
    pub fn replace_local(&self, ended: &[Name], held: [&mut TagCopies; 2], names: &[Name]) {
        let mut table = self.0.lock();
        let stood = held.map(|tags| tags.iter().all(|tag| !tag.is_revoked()).then_some(tags));
        ended.iter().for_each(|name| table.known(name).revoke_local());
        stood.into_iter().flatten().for_each(|tags| *tags = table.local(names));
    }

    pub fn trusted(&self, name: &[u8], now: Micros) -> Option<(Arc<Tag>, TagRecord)> {
        let mut table = self.0.lock();
        let known = table.by_name.get_mut(name)?;
        known.consulted = true;
        known.shared().filter(|(tag, _)| tag.holds_at(now))
    }

    /// The tags whose loss would cost most: those that most copies carry, then those just consulted.
    pub fn in_use(&self, limit: usize) -> Vec<Name> {
        let mut table = self.0.lock();
        let mut ranked = Vec::new();
        for (name, known) in &mut table.by_name {
            let copies = known.shared.as_ref().map_or(0, |(tag, _)| tag.strong_count());
            let consulted = std::mem::take(&mut known.consulted);
            ranked.extend(copies.checked_ilog2().map(|log| (Reverse((log, consulted)), name)));
        }
        if ranked.len() > limit {
            ranked.select_nth_unstable_by_key(limit, |(rank, _)| *rank);
        }
        ranked.iter().take(limit).map(|(_, name)| Name::from_slice(name)).collect()
    }

    /// Copies what Redis just said of a tag, unless news of it came meanwhile.
    pub fn keep(
        &self,
        name: &[u8],
        record: TagRecord,
        trust: &ReadTrust,
        undisturbed: impl FnOnce() -> bool,
    ) -> Option<Arc<Tag>> {
        let (link, until) = match trust {
            ReadTrust::Tracked(link) => (Some(link), ENDLESS),
            ReadTrust::Until(until) => (None, *until),
        };
        let mut table = self.0.lock();
        if !undisturbed() {
            return None;
        }
        let known = table.known(name);
        let is_same =
            |old: &TagRecord| old.token == record.token && old.restored == record.restored;
        let tag = match known.shared() {
            // The push was for a longer life or a full tracking table. The entries are valid again.
            Some((tag, old)) if is_same(&old) && tag.rests_on(link) => tag,
            replaced => {
                replaced.inspect(|(tag, _)| tag.set(REVOKED));
                Tag::new(until, link.cloned(), false)
            }
        };
        tag.set(until);
        known.shared = Some((Arc::downgrade(&tag), record));
        Some(tag)
    }

    pub fn revoke_shared(&self, name: &[u8]) {
        let table = self.0.lock();
        table.by_name.get(name).and_then(KnownTag::shared).inspect(|(tag, _)| tag.set(REVOKED));
    }

    pub fn revoke(&self, name: &[u8], news: News) {
        self.0.lock().revoke(name, news);
    }

    /// For names that this process has invalidated.
    pub fn revoke_all(&self, names: &[Name]) {
        for names in names.chunks(ENTRIES_AT_ONCE) {
            let mut table = self.0.lock();
            names.iter().for_each(|name| table.revoke(name, News::Invalidation));
        }
    }
}
