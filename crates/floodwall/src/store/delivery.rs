//! One attempt to put some invalidations into Redis: their keys go into the filter, and are removed.

use super::{Removal, page::KeyHash, remote::Remote};
use crate::{coherence::News, key::Name};
use foldhash::HashMap;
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
    for (name, _) in names.iter().zip(&delivered).filter(|(_, delivered)| **delivered) {
        remote.redis.await_replication_of(name);
        // Our own push comes after the reply, too late for a read that follows this call.
        remote.coherence.changed(name, News::Invalidation);
    }
    delivered
}

async fn remove(remote: &Remote, names: &[Name], removal: Removal) -> Vec<bool> {
    let mut removed = if removal == Removal::Delete && names.len() > FEW {
        remote.redis.try_delete(&Vec::from_iter(names.iter().map(|name| &name[..]))).await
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
    let namespace = &remote.coherence.namespace;
    let mut by_page = HashMap::<_, Vec<_>>::default();
    for (at, name) in names.iter().enumerate() {
        if let Some((cache, hash)) = KeyHash::announced_by(namespace, name) {
            by_page.entry((cache, hash.page)).or_default().push((at, hash.bits));
        }
    }
    let named = |((cache, index), keys)| {
        (namespace.filter(&namespace.cache(&String::from_utf8_lossy(cache)), index), keys)
    };
    let mut pages = Vec::from_iter(by_page.into_iter().map(named));
    if names.len() > FEW {
        // A build makes its pages before it scans, so it sees the rows of a page that is missing now.
        let page_names = Vec::from_iter(pages.iter().map(|(name, _)| &name[..]));
        let mut missing = remote.redis.are_missing(&page_names).await.into_iter();
        pages.retain(|_| missing.next() != Some(true));
    }
    let mut failed = Vec::new();
    for pages in pages.chunks(AT_ONCE) {
        let each = pages.iter().map(|(name, keys)| async move {
            let hashes = Vec::from_iter(keys.iter().flat_map(|(_, bits)| *bits));
            remote.add_to_page(name, &hashes).await.is_err().then_some(keys)
        });
        failed.extend(join_all(each).await.into_iter().flatten().flatten().map(|(at, _)| *at));
    }
    failed
}
