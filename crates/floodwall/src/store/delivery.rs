//! One attempt to put some invalidations into Redis: their keys go into the filter, and are removed.

use super::{
    Removal,
    page::{KeyHash, PAGES},
    remote::Remote,
};
use crate::{
    coherence::{Announced, News},
    key::Name,
    names::Named,
};
use futures_util::future::join_all;

/// Up to this many go one by one, which takes the fewest round trips.
const FEW: usize = 8;
/// How many single commands are on the wire at once.
const AT_ONCE: usize = 256;

/// Returns whether each was delivered.
pub(super) async fn deliver(remote: &Remote, names: &[Name], removal: Removal) -> Vec<bool> {
    let (unannounced, mut delivered) =
        tokio::join!(biased; announce(remote, names), remove(remote, names, removal));
    unannounced.into_iter().for_each(|at| delivered[at] = false);
    let gone = names.iter().zip(&delivered).filter(|(_, delivered)| **delivered);
    let gone = Vec::from_iter(gone.map(|(name, _)| &name[..]));
    remote.redis.await_replication_of(&gone);
    // Our own push comes after the reply, too late for a read that follows this call.
    remote.coherence.changed(gone, News::Invalidation);
    delivered
}

async fn remove(remote: &Remote, names: &[Name], removal: Removal) -> Vec<bool> {
    let mut removed = if removal == Removal::Delete && names.len() > FEW {
        remote.redis.try_delete(names).await
    } else {
        vec![false; names.len()]
    };
    let mut left = Vec::from_iter(names.iter().zip(&mut removed).filter(|(_, removed)| !**removed));
    for left in left.chunks_mut(AT_ONCE) {
        let each = left.iter_mut().map(|(name, removed)| async move {
            **removed = remote.remove(name, removal).await.is_ok();
        });
        join_all(each).await;
    }
    removed
}

/// The rows may be new, and another process may have a filter even if this one has none.
/// Returns the places of the names that it failed to add.
async fn announce(remote: &Remote, names: &[Name]) -> Vec<usize> {
    let mut by_cache = Vec::<(&[u8], Vec<_>)>::new();
    for (place, name) in names.iter().enumerate() {
        let (cache, text) = match remote.coherence.namespace.parse(name) {
            Some(Named::Entry { cache, key, .. }) => (cache, key),
            Some(Named::Group { cache }) => (cache, &name[..]),
            _ => continue,
        };
        match by_cache.iter_mut().rfind(|(known, _)| *known == cache) {
            Some((_, keys)) => keys.push(Announced { place, text }),
            None => by_cache.push((cache, vec![Announced { place, text }])),
        }
    }
    let each = by_cache.into_iter().map(|(cache, keys)| add_to_filter(remote, cache, keys));
    join_all(each).await.concat()
}

/// Returns the places of the keys that it failed to add.
async fn add_to_filter(remote: &Remote, cache: &[u8], mut keys: Vec<Announced<'_>>) -> Vec<usize> {
    let Remote { redis, coherence, .. } = remote;
    let has_filter = coherence.has_filter(cache);
    if has_filter && keys.len() > FEW {
        // Most rows are not new. The pages share a link with this tag, so once it has been read,
        // their local copies are as good as Redis's word.
        let clear_tag = coherence.namespace.cache(&String::from_utf8_lossy(cache));
        if let Ok(reply) = redis.read(&clear_tag).complete(redis, &clear_tag).await {
            coherence.skip_stored(cache, &mut keys, reply.trust);
        }
    }
    let mut keys = Vec::from_iter(keys.iter().map(|key| (key.place, KeyHash::of(key.text))));
    let mut is_wanted = [false; PAGES];
    keys.iter().for_each(|(_, hash)| is_wanted[usize::from(hash.page)] = true);
    let wanted = (0..=u8::MAX).filter(|&index| is_wanted[usize::from(index)]);
    let pages = Vec::from_iter(coherence.namespace.filter_pages(cache, wanted));
    // A build makes its pages before it scans, so it sees the rows of a page that is missing now.
    if !has_filter && redis.are_all_missing(&pages).await {
        return Vec::new();
    }
    keys.sort_unstable_by_key(|(_, hash)| hash.page);
    let by_page = keys.chunk_by(|(_, one), (_, other)| one.page == other.page);
    let each = pages.iter().zip(by_page).map(|(name, keys)| async move {
        let hashes = Vec::from_iter(keys.iter().flat_map(|(_, hash)| hash.bits));
        remote.add_to_page(name, &hashes).await.is_err().then_some(keys)
    });
    join_all(each).await.into_iter().flatten().flatten().map(|(at, _)| *at).collect()
}
