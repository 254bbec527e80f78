//! Delivers invalidations, now or as soon as Redis is back.

use super::{Removal, log::Owed, page::KeyHash, remote::Remote};
use crate::{
    coherence::News,
    entry::new_token,
    key::Name,
    redis::{Answer, Unavailable},
    stats::RedisHealth,
};
use futures_util::future::join_all;
use std::time::Duration;

/// How many are on the wire at once.
const WINDOW: usize = 256;

/// Queues what is left when dropped, so that a cancelled call loses nothing.
struct Outstanding<'a> {
    remote: &'a Remote,
    names: &'a [Name],
    removal: Removal,
}

impl Drop for Outstanding<'_> {
    fn drop(&mut self) {
        if !self.names.is_empty() {
            give_up(self.remote, self.names, self.removal);
        }
    }
}

/// On an error, what was not delivered is queued.
pub(super) async fn send(remote: &Remote, names: &[Name], removal: Removal) -> Answer<()> {
    let mut outstanding = Outstanding { remote, names, removal };
    let mut outcome = Ok(());
    for window in names.chunks(WINDOW) {
        remote.log.sending(window, remote.redis.clock.now());
        let delivered = join_all(window.iter().map(|name| deliver(remote, name, removal))).await;
        for (name, _) in window.iter().zip(delivered).filter(|(_, delivered)| delivered.is_err()) {
            give_up(remote, std::slice::from_ref(name), removal);
            outcome = Err(Unavailable);
        }
        outstanding.names = &outstanding.names[window.len()..];
    }
    outcome
}

/// From here on, reads of these names avoid Redis. Then go the copies that earlier reads made.
fn give_up(remote: &Remote, names: &[Name], removal: Removal) {
    remote.log.failed(names, removal);
    names.iter().for_each(|name| remote.coherence.changed(name, News::Invalidation));
}

async fn deliver(remote: &Remote, name: &Name, removal: Removal) -> Answer<()> {
    // The row may be new, and another process may have a filter even if this one has none.
    let announce = async {
        let Some((page, bits)) = KeyHash::announced_by(&remote.coherence.namespace, name) else {
            return Ok(true);
        };
        remote.add_to_page(&page, bits).await
    };
    let (announced, removed) = tokio::join!(biased; announce, remote.remove(name, removal));
    announced.and(removed)?;
    remote.redis.await_replication_of(name);
    // Our own push comes after the reply, too late for a read that follows this call.
    remote.coherence.changed(name, News::Invalidation);
    Ok(())
}

/// Sends the queue once.
async fn replay(remote: &Remote) {
    inquire(remote).await;
    let mut queued = remote.log.undelivered();
    queued.retain(|(name, _)| remote.redis.is_linked(name));
    let salt = new_token();
    for window in queued.chunks(WINDOW) {
        redeliver(remote, window, salt).await;
    }
}

/// Sends what is queued for `names`, and returns whether Redis can now be asked about them.
pub(super) async fn catch_up(remote: &Remote, names: impl Iterator<Item = &Name>) -> bool {
    inquire(remote).await;
    remote.redis.health() != RedisHealth::Down
        && redeliver(remote, &remote.log.owed(names), new_token()).await
}

/// A flush undoes no invalidation, but a demoted primary that takes its successor's data may.
/// Redis announces both alike. A primary that is down is checked when it returns.
async fn inquire(remote: &Remote) {
    let _alone = remote.log.inquiry.lock().await;
    let doubts @ 1.. = remote.log.doubts() else { return };
    if !remote.redis.has_same_history().await {
        remote.log.replay_recent(|_| true, || ());
    }
    remote.log.dispel(doubts);
}

/// Returns whether all were delivered.
async fn redeliver(remote: &Remote, queued: &[(Name, Owed)], salt: u64) -> bool {
    let each = queued.iter().map(|(name, Owed { serial, removal })| async move {
        match deliver(remote, name, removal.replayed(salt)).await {
            // A full Redis can still delete.
            Err(_) if *removal != Removal::Delete => deliver(remote, name, Removal::Delete).await?,
            delivered => delivered?,
        }
        remote.log.settle(name, *serial, remote.redis.clock.now());
        Ok::<_, Unavailable>(())
    });
    join_all(each).await.iter().all(Result::is_ok)
}

pub(super) async fn keep_replaying(remote: Remote) {
    let Remote { redis, log, .. } = &remote;
    loop {
        let rest = Duration::from_millis(if log.backlog() > 0 { 500 } else { 5000 });
        let _ = tokio::time::timeout(rest, log.changed.notified()).await;
        if redis.health() == RedisHealth::Up {
            log.forget_old(redis.clock.now());
        }
        if redis.health() != RedisHealth::Down {
            replay(&remote).await;
        }
        if log.backlog() > 0 {
            // Each new failure wakes this task, and must not have the whole queue tried again.
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
}
